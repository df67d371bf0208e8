// The panel's section on the store of compiled code.

import { action, post, request } from "./client.js";
import { button, bytes, h, save, section } from "./dom.js";
import { app } from "./host.js";

const remove = action("The entry was not deleted", (/** @type {string} */ id) =>
  post("/warmstart/store/delete", { id }),
);

const clear = action("The store was not cleared", async () => {
  const sure = await app.extensionManager.dialog.confirm({
    title: "Clear Warmstart's store?",
    message: "Each model will compile again after ComfyUI's next start.",
    type: "delete",
  });
  if (sure) await post("/warmstart/store/clear");
});

const exportAll = action("Nothing was exported", async () => {
  save(await (await request("/warmstart/store/export")).blob(), "warmstart-bundle.zip");
});

/** @param {import("./types").Status} status */
export function storeSection({ store }) {
  if (!store) return null;
  if ("error" in store) return section("Store", h("p", {}, `It cannot be read: ${store.error}.`));
  return section(
    "Store",
    h("p", {}, `${bytes(store.bytes)} of ${bytes(store.limit)}`),
    h("code", {}, store.store),
    store.entries.length
      ? [
          h("ul.ws-entries", {}, store.entries.map(entry)),
          h("div.ws-buttons", {}, button("Export", exportAll), button("Clear", clear)),
        ]
      : store.kernel_bytes
        ? [
            h("p.ws-muted", {}, "It holds only Warmstart's own kernels."),
            h("div.ws-buttons", {}, button("Clear", clear)),
          ]
        : h("p.ws-muted", {}, "It is empty. Compiled code is kept here for the next start."),
    h(
      "details",
      {},
      h("summary", {}, "How to import"),
      h(
        "p",
        {},
        "A bundle is code, so import only one that you trust. A page or a workflow cannot do it. " +
          "In ComfyUI's folder, run this with ComfyUI's Python:",
      ),
      h("code", {}, importCommand(store.store)),
    ),
  );
}

/** @param {string} folder */
function importCommand(folder) {
  const plugin = decodeURIComponent(new URL(import.meta.url).pathname.split("/").at(-2) ?? "");
  const [program, store] = [`custom_nodes/${plugin}`, folder].map(quoted);
  return `python ${program} cache import FILE --trust --store ${store}`;
}

/** @param {string} path */
function quoted(path) {
  if (/^[\w/.-]+$/.test(path)) return path;
  return /^([a-z]:|\\\\)/i.test(path) ? `"${path}"` : `'${path.replaceAll("'", "'\\''")}'`;
}

/** @param {import("./types").Entry} entry */
function entry({ id, name, block, bytes: size, last_used, damage, unusable }) {
  const used = new Date(last_used * 1000).toLocaleDateString();
  const problem = damage ? `Damaged: ${damage}` : unusable && `Does not fit: ${unusable}`;
  return h(
    "li.ws-card",
    { "data-key": id },
    h(
      "div.ws-row",
      {},
      h("span", { title: id }, name || id),
      button("Delete", () => remove(id), { "aria-label": `Delete ${name || id}` }),
    ),
    h("p.ws-state", { "data-state": problem ? "warning" : "ok" }, problem || "Fits this machine"),
    h("p.ws-muted", {}, [!name.includes(block) && block, bytes(size), `last used ${used}`].filter(Boolean).join(", ")),
  );
}
