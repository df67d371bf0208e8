// The setting that speeds up each run. It changes the prompt that is sent, and never the graph.

import { h } from "./dom.js";
import { readGraph } from "./flow.js";
import { api, app, toast } from "./host.js";
import { aboutRivals, doesJob, listed } from "./placement.js";
import { withSpeedUps } from "./prompts.js";

/** @typedef {import("./flow.js").Prompt} Prompt */

const ID = "Warmstart.SpeedUpEveryRun";
const NAME = "Speed up every run";
const TOOLTIP =
  "Each run from this page gets Warmstart's nodes on its way to the server. The workflow stays " +
  "as it is, so it also opens for people who lack Warmstart.";

/** What each workflow's user was last told, so that a message comes once and not with each run. */
const told = new Map();
let isWrapped = false;

export const setting = {
  id: /** @type {any} */ (ID), // the published types list only ComfyUI's own
  category: ["Warmstart", "Runs", NAME],
  name: NAME,
  tooltip: TOOLTIP,
  type: /** @type {const} */ ("boolean"),
  defaultValue: false,
  /** @param {unknown} on */
  onChange(on) {
    told.clear();
    if (on && !isWrapped) wrapQueue();
    for (const box of document.querySelectorAll(".ws-every-run input")) {
      if (box instanceof HTMLInputElement) box.checked = Boolean(on);
    }
  },
};

export const isOn = () => app.extensionManager.setting.get(ID) === true;

/** The setting as a checkbox. */
export function everyRunSwitch() {
  const box = /** @type {HTMLInputElement} */ (h("input", { type: "checkbox" }));
  box.checked = isOn();
  box.addEventListener("change", () => app.extensionManager.setting.set(ID, box.checked));
  return h("label.ws-switch.ws-every-run", { title: TOOLTIP }, box, NAME);
}

/**
 * @param {Prompt} prompt Of the open workflow.
 * @returns {Prompt} As Run would send it.
 */
export function asRun(prompt) {
  return isOn() ? spedUp(prompt).prompt : prompt;
}

/**
 * To bypass a node of ours is to ask for a run without it, and only the graph still shows that.
 * @param {Prompt} prompt
 */
function spedUp(prompt) {
  const wires = readGraph(app.rootGraph).flatMap((step) => step.incoming);
  const hops = new Map(wires.map(({ to, name, hops }) => [`${to.id}/${name}`, hops]));
  return withSpeedUps(prompt, ({ to, name }, rule) =>
    (hops.get(`${to.id}/${name}`) ?? []).some(({ target }) => doesJob(rule, target)),
  );
}

/** The frontend has no hook for this. Saving and exporting do not come this way. */
function wrapQueue() {
  const queue = api.queuePrompt;
  api.queuePrompt = function (number, job, ...rest) {
    return queue.call(this, number, isOn() ? changed(job) : job, ...rest);
  };
  isWrapped = true;
}

/** @param {Parameters<typeof api.queuePrompt>[1]} job */
function changed(job) {
  /** @param {"info" | "warn"} severity @param {string} text */
  const tell = (severity, text) => {
    if (text && told.get(job.workflow?.id) !== text) toast(severity, text);
    told.set(job.workflow?.id, text);
  };
  try {
    const { prompt, added, rivals } = spedUp(job.output);
    const sentences = [
      added.length && `This run gets ${listed(added)}. The workflow stays as it is.`,
      rivals.length && aboutRivals(rivals),
    ];
    tell("info", sentences.filter(Boolean).join(" "));
    return { ...job, output: /** @type {typeof job.output} */ (prompt) };
  } catch (error) {
    tell("warn", `This run is not sped up: ${error instanceof Error ? error.message : error}.`);
    return job;
  }
}
