// ComfyUI's frontend, with the types that it publishes.

// @ts-expect-error The server has this file, and the checkout does not.
import { app as untyped } from "../../scripts/app.js";

/** @type {import("@comfyorg/comfyui-frontend-types").ComfyApp} */
export const app = untyped;
export const api = app.api;

/**
 * @param {"success" | "info" | "warn" | "error"} severity
 * @param {string} detail
 */
export function toast(severity, detail) {
  const life = severity === "error" ? 12000 : 6000;
  app.extensionManager.toast.add({ severity, summary: "Warmstart", detail, life });
}
