// The status line on each of our nodes. It is a DOM widget, which both node renderers keep live.

import { h } from "./dom.js";
import { api, app } from "./host.js";

/** @typedef {import("./types").GraphNode} GraphNode */
/** @typedef {import("./types").Status["lines"]} Texts */

const HEIGHT = 40;
/** @type {Record<number, string>} */
const MODES = { 2: "Muted", 4: "Bypassed" };
/** @type {Texts[string]} */
const SKIPPED = { state: "starting", text: "Unchanged since an earlier run" };
/** @type {Texts[string]} */
const OFFLINE = { state: "starting", text: "Waiting for the server" };

/** @param {string | number} path Of a node in the open workflow. */
const key = (path) => `${app.rootGraph.id}/${path}`;

export class Lines {
  /** @type {WeakMap<GraphNode, Element>} */
  #elements = new WeakMap();
  /** @type {Texts} */
  #texts = {};
  /** The nodes that ComfyUI skipped in the last job, and which so reported nothing. */
  #skipped = new Set();
  #offline = false;

  /** @param {import("./client.js").Client} client */
  start(client) {
    client.onChange(({ lines }) => {
      if (lines === this.#texts) return;
      this.#texts = lines;
      this.draw();
    });
    api.addEventListener("execution_cached", ({ detail }) => {
      this.#skipped = new Set(detail.nodes.map(key));
      this.draw();
    });
    api.addEventListener("reconnecting", () => {
      this.#skipped.clear(); // a server that comes back may have started anew
      this.#offline = true;
      this.draw();
    });
    api.addEventListener("reconnected", () => {
      this.#offline = false;
      this.draw();
    });
    api.addEventListener("graphChanged", () => this.draw());
  }

  /** @param {GraphNode} node */
  add(node) {
    const element = /** @type {HTMLElement} */ (h("div.ws-line.ws-state"));
    const height = () => HEIGHT;
    const options = { serialize: false, margin: 4, getMinHeight: height, getMaxHeight: height };
    const owner = /** @type {GraphNode & import("./types").HasDomWidgets} */ (node);
    owner.addDOMWidget("warmstart_status", "warmstart", element, options).serialize = false;
    node.setSize([node.size[0], Math.max(node.size[1], node.computeSize()[1])]);
    this.#elements.set(node, element);
    this.#show(node, undefined);
  }

  draw() {
    for (const [path, node] of paths(app.rootGraph, "")) {
      const skipped = this.#skipped.has(key(path)) ? SKIPPED : undefined;
      this.#show(node, this.#offline ? OFFLINE : (this.#texts[key(path)] ?? skipped));
    }
  }

  /**
   * @param {GraphNode} node
   * @param {Texts[string] | undefined} line
   */
  #show(node, line) {
    const element = this.#elements.get(node);
    if (!element) return;
    const off = MODES[node.mode];
    const text = off ?? line?.text ?? "Waiting for a run";
    element.setAttribute("data-state", (!off && line?.state) || "starting");
    if (element.textContent !== text) element.replaceChildren(h("span", { title: text }, text));
  }
}

/**
 * Each node with its id in a job, which for a node in a subgraph is like `12:3`.
 * @param {import("./types").Graph} graph
 * @param {string} prefix
 * @returns {Generator<[string, GraphNode]>}
 */
function* paths(graph, prefix) {
  for (const node of graph.nodes) {
    yield [`${prefix}${node.id}`, node];
    if (node.isSubgraphNode()) yield* paths(node.subgraph, `${prefix}${node.id}:`);
  }
}
