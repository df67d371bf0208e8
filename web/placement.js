// Finds where a node of ours must go, so that every use of a model passes it exactly once.

import { definition } from "./flow.js";

/** @typedef {import("./flow.js").Step} Step */
/** @typedef {import("./flow.js").Wire} Wire */
/** @typedef {import("./flow.js").Hop} Hop */

/**
 * @typedef {object} Rule
 * @property {string} kind The type of wire.
 * @property {string} add The node to add.
 * @property {string} input Its input of that type.
 * @property {string[]} [alike] Other nodes that do its job.
 * @property {(loader: Step) => boolean} [builtIn] Whether a loader does its job.
 * @property {RegExp} [rivals] Nodes that rule it out.
 * @property {boolean} [late] It goes next to the sampler, and not next to the loader.
 */

const COMPILERS = /TorchCompile|CompileModel|StableFast|TensorRTLoader/;
const ONEDIFF_LOADER = "OneDiffCheckpointLoaderSimple";

/** @type {Rule[]} */
export const SPEED_UPS = [
  {
    kind: "MODEL",
    add: "WarmstartCompileModel",
    input: "model",
    alike: ["WarmstartLoadCompiledCache", "ModelSpeedup"],
    builtIn: ({ type }) => type === ONEDIFF_LOADER,
    rivals: COMPILERS,
  },
  {
    kind: "VAE",
    add: "WarmstartVaeSpeedup",
    input: "vae",
    alike: ["VaeSpeedup"],
    builtIn: ({ type, values }) => type === ONEDIFF_LOADER && values.vae_speedup === "enable",
    rivals: COMPILERS,
  },
  {
    kind: "CONTROL_NET",
    add: "WarmstartCompileControlNet",
    input: "control_net",
    alike: ["ControlnetSpeedup"],
    rivals: COMPILERS,
  },
];

/**
 * Late, so that a new level runs no LoRA node again, after which ComfyUI would patch the weights.
 * @type {Rule}
 */
export const APPROXIMATION = {
  kind: "MODEL",
  add: "WarmstartApproximateModel",
  input: "model",
  late: true,
};

const RESULTS = ["LATENT", "IMAGE", "AUDIO", "VIDEO"];
/** These hold no other kind. Any other type may: a switch's, a pipe's or a guider's. */
const PLAIN = new Set([
  ...RESULTS,
  ...SPEED_UPS.map(({ kind }) => kind),
  ..."CLIP CONDITIONING SIGMAS MASK BOUNDING_BOX INT FLOAT STRING BOOLEAN".split(" "),
]);

/**
 * @param {Rule} rule
 * @param {{type: string} | null | undefined} node
 */
export function doesJob(rule, node) {
  return [rule.add, ...(rule.alike ?? [])].some((type) => type === node?.type);
}

export class Placement {
  /**
   * The wires that lack the node, each with the first hop that can take it.
   * @type {{wire: Wire, hop: Hop | undefined}[]}
   */
  gaps = [];
  /**
   * The types of the nodes that were in the way.
   * @type {Set<string>}
   */
  rivals = new Set();
  /** The links that must stay as they are. Other wires share them, as in a subgraph. */
  taken = new Set();
  /** @type {Rule} */
  #rule;
  /** @type {(wire: Wire) => boolean} */
  #spared;

