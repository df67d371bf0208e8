// The panel's section on each device's memory.

import { action, post } from "./client.js";
import { button, bytes, h, section } from "./dom.js";
import { toast } from "./host.js";

/** @typedef {import("./types").Device} Device */

/** @type {[import("./types").Part, string][]} */
const PARTS = [
  ["weights", "Models"],
  ["warmstart", "Kept by Warmstart for speed"],
  ["reserved", "The rest of ComfyUI"],
  ["others", "Other programs"],
  ["unknown", "In use, owner unknown"],
  ["free", "Free"],
];
const READINGS = 120; // that the server keeps

const free = action("Nothing was freed", async () => {
  const { bytes: size, done } = await post("/warmstart/free");
  if (!size) toast("info", "Warmstart keeps no memory now.");
  else if (done) toast("success", `Freed ${bytes(size)}.`);
  else toast("info", `${bytes(size)} will be freed when the running model has finished.`);
});

/** @param {import("./types").Status} status */
export function memorySection({ memory = [] }) {
  const kind = memory[0]?.device === "cpu" ? "RAM" : "VRAM";
  return section(kind, memory.map(device), button(`Free Warmstart's ${kind}`, free));
}

/** @param {Device} device */
function device({ device, name, total, parts, peak, history, note }) {
  const shown = PARTS.flatMap(([part, label]) => {
    const size = parts?.[part];
    return size === undefined ? [] : [{ part, label, size }];
  });
  const used = parts ? bytes(total - (parts.free ?? 0)) : "?";
  return h(
    "div.ws-stack",
    { "data-key": device },
    device !== "cpu" && h("h4", {}, `${name} (${device})`),
    h(
      "p.ws-row",
      {},
      h("span", {}, `${used} of ${bytes(total)}`),
      peak > 0 &&
        h("span.ws-muted", { title: "The most seen while a panel was open" }, `Peak ${bytes(peak)}`),
    ),
    plot(history, total, peak),
    h(
      "div.ws-bar",
      { "aria-hidden": "true" },
      shown.map(({ part, size }) =>
        h("span", { "data-part": part, style: `width: ${(100 * size) / total}%` }),
      ),
    ),
    h(
      "ul.ws-legend",
      {},
      shown.map(({ part, label, size }) =>
        h("li", {}, h("i", { "data-part": part }), h("span", {}, label), h("span", {}, bytes(size))),
      ),
    ),
    note && h("p.ws-muted", {}, note),
  );
}

/**
 * The newest reading is on the right, and one that is not known leaves a gap.
 * @param {Device["history"]} history
 * @param {number} total
 * @param {number} peak
 */
function plot(history, total, peak) {
  const y = (/** @type {number} */ size) => (100 - (100 * size) / total).toFixed(1);
  const left = READINGS - history.length;
  const columns = history.map((size, i) =>
    size === null ? "" : `M${left + i} 100V${y(size)}h1V100z`,
  );
  return h(
    "svg.ws-plot",
    {
      viewBox: `0 0 ${READINGS} 100`,
      preserveAspectRatio: "none",
      role: "img",
      "aria-label": "Memory in use over the last minute",
    },
    h("path.ws-used", { d: columns.join("") }),
    h("path.ws-peak", { d: `M0 ${y(peak)}H${READINGS}` }),
  );
}
