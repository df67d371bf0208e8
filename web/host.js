// ComfyUI's frontend, with the types that it publishes.

// @ts-expect-error The server has this file, and the checkout does not.
import { app as untyped } from "../../scripts/app.js";

/** @type {import("@comfyorg/comfyui-frontend-types").ComfyApp} */
export const app = untyped;
export const api = app.api;

/**
 * @typedef {object} NodeDefinition
 * @property {string} display_name
 * @property {Record<string, Record<string, [string | unknown[], ...unknown[]]>>} [input]
 * @property {unknown[]} [output]
 */

/**
 * It is a global, which is set after extensions are imported.
 * @returns {{
 *   LGraphNode: {prototype: import("./types").GraphNode},
 *   createNode(type: string): import("./types").GraphNode | null,
 *   isValidConnection(one: unknown, other: unknown): boolean,
 *   registered_node_types: Record<string, {nodeData?: NodeDefinition} | undefined>,
 * }}
 */
export const liteGraph = () => /** @type {any} */ (window).LiteGraph;

/**
 * @param {"success" | "info" | "warn" | "error"} severity
 * @param {string} detail
 */
export function toast(severity, detail) {
  const life = severity === "error" ? 12000 : 6000;
  app.extensionManager.toast.add({ severity, summary: "Warmstart", detail, life });
}
