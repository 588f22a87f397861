/**
 * A URL (of any one file, if the model is split), `[hf.co/]owner/repo[:QUANT]`, a `File` or all the `File`s
 * of a split model, or in Node a path.
 */
export type ModelSource = string | URL | Blob | ArrayLike<Blob>;

export interface CallOptions {
  /** Cancels the call, which then fails with the code `aborted`. */
  signal?: AbortSignal;
}

/** Bytes of the download, and then of the weights on their way to the device. */
export interface LoadProgress {
  phase: "download" | "upload";
  done: number;
  total: number;
}

export interface CacheOptions {
  /** In Node, the folder of the cache; by default `weftline` in the user's cache folder. */
  cacheDir?: string;
}

export interface FetchOptions extends CacheOptions {
  /** Whether to keep downloads, as by default. */
  cache?: boolean;
  /** Never touch the network. Without this, a cached model still loads when the network is gone. */
  offline?: boolean;
  /** The Hugging Face endpoint, and an access token that is sent only there. */
  hub?: { endpoint?: string; token?: string };
}

/** The options of Rust's `Builder`. */
export interface EngineOptions {
  /** `auto`, the default, takes a hardware GPU and else the CPU. The others never fall back. */
  backend?: "auto" | "gpu" | "cpu" | "reference";
  /** `minimal` keeps to WebGPU's default limits, with no optional feature. */
  gpuFeatures?: "all" | "minimal";
  /** The most tokens in a prompt and its reply together; by default the model's own length. */
  context?: number;
  /** How keys and values are stored; `f16` by default. */
  cacheType?: "f32" | "f16" | "q8_0" | "q4_0" | "tiered" | "basis";
  /** Lets prompts and replies run past `context`, of which the first tokens and the latest are kept. */
  endless?: boolean;
  /** Whether to use the `draft`. `auto`, the default, does so while that is faster. */
  speculate?: "auto" | "on" | "off";
  /** Encodes float weights while loading. */
  quantize?: "q8_0" | "q4_0";
  /** `exact` never rounds activations to int8. By default generation is `fast` and decisions are `exact`. */
  precision?: "fast" | "exact";
  /** The most requests in one batch; 32 by default. */
  parallel?: number;
  /** How many more requests may wait; 1024 by default. */
  queue?: number;
  /** The most bytes to spend on keeping earlier prompts and replies for reuse. */
  cacheBudget?: number;
  /** A Jinja template in place of the model's own. */
  chatTemplate?: string;
}

export interface InspectOptions extends EngineOptions, FetchOptions, CallOptions {
  /** What guesses the next tokens: a DSpark draft, a small model with the same tokens, or `"lookup"`. */
  draft?: ModelSource;
  /** Whether to run in a worker, as by default. */
  worker?: boolean;
  /** A WebGPU implementation in place of `navigator.gpu`. The model then runs on this thread. */
  gpu?: { requestAdapter(options?: never): Promise<unknown> };
}

export interface LoadOptions extends InspectOptions {
  /** Head files by name, each a URL (in Node also a path) or its bytes. */
  heads?: Record<string, string | URL | Blob | ArrayBuffer | Uint8Array>;
  /** How questions are laid out: `default`, `alias3`, or a profile's JSON. */
  profile?: string | object;
  onProgress?: (progress: LoadProgress) => void;
  /** Told when a model has to run uncached. By default that goes to the console. */
  onWarning?: (message: string) => void;
}

export interface Device {
  backend: "gpu" | "cpu";
  name: string;
}

/** What a model's header tells. */
export interface Inspection {
  /** The bytes of its files, and of its draft's. */
  size: number;
  /** Whether it would load with no download. */
  cached: boolean;
  supported: boolean;
  /** Whether it is within the device's limits. Browsers do not tell how much memory a GPU has free. */
  fits: boolean;
  /** Why it is not supported or does not fit. */
  reason?: string;
  name?: string;
  architecture?: string;
  /** Bytes on the device: with an empty context, and for each token. */
  memory?: { fixed: number; perToken: number };
  device?: Device;
  fallbackReason?: string | null;
  context?: number;
}

export interface CacheEntry {
  /** The URL or reference that was loaded. */
  source: string;
  size: number;
  /** Less than `size` if a download was interrupted. */
  stored: number;
}

export interface Stats {
  running: number;
  waiting: number;
  snapshots: number;
  /** Batches run so far. */
  steps: number;
  /** Rounds of speculation so far, the tokens drafted and accepted in them, and how often it gave way. */
  speculation: { rounds: number; drafted: number; accepted: number; fallbacks: number };
  deviceBytes: number;
  /** The size of the WebAssembly heap, which never shrinks. */
  heapBytes: number;
}
