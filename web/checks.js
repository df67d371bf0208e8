// The panel's section on the doctor's checks, with the warnings and the diagnostic report.

import { action, request } from "./client.js";
import { button, h, save, section } from "./dom.js";
import { toast } from "./host.js";

const VERDICTS = { ok: "", warning: " (warning)", failed: " (failed)" };

const copyReport = action("There is no report", async () => {
  const text = JSON.stringify(await (await request("/warmstart/report")).json(), null, 2);
  try {
    await navigator.clipboard.writeText(text);
    toast("success", "The report is copied. It has no prompts, paths or file names.");
  } catch {
    // A page that is served over plain HTTP from another machine has no clipboard.
    save(new Blob([text], { type: "application/json" }), "warmstart-report.json");
    toast("info", "This page may not use the clipboard, so the report was saved as a file.");
  }
});

/** @param {import("./types").Status} status */
export function checksSection({ checks = [], messages = [] }) {
  const items = checks.map(({ name, state, detail }) =>
    h(
      "li.ws-state",
      { "data-state": state },
      h("span", {}, h("b", {}, `${name}${VERDICTS[state]}: `), detail),
    ),
  );
  const warnings = messages.map((message) => h("li", {}, message)).reverse();
  return section(
    "Checks",
    h("ul", {}, items),
    warnings.length > 0 &&
      h("details", {}, h("summary", {}, `Messages (${warnings.length})`), h("ul", {}, warnings)),
    button("Copy diagnostic report", copyReport),
  );
}
