// Shows what each level of Approximate Model does to the user's own workflow.

import { action, post, queueSideJob } from "./client.js";
import { button, duration, h, section, update } from "./dom.js";
import { asRun } from "./every_run.js";
import { api, app } from "./host.js";
import { withApproximation } from "./prompts.js";
import { setApproximation } from "./speed_up.js";
import { verdict } from "./times.js";

/** @typedef {import("./types").Comparison} Comparison */
/** @typedef {import("./types").Result} Result */

const start = action("Nothing was compared", async () => {
  const kept = asRun((await app.graphToPrompt()).output);
  // Any level will do: the server needs only the places where one applies.
  const prompt = withApproximation(kept, "medium");
  await queueSideJob("/warmstart/compare", { prompt, kept, workflow: app.rootGraph.id });
});

const cancel = action("Nothing was cancelled", async (/** @type {string} */ id) => {
  await post("/queue", { delete: [id] });
  await post("/interrupt", { prompt_id: id });
});

const apply = action(
  "The level was not applied",
  (/** @type {string | null} */ level, /** @type {string | null} */ workflow) => {
    if (workflow && workflow !== app.rootGraph.id) {
      throw new Error("these pictures are of another workflow. Open that one, or compare again");
    }
    return setApproximation(level);
  },
);

export class Compare {
  #dialog = /** @type {HTMLDialogElement} */ (h("dialog.ws-viewer", { "aria-label": "Compare" }));
  /** @type {Comparison | undefined} The one in the dialog. */
  #viewed;
  /** @type {string | null} */
  #level = null;
  #frame = 0;
  #wipe = 50;

  constructor() {
    // Else the arrow keys, Escape and Delete would also act on the workflow behind it.
    this.#dialog.addEventListener("keydown", (event) => event.stopPropagation());
    this.#dialog.addEventListener("close", () => this.#dialog.remove());
  }

