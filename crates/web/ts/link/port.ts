import { node } from "../node.js";
import type { Incoming, Outgoing } from "./protocol.js";

/** A way to a host. */
export interface Port {
  send(message: Outgoing): void;
  close(): void;
  /** An idle model must not keep Node from exiting. */
  setBusy?(isBusy: boolean): void;
}

type Receive = (message: Incoming) => void;

export async function onThisThread(receive: Receive, gpu?: object): Promise<Port> {
  const { Host } = await import("../host/host.js");
  // A listener must not run inside Rust's stack, from where it could call Rust again.
  const host = new Host((message) => queueMicrotask(() => receive(message)), gpu);
  return { send: (message) => host.receive(message), close: () => host.close() };
}

export function inWorker(receive: Receive): Port {
  const stopped = (cause?: string) => {
    const message = cause
      ? `Weftline's worker stopped (${cause}); load the model again, or a smaller one if memory is short`
      : "Weftline's worker did not start; serve the package from this page's origin, or pass `worker: false`";
    receive({ crash: { code: cause ? "internal_error" : "unsupported_environment", message } });
  };
  if (node) {
    // In a variable, so that bundlers do not take it for an asset.
    const script = "../worker.js";
    const threads = node.getBuiltinModule("node:worker_threads");
    const thread = new threads.Worker(new URL(script, import.meta.url), { execArgv: [] });
    thread.on("message", receive).on("error", (error) => stopped(error.message));
    return {
      send: (message) => thread.postMessage(message),
      close: () => void thread.terminate(),
      setBusy: (isBusy) => (isBusy ? thread.ref() : thread.unref()),
    };
  }
  const worker = new Worker(new URL("../worker.js", import.meta.url), { type: "module" });
  worker.onmessage = ({ data }) => receive(data);
  worker.onerror = (error) => stopped(error.message);
  return { send: (message) => worker.postMessage(message), close: () => worker.terminate() };
}
