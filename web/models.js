// The panel's section on models: their state, their times and their compiles.

import { action, post } from "./client.js";
import { button, h, section } from "./dom.js";
import { api, toast } from "./host.js";

/** @typedef {import("./types").Status} Status */
/** @typedef {import("./types").Time} Time */

const cancel = action("Nothing was cancelled", async () => {
  const { cancelled } = await post("/warmstart/cancel");
  if (cancelled) toast("info", "Compiling was cancelled. The next run starts it again.");
});

const measure = action("Eager was not measured", async (/** @type {number} */ id) => {
  const job = await post("/warmstart/measure", { id });
  await post("/prompt", { ...job, client_id: api.clientId });
});

/** @param {Status} status */
export function modelsSection(status) {
  const { models, compiling, compiles = [] } = status;
  const orphans = compiles.filter(({ model }) => !models.some(({ id }) => id === model));
  return section(
    "Models",
    models.length ? models.map((model) => card(model, status)) : firstStep(),
    compiling > 0 && button("Cancel compiling", cancel),
    history("Compiles for models that are gone", orphans),
  );
}

function firstStep() {
  return h(
    "div.ws-card",
    {},
    h("h4", {}, "Nothing is compiled in this session"),
    h(
      "p",
      {},
      "Warmstart changes nothing until a workflow has its nodes. Press Speed up this workflow, " +
        "or open one of its templates, and then press Run.",
    ),
  );
}

/**
 * @param {import("./types").Model} model
 * @param {Status} status
 */
function card({ id, title, file, device, detail, state, text, reasons }, status) {
  const compiles = (status.compiles ?? []).filter(({ model }) => model === id);
  return h(
    "article.ws-card",
    { "data-key": String(id), "aria-label": title },
    h("div.ws-row", {}, h("h4", {}, title), h("span.ws-muted", {}, device)),
    file && h("p.ws-muted", {}, file),
    h("p.ws-state", { "data-state": state, role: "status" }, text),
    reasons.map((reason) => h("p", {}, reason)),
    detail && !reasons.join().includes(detail) && h("p", {}, detail),
    (status.times?.[id] ?? []).map(times),
    history("Compiles", compiles),
  );
}

/** @param {Time} time */
function times({ id, what, milliseconds: ours, eager_milliseconds: eager, measuring }) {
  const offer = {
    title: "Queues the job again without Warmstart, for a few steps. It saves nothing.",
    "aria-disabled": String(measuring),
  };
  const label = measuring ? "Measuring…" : eager === null ? "Measure eager" : "Measure again";
  return h(
    "div.ws-times",
    { "data-key": String(id) },
    h("p.ws-muted", {}, what),
    h("p.ws-row", {}, h("span", {}, "Warmstart"), h("b", {}, duration(ours, "after one more"))),
    h("p.ws-row", {}, h("span", {}, "Eager"), h("b", {}, duration(eager, "not measured"))),
    h(
      "p.ws-row",
      {},
      h("span", {}, ours !== null && eager !== null && verdict(eager / ours)),
      button(label, () => measuring || measure(id), offer),
    ),
  );
}

/**
 * @param {number | null} milliseconds
 * @param {string} otherwise
 */
function duration(milliseconds, otherwise) {
  if (milliseconds === null) return h("span.ws-muted", {}, otherwise);
  if (milliseconds >= 1000) return `${(milliseconds / 1000).toFixed(2)} s`;
  return `${milliseconds.toFixed(milliseconds < 100 ? 1 : 0)} ms`;
}

/** @param {number} gain */
function verdict(gain) {
  if (gain >= 1.05) return `${gain.toFixed(1)}× as fast`;
  if (gain > 0.95) return "About the same";
  return "Slower here. Bypass the node";
}

/**
 * @param {string} title
 * @param {import("./types").Compile[]} compiles
 */
function history(title, compiles) {
  const items = compiles.map(({ region, cause, seconds }) =>
    h("li", {}, `${region}, ${Math.round(seconds)} s`, h("p.ws-muted", {}, `Cause: ${cause}`)),
  );
  const summary = h("summary", {}, `${title} (${items.length})`);
  return items.length > 0 && h("details", {}, summary, h("ul", {}, items.reverse()));
}

/** The models whose background compile has been seen, and not yet its end. */
const awaited = new Set();

/** @param {Status} status */
export function announceCompiles({ models }) {
  for (const id of awaited) if (!models.some((model) => model.id === id)) awaited.delete(id);
  for (const { id, title, state, text, background } of models) {
    if (state === "compiling" && background) awaited.add(id);
    if (state === "compiling" || state === "starting" || !awaited.delete(id)) continue;
    if (state === "stopped" || state === "uncompiled") toast("warn", `${title}: ${text}.`);
    else toast("success", `${title} is compiled. New runs use it.`);
  }
}
