// Reads what a run would execute, from the open graph or from a prompt, as steps and wires.

import { liteGraph } from "./host.js";

/** @typedef {import("./types").Graph} Graph */
/** @typedef {import("./types").GraphNode} GraphNode */
/** @typedef {import("./types").Link} Link */
/** @typedef {Record<string, {class_type: string, inputs: Record<string, any>}>} Prompt */

/**
 * A node that runs. One in a subgraph is a step for each use of that subgraph.
 * @typedef {object} Step
 * @property {string} id As in a prompt, like `12:3`.
 * @property {string} type
 * @property {string[]} takes The types of its inputs.
 * @property {string[]} gives The types of its outputs.
 * @property {Record<string, unknown>} values
 * @property {Wire[]} incoming
 * @property {Wire[]} outgoing
 * @property {GraphNode} [node]
 */

/**
 * What feeds an input, seen through subgraphs, reroutes and bypassed nodes.
 * @typedef {object} Wire
 * @property {Step | undefined} from Undefined if nothing arrives.
 * @property {number} slot
 * @property {Step} to
 * @property {string} name
 * @property {string} type Of the input.
 * @property {Hop[]} hops From the source on. A prompt's wire has none.
 * @property {GraphNode} [muted] The node at which it breaks off.
 */

/** @typedef {{graph: Graph, link: Link, target: GraphNode | null}} Hop */
/** @typedef {{graph: Graph, prefix: string, outer?: Scope, instance?: GraphNode}} Scope */

export const [ACTIVE, MUTED, BYPASSED] = [0, 2, 4];

/** @param {GraphNode} node */
const isOff = (node) => node.mode === MUTED || node.mode === BYPASSED;

/**
 * The frontend's own export would lose the links, and has nodes upload what they show.
 * @param {Graph} root
 * @returns {Step[]}
 */
export function readGraph(root) {
  const found = [...running({ graph: root, prefix: "" })];
  /** @type {Map<string, Step>} */
  const steps = new Map();
  for (const { scope, node } of found) {
    const id = `${scope.prefix}${node.id}`;
    steps.set(id, {
      id,
      node,
      type: node.type,
      takes: node.inputs.map(({ type }) => String(type)),
      gives: node.outputs.map(({ type }) => String(type)),
      values: Object.fromEntries(node.widgets?.map(({ name, value }) => [name, value]) ?? []),
      incoming: [],
      outgoing: [],
    });
  }
  for (const { scope, node } of found) {
    const to = /** @type {Step} */ (steps.get(`${scope.prefix}${node.id}`));
    node.inputs.forEach(({ name }, index) => {
      const [link, type] = [linkInto(node, index), to.takes[index]];
      if (!link) return;
      const { id, ...traced } = trace(scope, link, type);
      connect({ ...traced, from: steps.get(id ?? ""), to, name, type });
    });
  }
  return [...steps.values()];
}

/**
 * @param {Prompt} prompt
 * @returns {Step[]}
 */
export function readPrompt(prompt) {
  /** @type {Map<string, Step>} */
  const steps = new Map();
  for (const [id, { class_type: type, inputs: values }] of Object.entries(prompt)) {
    const takes = Object.values(inputTypes(type));
    const gives = definition(type)?.output?.map(String) ?? [];
    steps.set(id, { id, type, takes, gives, values, incoming: [], outgoing: [] });
  }
  for (const to of steps.values()) {
    for (const [name, value] of Object.entries(to.values)) {
      if (!Array.isArray(value)) continue;
      const type = inputTypes(to.type)[name] ?? "*";
      connect({ from: steps.get(value[0]), slot: value[1], to, name, type, hops: [] });
    }
  }
  return [...steps.values()];
}

/**
 * What the server says of a type of node.
 * @param {string} type
 */
export function definition(type) {
  return liteGraph().registered_node_types[type]?.nodeData;
}

/**
 * @param {string} type
 * @returns {Record<string, string>} By the inputs' names.
 */
function inputTypes(type) {
  const { required, optional } = definition(type)?.input ?? {};
  const inputs = Object.entries({ ...required, ...optional });
  return Object.fromEntries(
    inputs.map(([name, [kind]]) => [name, Array.isArray(kind) ? "COMBO" : kind]),
  );
}

/** @param {Wire} wire */
function connect(wire) {
  wire.to.incoming.push(wire);
  wire.from?.outgoing.push(wire);
}

/**
 * @param {Scope} scope
 * @returns {Generator<{scope: Scope, node: GraphNode}>}
 */
