// Keeps the status that the server pushes, and calls its routes.

import { api, toast } from "./host.js";

/** @typedef {import("./types").Status} Status */

/** @returns {Status} */
const nothing = () => ({ lines: {}, models: [], compiling: 0 });

export class Client {
  status = nothing();
  /** @type {((status: Status) => void)[]} */
  #listeners = [];
  #panel = false;
  #registered = false;
  #telling = Promise.resolve();

  start() {
    // The published types know only ComfyUI's own events.
    /** @type {EventTarget} */ (api).addEventListener("warmstart", (event) => {
      this.#set({ ...this.status, .../** @type {CustomEvent} */ (event).detail });
    });
    api.addEventListener("reconnecting", () => {
      this.#registered = false;
      this.#set(nothing());
    });
    // A socket's first message is a status, and a restarted server has forgotten this page.
    api.addEventListener("status", ({ detail }) => {
      if (detail && !this.#registered) this.#tell();
    });
    this.#tell();
  }

  /** @param {(status: Status) => void} listener */
  onChange(listener) {
    this.#listeners.push(listener);
  }

  /** @param {boolean} open */
  setPanel(open) {
    if (open === this.#panel) return;
    this.#panel = open;
    this.#tell();
  }

  /** @param {Status} status */
  #set(status) {
    this.status = status;
    for (const listener of this.#listeners) listener(status);
  }

  #tell() {
    if (!api.clientId || api.socket?.readyState !== WebSocket.OPEN) return;
    this.#registered = true;
    // One at a time, so that the last wish is the one that the server keeps.
    this.#telling = this.#telling.then(async () => {
      try {
        await post("/warmstart/watch", { client_id: api.clientId, panel: this.#panel });
      } catch {
        this.#registered = false;
      }
    });
  }
}

/**
 * Throws the server's own reason if it refuses.
 * @param {string} route
 * @param {RequestInit} [options]
 */
export async function request(route, options) {
  const response = await api.fetchApi(route, options);
  if (response.ok) return response;
  const { error, node_errors: nodes } = await response.json().catch(() => ({}));
  // If ComfyUI refuses a job, its own message does not say what is wrong with which node.
  const [node] = Object.values(nodes ?? {});
  const { message, details } = node?.errors?.[0] ?? {};
  if (message) throw new Error(`${node.class_type}: ${message} (${details})`);
  throw new Error(error?.message ?? error ?? `the server answered ${response.status}`);
}

/**
 * @param {string} route
 * @param {object} [body]
 */
export async function post(route, body = {}) {
  // The second tells the server that this is its own page, even behind a proxy.
  const headers = { "Content-Type": "application/json", "Warmstart-Panel": "1" };
  const response = await request(route, { method: "POST", headers, body: JSON.stringify(body) });
  return JSON.parse((await response.text()) || "{}"); // some of ComfyUI's routes answer nothing
}

/**
 * Has the server make one of the panel's own jobs, and queues it.
 * @param {string} route
 * @param {object} [body]
 */
export async function queueSideJob(route, body) {
  const job = await post(route, body);
  await post("/prompt", { ...job, client_id: api.clientId });
}

/**
 * Makes a button's handler. It ignores clicks while it runs, and tells the user if it fails.
 * @template {unknown[]} Arguments
 * @param {string} failure
 * @param {(...given: Arguments) => unknown} work
 * @returns {(...given: Arguments) => Promise<void>}
 */
export function action(failure, work) {
  const running = new Set();
  return async (...given) => {
    const key = JSON.stringify(given);
    if (running.has(key)) return;
    running.add(key);
    try {
      await work(...given);
    } catch (error) {
      toast("error", `${failure}: ${error instanceof Error ? error.message : error}.`);
    } finally {
      running.delete(key);
    }
  };
}