  /** @param {import("./types").Status} status */
  section({ comparison }) {
    if (comparison && comparison.id === this.#viewed?.id) this.#show(comparison);
    const isUnderWay = comparison?.stage === "queued" || comparison?.stage === "running";
    return section(
      "Compare",
      comparison
        ? h("p", { role: "status" }, progress(comparison))
        : h(
            "p.ws-muted",
            {},
            "Approximate Model is faster still, but changes the picture. See how: this runs your " +
              "workflow with one seed, exactly and at each level, and saves nothing.",
          ),
      comparison && results(comparison, 0, (level) => this.#open(comparison, level)),
      comparison && notes(comparison),
      isUnderWay
        ? button("Cancel comparing", () => cancel(comparison.id))
        : button(comparison ? "Compare again" : "Compare levels", start),
    );
  }

  /**
   * @param {Comparison} comparison
   * @param {string | null} level
   */
  #open(comparison, level) {
    this.#level = level;
    this.#frame = 0;
    this.#wipe = 50;
    this.#dialog.replaceChildren(h("div.ws-stack"));
    document.body.append(this.#dialog);
    this.#show(comparison);
    this.#dialog.showModal();
  }

  /** @param {Comparison | undefined} comparison */
  #show(comparison = this.#viewed) {
    this.#viewed = comparison;
    const old = this.#dialog.firstElementChild;
    if (comparison && old && this.#dialog.isConnected) update(old, this.#viewer(comparison));
  }

  /** @param {Comparison} comparison */
  #viewer(comparison) {
    const { results: all, shown, frames } = comparison;
    const chosen = all.find(({ level }) => level && level === this.#level) ?? all[1] ?? all[0];
    /** @param {string | null} level */
    const choose = (level) => {
      this.#level = level ?? this.#level;
      this.#show();
    };
    return h(
      "div.ws-stack",
      {},
      h("div.ws-row", {}, h("h2", {}, "Compare"), button("Close", () => this.#dialog.close())),
      h(
        "div.ws-wipe",
        { style: `--ws-at: ${this.#wipe}%` },
        [all[0], chosen].map((result) => picture(comparison, result, this.#frame)),
        [all[0], chosen].map(({ level }) => h("b", {}, name(level))),
        h("i"),
        this.#slider("Divider", 100, this.#wipe, (value) => (this.#wipe = value)),
      ),
      frames > 1 &&
        h(
          "p.ws-row.ws-frames",
          {},
          this.#slider("Frame", shown.length - 1, this.#frame, (value) => (this.#frame = value)),
          h("span", {}, `Frame ${shown[this.#frame] + 1} of ${frames}`),
        ),
      results(comparison, this.#frame, choose, chosen, () => this.#dialog.close()),
      notes(comparison),
    );
  }

  /**
   * @param {string} label
   * @param {number} most
   * @param {number} value
   * @param {(value: number) => unknown} set
   */
  #slider(label, most, value, set) {
    const attributes = { type: "range", "aria-label": label, max: `${most}`, value: `${value}` };
    const slider = /** @type {HTMLInputElement} */ (h("input", attributes));
    slider.oninput = () => {
      set(slider.valueAsNumber);
      this.#show();
    };
    return slider;
  }
}

/** @param {Comparison} comparison */
function progress({ stage, error, warm, levels, results: { length: done } }) {
  if (stage === "failed") return `It stopped, since ${error}`;
  if (stage === "cancelled") return "It was cancelled.";
  if (stage === "queued") return "Waiting for the jobs before it…";
  if (done === levels.length) return "Click a picture to look closely.";
  if (!warm) return "Loading the models…";
  return `Running ${done + 1} of ${levels.length}: ${name(levels[done])}…`;
}

/**
 * @param {Comparison} comparison
 * @param {number} frame
 * @param {(level: string | null) => unknown} look
 * @param {Result} [chosen]
 * @param {() => unknown} [leave] Before a level is applied.
 */
function results(comparison, frame, look, chosen, leave) {
  const cards = comparison.results.map((result) => {
    const { level, seconds, psnr, text } = result;
    const view = button("", () => look(level), { "aria-label": `Look at ${name(level)}` });
    view.classList.add("ws-picture");
    view.append(picture(comparison, result, frame));
    const gain = level && !comparison.unlike && verdict(comparison.results[0].seconds / seconds);
    const use = () => {
      leave?.();
      apply(level, comparison.workflow);
    };
    return h(
      "li.ws-card",
      { "data-key": name(level), "data-chosen": String(result === chosen), title: text },
      view,
      h("p.ws-row", {}, h("b", {}, name(level)), h("b", {}, duration(seconds))),
      gain && h("p", {}, gain),
      level && h("p", {}, psnr === null ? "Same picture" : `PSNR ${psnr.toFixed(1)} dB`),
      button("Use", use, { "aria-label": `Use ${name(level)}` }),
    );
  });
  return cards.length > 0 && h("ul.ws-results", {}, cards);
}

/** @param {Comparison} comparison */
function notes({ results: [, ...levels], unlike }) {
  if (!levels.length) return null;
  const texts = [
    levels.every(({ psnr }) => psnr === null)
      ? `No level changed anything. ${levels[0].text && `Approximate Model says: ${levels[0].text}.`}`
      : "A higher PSNR is closer to the exact picture. Times are of sampling and decoding.",
    unlike && "Warmstart compiled meanwhile, so the times do not compare. Compare again after that.",
  ];
  return h("p.ws-muted", {}, texts.filter(Boolean).join(" "));
}

/**
 * @param {Comparison} comparison
 * @param {Result} result
 * @param {number} frame
 */
function picture({ folder }, { level, files }, frame) {
  const query = new URLSearchParams({ type: "temp", subfolder: folder, filename: files[frame] });
  return h("img", { src: api.apiURL(`/view?${query}`), alt: name(level), draggable: "false" });
}

/** @param {string | null} level */
const name = (level) => (level ? level[0].toUpperCase() + level.slice(1) : "Exact");
