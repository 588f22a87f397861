import { failure } from "./error.js";
import { Entry } from "./files/cache.js";
import type { Source } from "./files/find.js";
import { openFolders } from "./files/folders.js";
import { parseRepository } from "./files/names.js";
import { Link } from "./link/link.js";
import type { Facts, LoadEvent, Order } from "./link/protocol.js";
import { Model, toJson } from "./model.js";
import { node } from "./node.js";
import type * as types from "./types/options.js";

/** Opens a model, downloading it first if need be. */
async function load(source: types.ModelSource, options: types.LoadOptions = {}): Promise<Model> {
  const { heads = {}, profile, onProgress, onWarning = console.warn, ...rest } = options;
  const headSource = (head: (typeof heads)[string]) =>
    head instanceof ArrayBuffer || head instanceof Uint8Array
      ? [new Blob([head.slice(0)])]
      : normalize(head, "heads");
  const order = {
    ...toOrder(source, rest),
    heads: Object.fromEntries(Object.entries(heads).map(([name, head]) => [name, headSource(head)])),
    profile: typeof profile === "object" ? toJson(profile) : profile,
  };
  const onEvent = (event: LoadEvent) => ("warning" in event ? onWarning(event.warning) : onProgress?.(event));
  const link = await Link.open(options);
  try {
    return new Model(
      link,
      await link.call<Facts, LoadEvent>({ method: "load", order }, options.signal, onEvent),
    );
  } catch (error) {
    await link.close();
    throw error;
  }
}

/** Tells from its header whether a model is supported, fits and is cached. Nothing is stored. */
async function inspect(
  source: types.ModelSource,
  options: types.InspectOptions = {},
): Promise<types.Inspection> {
  const order = toOrder(source, options);
  const link = await Link.open(options);
  return link
    .call<types.Inspection>({ method: "inspect", order }, options.signal)
    .finally(() => link.close());
}

/** Where there is no storage, the cache is empty. */
async function entries(options: types.CacheOptions): Promise<Entry[]> {
  return openFolders(options).then(Entry.all, () => []);
}

/** The downloaded models. */
const cache = {
  async list(options: types.CacheOptions = {}): Promise<types.CacheEntry[]> {
    return Promise.all((await entries(options)).map((entry) => entry.summary()));
  },

  /** Tells whether it was there. */
  async remove(source: string | URL, options: types.CacheOptions = {}): Promise<boolean> {
    const entry = (await entries(options)).find((entry) => entry.source === normalize(source));
    await entry?.remove();
    return entry !== undefined;
  },

  async clear(options: types.CacheOptions = {}): Promise<void> {
    for (const entry of await entries(options)) await entry.remove();
  },
};

export const Weftline = { load, inspect, cache };

/** Whatever option is not known here goes to Rust, which refuses those that it does not know either. */
function toOrder(source: types.ModelSource, options: types.InspectOptions): Order {
  const { signal: _signal, worker: _worker, gpu, cache, cacheDir, offline, hub, draft, ...engine } = options;
  if (gpu && !("GPUValidationError" in globalThis)) {
    const remedy = "with the package `webgpu`, call `Object.assign(globalThis, globals)` first";
    throw failure("unsupported_environment", `WebGPU's classes are not global; ${remedy}`, "gpu");
  }
  const fetching = {
    cache,
    cacheDir,
    offline,
    hub: { endpoint: node?.env.HF_ENDPOINT || undefined, token: tokenFromEnvironment(), ...hub },
  };
  const order = { source: normalize(source), fetching, engine: JSON.parse(toJson(engine)) };
  if (draft === "lookup") order.engine.draft = draft;
  const hasFiles = draft !== undefined && draft !== "lookup" && engine.speculate !== "off";
  return hasFiles ? { ...order, draft: normalize(draft, "draft") } : order;
}

function tokenFromEnvironment(): string | undefined {
  const isWithheld = /^(1|on|yes|true)$/i.test(node?.env.HF_HUB_DISABLE_IMPLICIT_TOKEN ?? "");
  return isWithheld ? undefined : node?.env.HF_TOKEN;
}

/** A worker has another base URL than the page. */
function normalize(source: types.ModelSource, param = "source"): Source {
  if (source instanceof Blob) return [source];
  if (source instanceof URL) {
    return node && source.protocol === "file:"
      ? node.getBuiltinModule("node:url").fileURLToPath(source)
      : source.href;
  }
  if (typeof source === "string" && source) {
    if (node || (param !== "heads" && parseRepository(source))) return source;
    const base = globalThis.document?.baseURI ?? location.href;
    if (URL.canParse(source, base)) return new URL(source, base).href;
  }
  const files = Array.from<unknown>(source ?? []);
  if (files.length > 0 && files.every((file) => file instanceof Blob)) return files;
  throw failure("invalid_value", "a model is a URL, `owner/repo[:QUANT]`, a File or a list of Files", param);
}
