// The sidebar tab. It asks for updates only while it can be seen.

import { checksSection } from "./checks.js";
import { Compare } from "./compare.js";
import { button, h, update } from "./dom.js";
import { everyRunSwitch } from "./every_run.js";
import { memorySection } from "./memory.js";
import { modelsSection } from "./models.js";
import { speedUp } from "./speed_up.js";
import { storeSection } from "./store.js";
import { timeSection } from "./times.js";
import { keepUncovered } from "./uncover.js";

export class Panel {
  #root = h("div.ws-panel");
  #client;
  #compare = new Compare();
  #onScreen = false;

  /** @param {import("./client.js").Client} client */
  constructor(client) {
    this.#client = client;
    client.onChange(() => this.#draw());
    const tell = () => {
      client.setPanel(this.#onScreen && !document.hidden);
      this.#draw();
    };
    // The frontend does not call `destroy` when another tab takes this one's place.
    new IntersectionObserver((changes) => {
      this.#onScreen = changes.at(-1)?.isIntersecting ?? false;
      tell();
    }).observe(this.#root);
    document.addEventListener("visibilitychange", tell);
    keepUncovered(this.#root);
  }

  /** @param {HTMLElement} container */
  mount(container) {
    if (this.#root.parentNode !== container) container.replaceChildren(this.#root);
  }

  unmount() {
    this.#root.remove();
  }

  #draw() {
    if (!this.#onScreen) return;
    const focus = document.activeElement;
    const heading = this.#root.contains(focus) && focus?.closest("section")?.querySelector("h3");
    update(this.#root, view(this.#client.status, this.#compare));
    if (heading && !focus?.isConnected) heading.focus(); // the button went with its entry
  }
}

/**
 * @param {import("./types").Status} status
 * @param {Compare} compare
 */
function view(status, compare) {
  const failed = status.checks?.filter(({ state }) => state === "failed") ?? [];
  const sections = [
    timeSection,
    modelsSection,
    () => compare.section(status),
    memorySection,
    storeSection,
    checksSection,
  ];
  const why = status.error ? `The server could not look: ${status.error}` : "Waiting for the server…";
  return h(
    "div.ws-panel",
    {},
    h(
      "header",
      {},
      h("h2", {}, "Warmstart"),
      button("Speed up this workflow", speedUp, { "data-primary": "" }),
      everyRunSwitch(),
      failed.map(({ detail }) => h("p.ws-state", { "data-state": "failed" }, `${detail}.`)),
    ),
    status.memory && !status.error
      ? sections.map((draw) => draw(status))
      : h("p.ws-waiting", { role: "status" }, why),
  );
}