  /**
   * @param {Step[]} steps
   * @param {Rule} rule
   * @param {(wire: Wire) => boolean} spared Says which wires are to stay without the node.
   */
  constructor(steps, rule, spared = () => false) {
    [this.#rule, this.#spared] = [rule, spared];
    for (const wire of steps.flatMap((step) => step.incoming)) {
      if (!this.#suits(wire)) for (const { link } of wire.hops) this.taken.add(link);
    }
    const loaders = steps.filter((step) => this.#loads(step) && !this.#ends(step));
    const wires = new Set(loaders.flatMap((loader) => this.#onward(loader)));
    for (const wire of wires) {
      if (spared(wire) || this.#ends(wire.to) || !this.#isUsed(wire)) continue;
      const hop = wire.hops.find(({ link }) => !this.taken.has(link));
      if (this.#suits(wire) && (hop || !wire.hops.length)) this.gaps.push({ wire, hop });
      else for (const next of this.#onward(wire.to)) wires.add(next);
    }
  }

  /** The gaps' wires, and all that they lead to. */
  get lacking() {
    const wires = new Set(this.gaps.map(({ wire }) => wire));
    for (const wire of wires) for (const next of this.#onward(wire.to)) wires.add(next);
    return [...wires];
  }

  /** @param {Step} step */
  #loads({ gives, takes, incoming }) {
    const { kind } = this.#rule;
    return gives.includes(kind) && !takes.includes(kind) && !incoming.some(this.#carries);
  }

  /**
   * Whether nothing is to be added behind a step. A rival is noted.
   * @param {Step} step
   */
  #ends(step) {
    if (this.#isRival(step)) this.rivals.add(step.type);
    return this.#isRival(step) || this.#isDone(step);
  }

  /** @param {Step} step */
  #isDone(step) {
    return doesJob(this.#rule, step) || Boolean(this.#rule.builtIn?.(step));
  }

  /** @param {Step} step */
  #isRival(step) {
    return Boolean(this.#rule.rivals?.test(step.type)) && !this.#isDone(step);
  }

  /** @param {Step} step */
  #onward(step) {
    return step.outgoing.filter(this.#carries);
  }

  /** @param {Wire} wire */
  #hasKind({ from, slot, type }) {
    return [from?.gives[slot], type].includes(this.#rule.kind);
  }

  /** @param {Wire} wire */
  #suits(wire) {
    const waits = this.#rule.late && this.#handsOn(wire.to);
    return this.#carries(wire) && this.#hasKind(wire) && !this.#leadsToOne(wire) && !waits;
  }

  /**
   * Whether the node can as well go behind this step.
   * @param {Step} step
   */
  #handsOn(step) {
    const onward = this.#onward(step);
    if (samples(step) || step.incoming.some(this.#comesFromOne)) return false;
    return onward.length > 0 && onward.every((wire) => this.#hasKind(wire));
  }

  #carries = memoised(({ from, slot }) => {
    if (!from || from.gives[slot] === this.#rule.kind) return Boolean(from);
    return !PLAIN.has(from.gives[slot]) && from.incoming.some(this.#carries);
  });

  #comesFromOne = memoised((wire) => {
    if (!wire.from || !this.#carries(wire)) return false;
    return this.#isDone(wire.from) || wire.from.incoming.some(this.#comesFromOne);
  });

  #leadsToOne = memoised((wire) => {
    if (this.#spared(wire) || this.#isDone(wire.to) || this.#isRival(wire.to)) return true;
    return this.#onward(wire.to).some(this.#leadsToOne);
  });

  /** A scheduler and a detector take a MODEL too, and gain nothing. */
  #isUsed = memoised(({ to }) => {
    return this.#rule.kind !== "MODEL" || samples(to) || this.#onward(to).some(this.#isUsed);
  });
}

/**
 * A node without outputs may save a result, or send the model on without a wire.
 * @param {Step} step
 */
function samples({ gives }) {
  return !gives.length || gives.some((type) => RESULTS.includes(type));
}

/**
 * A question about a wire that asks it of other wires. In a ring, the answer is no.
 * @param {(wire: Wire) => boolean} ask
 * @returns {(wire: Wire) => boolean}
 */
function memoised(ask) {
  const answers = new Map();
  return (wire) => {
    if (!answers.has(wire)) answers.set(wire, false).set(wire, ask(wire));
    return answers.get(wire);
  };
}

/**
 * @param {string[]} types Of nodes.
 * @returns {string} Like `Compile Model (2), VAE Speedup`.
 */
export function listed(types) {
  const named = [...new Set(types)].map((type) => {
    const count = types.filter((other) => other === type).length;
    return `${definition(type)?.display_name ?? type}${count > 1 ? ` (${count})` : ""}`;
  });
  return named.join(", ");
}

/** @param {string[]} rivals */
export function aboutRivals(rivals) {
  const nodes = listed([...new Set(rivals)]);
  return `What goes through ${nodes} was left alone. Bypass that to use Warmstart there.`;
}
