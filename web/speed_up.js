// Puts our nodes into the open workflow.

import { action } from "./client.js";
import { ACTIVE, BYPASSED, linksFrom, readGraph } from "./flow.js";
import { app, liteGraph, toast } from "./host.js";
import { APPROXIMATION, Placement, SPEED_UPS, aboutRivals, doesJob, listed } from "./placement.js";

/** @typedef {import("./types").Graph} Graph */
/** @typedef {import("./types").GraphNode} GraphNode */
/** @typedef {import("./types").Link} Link */
/** @typedef {import("./placement.js").Rule} Rule */
/** @typedef {{pos: ArrayLike<number>, size: ArrayLike<number>}} Box */

const GAP = 50;

export const speedUp = action("The workflow was not changed in full", async () => {
  const changes = await asOneUndoStep(() => SPEED_UPS.map(fill));
  const [added, woken, rivals, muted] = /** @type {const} */ ([
    "added",
    "woken",
    "rivals",
    "muted",
  ]).map((part) => changes.flatMap((change) => change[part]));
  const changed = added.length + woken.length > 0;
  const sentences = [
    added.length && `Added ${listed(added)}.`,
    woken.length && `Turned on the bypassed ${listed(woken)}.`,
    changed && "Undo takes it back.",
    rivals.length && aboutRivals(rivals),
    muted.length && `Nothing runs behind the muted ${listed(muted)}.`,
  ];
  const nothing =
    "Nothing to add: no model, VAE or ControlNet that runs here lacks a speed-up node.";
  toast(changed ? "success" : "info", sentences.filter(Boolean).join(" ") || nothing);
});

/**
 * Gives every sampler one Approximate Model at that level. With null, they are bypassed.
 * @param {string | null} level
 */
export async function setApproximation(level) {
  const count = await asOneUndoStep(() => {
    if (level) fill(APPROXIMATION);
    const steps = readGraph(app.rootGraph);
    const nodes = steps.flatMap((step) => (doesJob(APPROXIMATION, step) && step.node) || []);
    for (const node of nodes) {
      if (level) setValue(node, "level", level);
      else node.mode = BYPASSED;
    }
    return nodes.length;
  });
  if (level && !count) throw new Error("no sampler in this workflow takes a MODEL");
  const state = level ? `set to ${level}` : "bypassed";
  if (count) toast("success", `Approximate Model is ${state}. Undo takes it back.`);
  else toast("info", "This workflow is exact already.");
}

/**
 * @template Result
 * @param {() => Result} change
 */
async function asOneUndoStep(change) {
  app.canvas.emitBeforeChange();
  try {
    const result = change();
    // Else the next run would do so, in a step of its own.
    for (const graph of [app.rootGraph, ...app.rootGraph.subgraphs.values()]) {
      graph.updateExecutionOrder();
    }
    app.canvas.setDirty(true, true);
    // A node may change its size when it is first drawn, which would be a step too.
    await new Promise((resolve) => setTimeout(resolve, 250));
    return result;
  } finally {
    app.canvas.emitAfterChange();
  }
}

/**
 * @param {Rule} rule
 * @returns The types of the nodes that were added or turned on, and of those that were in the way.
 */
function fill(rule) {
  const woken = [];
  for (let node; (node = bypassedButNeeded(rule)); ) {
    node.mode = ACTIVE;
    woken.push(node.type);
  }
  const steps = readGraph(app.rootGraph);
  const { gaps, rivals, taken } = new Placement(steps, rule);
  const added = [];
  const moved = new Set();
  for (const { hop } of gaps) {
    if (!hop || moved.has(hop.link)) continue;
    const { graph, link } = hop;
    // Also those to nodes that are off for now, so that they are fast once they are turned on.
    const links = linksFrom(graph, link.origin_id, link.origin_slot).filter(
      (it) => !taken.has(it) && !doesJob(rule, graph.getNodeById(it.target_id)),
    );
    if (!links.length) continue;
    for (const it of links) moved.add(it);
    insert(graph, rule.add, links);
    added.push(rule.add);
  }
  const broken = steps.flatMap((step) => step.incoming).flatMap((wire) => wire.muted ?? []);
  const muted = [...new Set(broken)].filter((it) => doesJob(rule, it)).map((it) => it.type);
  return { added, woken, rivals: [...rivals], muted };
}

/** @param {Rule} rule */
function bypassedButNeeded(rule) {
  const { lacking, taken } = new Placement(readGraph(app.rootGraph), { ...rule, late: false });
  const hops = lacking.flatMap((wire) => wire.hops).filter(({ link }) => !taken.has(link));
  return hops.find(({ target }) => target?.mode === BYPASSED && doesJob(rule, target))?.target;
}

/**
 * @param {GraphNode} node
 * @param {string} name
 * @param {string} value
 */
function setValue(node, name, value) {
  const slot = node.findInputSlot(name);
  if (slot >= 0 && node.getInputLink(slot)) node.disconnectInput(slot); // a wire outranks a widget
  const widget = node.widgets?.find((it) => it.name === name);
  if (widget) widget.value = value;
}

/**
 * @param {Graph} graph
 * @param {string} type
 * @param {Link[]} links All from one output.
 */
function insert(graph, type, links) {
  const node = liteGraph().createNode(type);
  if (!node) throw new Error(`the server has no node ${type}`);
  const { outputNode: source, subgraphInput } = links[0].resolve(graph);
  const slot = links[0].origin_slot;
  node.pos = freePlace(graph, source ?? subgraphInput?.parent ?? node, node);
  graph.add(node);
  // Some files understate their last id, and a new link would then take the place of an old one.
  graph.state.lastLinkId = Math.max(graph.state.lastLinkId, ...graph.links.keys());
  // First, since a subgraph may drop an input that has no link left, and a switch its type.
  if (source) source.connect(slot, node, 0);
  else subgraphInput?.connect(node.inputs[0], node);
  for (const link of links) {
    const { inputNode, subgraphOutput } = link.resolve(graph);
    if (inputNode) node.connect(0, inputNode, link.target_slot, link.parentId);
    else subgraphOutput?.connect(node.outputs[0], node, link.parentId);
  }
}

/**
 * The nearest place above, below or to the right of the source that covers no node. It is in no
 * group but the source's own, since people mute whole groups.
 * @param {Graph} graph
 * @param {Box} source
 * @param {Box} node
 * @returns {[number, number]}
 */
function freePlace(graph, source, node) {
  const middle = { pos: [0, 1].map((i) => source.pos[i] + source.size[i] / 2), size: [0, 0] };
  const others = graph.groups.filter((group) => !isNear(group, middle, 0));
  /** @param {number[]} pos */
  const isFree = (pos) => {
    const box = { pos, size: node.size };
    const covers = graph.nodes.some((other) => isNear(other, box, GAP));
    return !covers && !others.some((group) => isNear(group, box, 0));
  };
  for (let distance = 0; ; distance += GAP / 5) {
    for (const x of [source.pos[0] + source.size[0] + GAP, source.pos[0]]) {
      for (const y of [source.pos[1] - distance, source.pos[1] + distance]) {
        if (isFree([x, y])) return [x, y];
      }
    }
  }
}

/**
 * @param {Box} one
 * @param {Box} other
 * @param {number} gap
 */
function isNear(one, other, gap) {
  return [0, 1].every(
    (i) =>
      one.pos[i] < other.pos[i] + other.size[i] + gap &&
      other.pos[i] < one.pos[i] + one.size[i] + gap,
  );
}
