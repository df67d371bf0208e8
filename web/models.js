// The panel's section on models: their state, their times and their compiles.

import { action, post, queueSideJob } from "./client.js";
import { button, h, section } from "./dom.js";
import { toast } from "./host.js";
import { partTimes } from "./times.js";

/** @typedef {import("./types").Status} Status */

const cancel = action("Nothing was cancelled", async () => {
  const { cancelled } = await post("/warmstart/cancel");
  if (cancelled) toast("info", "Compiling was cancelled. Resume starts it again.");
});

const resume = action("Compiling was not resumed", () => queueSideJob("/warmstart/resume"));

/** @param {Status} status */
export function modelsSection(status) {
  const { models, compiling, compiles = [] } = status;
  const orphans = compiles.filter(({ model }) => !models.some(({ id }) => id === model));
  const offer = { title: "Queues a few steps of the last job, and saves nothing." };
  return section(
    "Models",
    models.length ? models.map((model) => card(model, status)) : firstStep(),
    compiling > 0
      ? button("Cancel compiling", cancel)
      : models.some(({ state }) => state === "stopped") &&
          button("Resume compiling", resume, { ...offer, "data-key": "resume" }),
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
  const parts = status.job?.parts.filter(({ model }) => model === id) ?? [];
  return h(
    "article.ws-card",
    { "data-key": String(id), "aria-label": title },
    h("div.ws-row", {}, h("h4", {}, title), h("span.ws-muted", {}, place(device))),
    file && h("p.ws-muted", {}, file),
    h("p.ws-state", { "data-state": state, role: "status" }, text),
    reasons.map((reason) => h("p", {}, reason)),
    detail && !reasons.join().includes(detail) && h("p", {}, detail),
    parts.map(partTimes),
    history("Finished compiles", status.histories?.[id] ?? []),
  );
}

/** @param {string} device As in `cuda:0`. */
function place(device) {
  const [kind, number] = device.split(":");
  return kind === "cpu" ? "CPU" : Number(number) ? `GPU ${number}` : "GPU";
}

/**
 * @param {string} title
 * @param {Omit<import("./types").Compile, "model">[]} compiles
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
