import { describe, type Failure, failure } from "../error.js";
import init, { onPanic } from "../generated/core.js";
import { node } from "../node.js";

/** These listeners are called when the WebAssembly instance crashes. None of Rust's promises settles afterwards. */
export const crashListeners = new Set<(failure: Failure) => void>();

let started: Promise<void> | undefined;

/** Compiles the WebAssembly module, once for each thread. */
export function start(): Promise<void> {
  started ??= instantiate().catch((error) => {
    started = undefined;
    const remedy = "it needs WebAssembly with SIMD, and its .wasm file to be served";
    throw failure("unsupported_environment", `Weftline cannot start (${describe(error)}); ${remedy}`);
  });
  return started;
}

async function instantiate(): Promise<void> {
  const url = new URL("../generated/core_bg.wasm", import.meta.url);
  await init({ module_or_path: node ? await node.getBuiltinModule("node:fs/promises").readFile(url) : url });
  onPanic((cause: string) => {
    const message = `Weftline crashed (${cause}); load the model again, and please report this`;
    for (const listener of crashListeners) listener({ code: "internal_error", message });
  });
}

/** Yields to the event loop, so that messages can arrive. A timer would be slowed to 4 ms, or to a second in a hidden tab. */
export function pause(): Promise<void> {
  return new Promise((resolve) => {
    if (node) return setImmediate(resolve);
    const { port1, port2 } = new MessageChannel();
    port1.onmessage = () => resolve(port1.close());
    port2.postMessage(null);
  });
}

/** A promise that settles when `signal` aborts. Rust takes such a promise to cancel a call. */
export function whenAborted(signal: AbortSignal): Promise<unknown> {
  return new Promise((resolve) =>
    signal.aborted ? resolve(null) : signal.addEventListener("abort", resolve),
  );
}
