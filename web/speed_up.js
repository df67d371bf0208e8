// Puts our nodes behind the loaders of the open workflow.

import { action } from "./client.js";
import { app, toast } from "./host.js";

/** @typedef {import("./types").Graph} Graph */
/** @typedef {import("./types").GraphNode} GraphNode */
/** @typedef {import("./types").Link} Link */

/**
 * By type of link: the node to add, and then others that do its job or rule it out.
 * @type {Record<string, string[]>}
 */
const NODES = {
  MODEL: [
    "WarmstartCompileModel",
    "WarmstartLoadCompiledCache",
    "ModelSpeedup",
    "OneDiffCheckpointLoaderSimple",
    "TorchCompileModel",
  ],
  VAE: ["WarmstartVaeSpeedup", "VaeSpeedup"],
  CONTROL_NET: ["WarmstartCompileControlNet", "ControlnetSpeedup"],
};
const GAP = 50;

export const speedUp = action("The workflow was not changed in full", async () => {
  const added = [];
  app.canvas.emitBeforeChange(); // all up to `emitAfterChange` is one step of the undo history
  try {
    for (const graph of graphs(app.rootGraph)) {
      for (const node of [...graph.nodes]) added.push(...speedUpLoader(graph, node));
      graph.updateExecutionOrder(); // else the next run would, in a step of its own
    }
    app.canvas.setDirty(true, true);
    // A node may change its size when it is first drawn, which would be a step of its own.
    await new Promise((resolve) => setTimeout(resolve, 250));
  } finally {
    app.canvas.emitAfterChange();
  }
  if (added.length) toast("success", `Added ${added.join(", ")}. Undo takes it back.`);
  else toast("info", "Nothing to add: no model, VAE or ControlNet here lacks a speed-up node.");
});

/**
 * @param {Graph} graph
 * @returns {Set<Graph>} The graph and the subgraphs that it uses.
 */
function graphs(graph) {
  const inner = graph.nodes.flatMap((node) =>
    node.isSubgraphNode() ? [...graphs(node.subgraph)] : [],
  );
  return new Set([graph, ...inner]);
}

/**
 * A loader is any node that gives a type without taking it.
 * @param {Graph} graph
 * @param {GraphNode} node
 * @returns {string[]} The titles of the nodes that were added.
 */
function speedUpLoader(graph, node) {
  if (node.isVirtualNode || node.isSubgraphNode()) return [];
  return node.outputs.flatMap((output, slot) => {
    const type = String(output.type);
    if (!Object.hasOwn(NODES, type) || NODES[type].includes(node.type)) return [];
    if (node.inputs.some((input) => input.type === type)) return [];
    const links = linksFrom(graph, output).filter((link) => !reachesOurs(graph, link, new Set()));
    return links.length ? [insert(graph, node, slot, NODES[type][0], links).title] : [];
  });
}

/**
 * @param {Graph} graph
 * @param {GraphNode["outputs"][number]} output
 */
function linksFrom(graph, output) {
  return (output.links ?? []).flatMap((id) => graph.getLink(id) ?? []);
}

/**
 * @param {Graph} graph
 * @param {Link} link
 * @param {Set<GraphNode>} seen
 * @returns {boolean}
 */
function reachesOurs(graph, link, seen) {
  const node = graph.getNodeById(link.target_id);
  const type = String(link.type);
  if (!node || seen.has(node)) return false;
  seen.add(node);
  const inside = node.isSubgraphNode() ? [...graphs(node.subgraph)].flatMap((g) => g.nodes) : [];
  if ([node, ...inside].some((other) => NODES[type]?.includes(other.type))) return true;
  return node.outputs
    .flatMap((output) => linksFrom(graph, output))
    .some((next) => next.type === type && reachesOurs(graph, next, seen));
}

/**
 * @param {Graph} graph
 * @param {GraphNode} loader
 * @param {number} slot
 * @param {string} type
 * @param {Link[]} links
 */
function insert(graph, loader, slot, type, links) {
  /** @type {GraphNode | null} */
  const node = /** @type {any} */ (window).LiteGraph.createNode(type);
  if (!node) throw new Error(`the server has no node ${type}`);
  node.pos = freePlace(graph, loader, node);
  graph.add(node);
  for (const link of links) {
    const { inputNode, subgraphOutput } = link.resolve(graph);
    if (inputNode) node.connect(0, inputNode, link.target_slot, link.parentId);
    else subgraphOutput?.connect(node.outputs[0], node, link.parentId);
  }
  loader.connect(slot, node, 0);
  return node;
}

/**
 * The nearest place that covers no node, above, below or to the right of the loader.
 * @param {Graph} graph
 * @param {GraphNode} loader
 * @param {GraphNode} node
 * @returns {[number, number]}
 */
function freePlace(graph, loader, node) {
  /** @param {number} x @param {number} y */
  const isFree = (x, y) =>
    graph.nodes.every(
      ({ pos, size }) =>
        x + node.size[0] + GAP <= pos[0] ||
        pos[0] + size[0] + GAP <= x ||
        y + node.size[1] + GAP <= pos[1] ||
        pos[1] + size[1] + GAP <= y,
    );
  for (let distance = 0; ; distance += GAP) {
    for (const x of [loader.pos[0] + loader.size[0] + GAP, loader.pos[0]]) {
      for (const y of [loader.pos[1] - distance, loader.pos[1] + distance]) {
        if (isFree(x, y)) return [x, y];
      }
    }
  }
}
