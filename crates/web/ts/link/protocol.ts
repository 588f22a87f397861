import type { Failure } from "../error.js";
import type { Source } from "../files/find.js";
import type { Device, EngineOptions, FetchOptions, LoadProgress } from "../types/options.js";

export interface Order {
  source: Source;
  /** A draft that has files. */
  draft?: Source;
  fetching: FetchOptions;
  engine: EngineOptions & { draft?: "lookup" };
}

export interface LoadOrder extends Order {
  heads: Record<string, Source>;
  profile?: string;
}

export type LoadEvent = LoadProgress | { warning: string };

/** What does not change about an open model. */
export interface Facts {
  name: string;
  device: Device;
  fallbackReason: string | null;
  context: number;
  vocabulary: number;
  hiddenSize: number;
}

/** The calls whose body Rust reads as JSON. */
export type Method =
  | "chat"
  | "complete"
  | "tokenize"
  | "detokenize"
  | "ask"
  | "scan"
  | "embed"
  | "stats"
  | "forget"
  | "readout"
  | "snapshot";

export type Call =
  | { method: "inspect"; order: Order }
  | { method: "load"; order: LoadOrder }
  | { method: "release"; snapshot: number }
  | { method: Method; body: string; snapshot?: number };

/** To the host. Without a `call`, it aborts the one that has this id. */
export interface Outgoing {
  id: number;
  call?: Call;
}

/** From the host: any number of events for a call, and then its value or error. */
export type Incoming =
  | { id: number; event: unknown }
  | { id: number; value: unknown }
  | { id: number; error: Failure }
  | { crash: Failure };
