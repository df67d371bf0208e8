// What the user has gained: the last job with and without Warmstart, and the time saved so far.

import { action, queueSideJob } from "./client.js";
import { button, duration, h, section } from "./dom.js";
import { isOn } from "./every_run.js";

/** @typedef {import("./types").Job} Job */

const measure = action("Nothing was measured", (/** @type {number} */ id) =>
  queueSideJob("/warmstart/measure", { id }),
);

/** @param {import("./types").Status} status */
export function timeSection({ job, saved, models, compiling }) {
  if (!job || !saved) return null;
  const states = models.filter(({ id }) => job.parts.some(({ model }) => model === id));
  const isReady = !compiling && states.every(({ state }) => state !== "stopped");
  const offer = {
    title: "Queues a few steps of this job, with and without Warmstart. It saves nothing.",
    "aria-disabled": String(job.measuring || !isReady),
  };
  const isNew = job.without === null && !job.outdated;
  const label = job.measuring ? "Measuring…" : isNew ? "Measure" : "Measure again";
  return section(
    "Time",
    h(
      "div.ws-card",
      { "aria-label": "This job", role: "group" },
      row("With Warmstart", h("b.ws-figure", {}, duration(job.ours))),
      row(
        "Without Warmstart",
        job.without === null
          ? h("span.ws-muted", {}, job.outdated ? "out of date" : "not measured")
          : h("b.ws-figure", {}, duration(job.without)),
      ),
      h(
        "p.ws-row",
        {},
        h("b", {}, job.without !== null && verdict(job.without / job.ours)),
        !job.parallel && button(label, () => measure(job.row), offer),
      ),
      h("p.ws-muted", {}, basis(job, isReady)),
      job.problem &&
        h("p.ws-state", { "data-state": "warning" }, `Not all was measured: ${job.problem}.`),
    ),
    total(saved),
  );
}

/**
 * @param {Job} job
 * @param {boolean} isReady
 */
function basis({ without, took, as_it_ran, got_ready, outdated, parallel }, isReady) {
  if (parallel) return "Your last job. It ran on several GPUs at once, which cannot be measured.";
  if (without === null) {
    if (!isReady) return "Your last job. It can be measured once compiling is complete.";
    if (outdated) return "Your last job. It did not run at the pace that was measured earlier.";
    return "Your last job. Measure runs a few of its steps both ways, and saves nothing.";
  }
  if (as_it_ran) return "Your last job. The time without is worked out from a few measured steps.";
  const why = got_ready ? "while Warmstart got ready" : "at another pace";
  return `Your last job if it ran now, from a few measured steps. It took ${duration(took)} ${why}.`;
}

/** @param {import("./types").Saved} saved */
function total({ seconds, jobs, unmeasured }) {
  const isKnown = unmeasured < jobs || seconds !== 0;
  const count = jobs === 1 ? "1 job" : `${jobs} jobs`;
  const rest = unmeasured > 0 ? ` Unmeasured work in ${unmeasured} of them is left out.` : "";
  return h(
    "div.ws-card",
    { "data-key": "total", "aria-label": "So far", role: "group" },
    row(
      seconds < 0 ? "Lost so far" : "Saved so far",
      isKnown
        ? h("b.ws-figure", {}, duration(Math.abs(seconds)))
        : h("span.ws-muted", {}, "not measured"),
    ),
    h("p.ws-muted", {}, `In ${count} since ComfyUI started. Compiling counts as a loss.${rest}`),
  );
}

/** @param {import("./types").JobPart} part */
export function partTimes({ what, ours, without, slower }) {
  const advice = `Bypass the node${isOn() ? ", or turn off Speed up every run" : ""}.`;
  return h(
    "div.ws-times",
    { "data-key": what },
    row(what, h("b", {}, duration(ours))),
    without !== null && row("Without Warmstart", h("b", {}, duration(without))),
    slower && h("p.ws-state", { "data-state": "warning" }, `Slower here. ${advice}`),
  );
}

/**
 * @param {string} label
 * @param {Element} value
 */
const row = (label, value) => h("p.ws-row", {}, h("span", {}, label), value);

/** @param {number} gain */
export function verdict(gain) {
  if (gain >= 1.05) return `${gain.toFixed(1)}× as fast`;
  return gain >= 0.95 ? "About the same" : `${Math.round(100 / gain - 100)}% slower`;
}
