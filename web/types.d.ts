// What the server pushes (nodes/panel/state.py), and names for the frontend's types.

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

/** One model's work of one kind in a job, in seconds. */
export interface JobPart {
  model: number;
  what: string;
  ours: number;
  without: number | null;
  slower: boolean;
}

/** The last job that ran through our nodes to its end, in seconds. */
export interface Job {
  /** The id that `POST /warmstart/measure` takes. */
  row: number;
  took: number;
  ours: number;
  without: number | null;
  /** If not, both times are for running it again as things were when it was measured. */
  as_it_ran: boolean;
  got_ready: boolean;
  outdated: boolean;
  parallel: boolean;
  measuring: boolean;
  problem: string;
  parts: JobPart[];
}

export interface Saved {
  /** Negative if more was lost. */
  seconds: number;
  jobs: number;
  unmeasured: number;
}

export interface Result {
  /** Null is exact. */
  level: string | null;
  seconds: number;
  /** Null if it is the exact picture. */
  psnr: number | null;
  files: string[];
  /** What Approximate Model said of the run. */
  text: string;
}

export interface Comparison {
  id: string;
  workflow: string | null;
  stage: "queued" | "running" | "done" | "cancelled" | "failed";
  error: string;
  warm: boolean;
  levels: (string | null)[];
  results: Result[];
  /** Within ComfyUI's temporary folder. */
  folder: string;
  frames: number;
  /** The number of the frame in each of a result's files. */
  shown: number[];
  /** Compiling went on meanwhile, so the times do not compare. */
  unlike: boolean;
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
  job?: Job | null;
  saved?: Saved;
  comparison?: Comparison | null;
  histories?: Record<number, Omit<Compile, "model">[]>;
  compiles?: Compile[];
  messages?: string[];
  checks?: Check[];
  store?: Store | { error: string };
  memory?: Device[];
}
