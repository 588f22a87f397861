import { aborted } from "../error.js";
import type { Link } from "./link.js";
import type { Call } from "./protocol.js";

/**
 * Starts a streaming call. The promise resolves at the call's first event, which means that the request was
 * accepted. Chunks then queue up until they are read. Leaving the loop that reads them cancels the request.
 */
export function stream<Chunk>(
  link: Link,
  call: Call,
  signal?: AbortSignal,
): Promise<AsyncIterableIterator<Chunk>> {
  const leaving = new AbortController();
  const stop = signal ? AbortSignal.any([signal, leaving.signal]) : leaving.signal;
  const chunks: Chunk[] = [];
  const waiting: (() => void)[] = [];
  const wake = () => {
    for (const resume of waiting.splice(0)) resume();
  };
  let ending: { error?: unknown } | undefined;
  let isOver = false;

  const iterator: AsyncIterableIterator<Chunk> = {
    [Symbol.asyncIterator]: () => iterator,
    async next() {
      while (chunks.length === 0 && !ending) await new Promise<void>((resume) => waiting.push(resume));
      if (isOver) return { done: true, value: undefined };
      const value = signal?.aborted ? undefined : chunks.shift();
      if (value) return { done: false, value };
      isOver = true;
      if (signal?.aborted) throw aborted(signal);
      if (ending?.error) throw ending.error;
      return { done: true, value: undefined };
    },
    async return() {
      isOver = true;
      leaving.abort();
      return { done: true, value: undefined };
    },
  };

  return new Promise((resolve, reject) => {
    const onEvent = (chunk: Chunk | null) => {
      if (chunk) chunks.push(chunk);
      resolve(iterator);
      wake();
    };
    const end = (error?: unknown) => {
      ending = { error };
      reject(error);
      wake();
    };
    link.call(call, stop, onEvent).then(() => end(), end);
  });
}
