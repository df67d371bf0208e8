// What the server pushes (nodes/overview.py), and names for the frontend's types.

import type { ComfyApp, DOMWidget, DOMWidgetOptions } from "@comfyorg/comfyui-frontend-types";

export type Graph = ComfyApp["rootGraph"];
export type GraphNode = Graph["nodes"][number];
export type Link = NonNullable<ReturnType<GraphNode["connect"]>>;

/** The published types have this method's arguments and result, but not the method. */
export interface HasDomWidgets {
  addDOMWidget(
    name: string,
    type: string,
    element: HTMLElement,
    options: DOMWidgetOptions<string>,
  ): DOMWidget<HTMLElement, string>;
}

export type State =
  | "starting"
  | "compiling"
  | "compiled"
  | "stopped"
  | "cached"
  | "ready"
  | "partial"
  | "uncompiled";

export interface Model {
  id: number;
  title: string;
  file: string;
  device: string;
  detail: string;
  state: State;
  text: string;
  reasons: string[];
  background: boolean;
}

export interface Time {
  id: number;
  what: string;
  milliseconds: number | null;
  eager_milliseconds: number | null;
  measuring: boolean;
}

export interface Compile {
  region: string;
  cause: string;
  seconds: number;
  model: number | null;
}

export type Part = "weights" | "warmstart" | "reserved" | "others" | "unknown" | "free";

export interface Device {
  device: string;
  name: string;
  total: number;
  parts: Partial<Record<Part, number>> | null;
  peak: number;
  history: (number | null)[];
  note: string;
}

export interface Entry {
  id: string;
  name: string;
  block: string;
  bytes: number;
  last_used: number;
  damage: string | null;
  unusable: string | null;
}

export interface Store {
  store: string;
  bytes: number;
  kernel_bytes: number;
  limit: number;
  entries: Entry[];
}

export interface Check {
  name: string;
  state: "ok" | "warning" | "failed";
  detail: string;
}

export interface Status {
  lines: Record<string, { state: State; text: string }>;
  models: Model[];
  compiling: number;
  // The rest comes only while the panel is open. Null waits for the running job.
  error?: string | null;
  times?: Record<number, Time[]>;
  compiles?: Compile[];
  messages?: string[];
  checks?: Check[];
  store?: Store | { error: string };
  memory?: Device[];
}
