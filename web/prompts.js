// Adds our nodes to a prompt, which is a workflow on its way to the server.

import { definition, readPrompt } from "./flow.js";
import { APPROXIMATION, Placement, SPEED_UPS } from "./placement.js";

/** @typedef {import("./flow.js").Prompt} Prompt */
/** @typedef {import("./placement.js").Rule} Rule */
/** @typedef {(wire: import("./flow.js").Wire, rule: Rule) => boolean} Spared */

/**
 * @param {Prompt} original
 * @param {Spared} spared Says which wires are to stay as they are.
 * @returns The changed copy, and the types of the nodes that were added or were in the way.
 */
export function withSpeedUps(original, spared) {
  const prompt = copy(original);
  const changes = SPEED_UPS.map((rule) => fill(prompt, rule, "warmstart", spared));
  const added = changes.flatMap((change) => change.added);
  return { prompt, added, rivals: changes.flatMap((change) => change.rivals) };
}

/**
 * @param {Prompt} original
 * @param {string | null} level
 * @returns {Prompt} A copy in which every sampler has that level, or is exact.
 */
export function withApproximation(original, level) {
  const prompt = copy(original);
  if (level) fill(prompt, APPROXIMATION, "approximate", () => false);
  for (const [id, { class_type: type, inputs }] of Object.entries(prompt)) {
    if (type !== APPROXIMATION.add) continue;
    if (level) inputs.level = level;
    else remove(prompt, id, inputs[APPROXIMATION.input]);
  }
  return prompt;
}

/**
 * @param {Prompt} prompt
 * @returns {Prompt}
 */
function copy(prompt) {
  const nodes = Object.entries(prompt).map(([id, it]) => [id, { ...it, inputs: { ...it.inputs } }]);
  return Object.fromEntries(nodes);
}

/**
 * @param {Prompt} prompt
 * @param {Rule} rule
 * @param {string} tag
 * @param {Spared} spared
 */
function fill(prompt, rule, tag, spared) {
  const { gaps, rivals } = new Placement(readPrompt(prompt), rule, (wire) => spared(wire, rule));
  const ids = new Set();
  for (const { wire } of gaps) {
    const title = definition(rule.add)?.display_name;
    if (!title) throw new Error(`the server has no node ${rule.add}`);
    const inputs = prompt[wire.to.id].inputs;
    // ComfyUI's cache knows our nodes by their ids, so each run must give them the same.
    const id = `${wire.from?.id}.${tag}.${wire.slot}`;
    const node = { class_type: rule.add, inputs: { [rule.input]: inputs[wire.name] } };
    prompt[id] ??= Object.assign(node, { _meta: { title } });
    inputs[wire.name] = [id, 0];
    ids.add(id);
  }
  return { added: [...ids].map(() => rule.add), rivals: [...rivals] };
}

/**
 * @param {Prompt} prompt
 * @param {string} id
 * @param {unknown} source What its users get instead.
 */
function remove(prompt, id, source) {
  delete prompt[id];
  for (const { inputs } of Object.values(prompt)) {
    for (const [name, value] of Object.entries(inputs)) {
      if (Array.isArray(value) && value[0] === id) inputs[name] = source;
    }
  }
}