function* running(scope) {
  for (const node of scope.graph.nodes) {
    if (isOff(node)) continue;
    if (node.isSubgraphNode()) yield* running(enter(scope, node, node.subgraph));
    else if (!node.isVirtualNode) yield { scope, node };
  }
}

/**
 * @param {Scope} outer
 * @param {GraphNode} instance
 * @param {Graph} graph
 * @returns {Scope}
 */
function enter(outer, instance, graph) {
  return { graph, prefix: `${outer.prefix}${instance.id}:`, outer, instance };
}

/**
 * Follows a link back to the step that it comes from, by the frontend's rules.
 * @param {Scope} scope
 * @param {Link | null | undefined} link
 * @param {string} type Of the input at its end.
 * @returns {{id?: string, slot: number, hops: Hop[], muted?: GraphNode}}
 */
function trace(scope, link, type) {
  /** @type {Hop[]} */
  const hops = [];
  const seen = new Set(); // reroutes can be wired in a ring
  while (link && !seen.has(`${scope.prefix}${link.id}`)) {
    seen.add(`${scope.prefix}${link.id}`);
    /** @type {Graph} */
    const graph = scope.graph;
    /** @type {number} */
    const slot = link.origin_slot;
    hops.unshift({ graph, link, target: graph.getNodeById(link.target_id) });
    if (link.originIsIoNode && scope.outer && scope.instance) {
      [link, scope] = [linkInto(scope.instance, outerSlot(scope.instance, slot)), scope.outer];
      continue;
    }
    /** @type {GraphNode | null} */
    const node = graph.getNodeById(link.origin_id);
    if (!node) break;
    if (node.mode === MUTED) return { slot, hops, muted: node };
    if (node.mode === BYPASSED) link = passedOn(node, slot, type);
    else if (node.isSubgraphNode()) {
      link = node.subgraph.outputs[slot]?.getLinks()[0];
      scope = enter(scope, node, node.subgraph);
    } else if (node.isVirtualNode) [link, scope] = behindVirtual(scope, node, slot);
    else return { id: `${scope.prefix}${node.id}`, slot, hops };
  }
  return { slot: 0, hops };
}

/**
 * A subgraph's node answers `getInputLink` with a link inside it.
 * @param {GraphNode} node
 * @param {number} slot
 */
function linkInto(node, slot) {
  return slot < 0 ? null : liteGraph().LGraphNode.prototype.getInputLink.call(node, slot);
}

/**
 * In later frontends, a subgraph's node can have more inputs than the subgraph.
 * @param {GraphNode} instance
 * @param {number} slot
 */
function outerSlot(instance, slot) {
  const name = instance.isSubgraphNode() ? instance.subgraph.inputs[slot]?.name : "";
  return instance.inputs[slot]?.name === name ? slot : instance.findInputSlot(name);
}

/**
 * The link that a bypassed node hands to an output.
 * @param {GraphNode} node
 * @param {number} slot
 * @param {string} type
 */
function passedOn(node, slot, type) {
  const types = node.inputs.map((input) => input.type);
  /** @param {string | number} own */
  const fits = (own) =>
    [node.outputs[slot]?.type, type].every((other) => liteGraph().isValidConnection(own, other));
  const choices = ["*", ""].includes(type)
    ? [slot, 0]
    : [fits(types[slot]) ? slot : -1, types.indexOf(type), types.findIndex(fits)];
  const index = choices.find((choice) => choice in types);
  return index === undefined ? null : linkInto(node, index);
}

/**
 * A Reroute has an input. A Get node stands for the input of a Set node, here or in an outer graph.
 * @param {Scope} scope
 * @param {GraphNode} node
 * @param {number} slot
 * @returns {[Link | null | undefined, Scope]}
 */
function behindVirtual(scope, node, slot) {
  const source = node.resolveVirtualOutput?.(slot);
  if (!source) return [node.getInputLink(slot), scope];
  while (scope.outer && scope.graph !== source.node.graph) scope = scope.outer;
  const links = linksFrom(scope.graph, source.node.id, source.slot);
  const toSet = links.find((link) => {
    const target = scope.graph.getNodeById(link.target_id);
    return target?.isVirtualNode && !target.isSubgraphNode() && target.type !== "Reroute";
  });
  return [toSet, scope];
}

/**
 * @param {Graph} graph
 * @param {GraphNode["id"]} origin
 * @param {number} slot
 * @returns {Link[]}
 */
export function linksFrom(graph, origin, slot) {
  const links = [...graph.links.values()];
  return links.filter((link) => link.origin_id === origin && link.origin_slot === slot);
}
