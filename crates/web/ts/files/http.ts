import { aborted, describe, failure, WeftlineError } from "../error.js";
import type { FetchOptions } from "../types/options.js";
import { type Bytes, ofBlob, ofParts } from "./bytes.js";
import { choose, parseRepository, shards } from "./names.js";

const STALL_MS = 30_000;
const RETRY_MS = [250, 1000, 3000];
/** Uncached reads keep a few blocks, since a layer's tensors are not read in the order of the file. */
const [BLOCK, BLOCKS_KEPT] = [4 << 20, 16];

/** What a server says of a file. `size` is 0 if it does not say. */
export interface Remote {
  url: string;
  size: number;
  version: string | null;
  hasRanges: boolean;
}

/** The network, for one load. */
export class Http {
  private readonly endpoint: string;
  private readonly token?: string;

  constructor(
    options: FetchOptions,
    private readonly signal: AbortSignal,
  ) {
    this.endpoint = (options.hub?.endpoint ?? "https://huggingface.co").replace(/\/$/, "");
    this.token = options.hub?.token;
  }

  /** The files of a URL or a repository. Nothing large is fetched. */
  async locate(source: string): Promise<Remote[]> {
    const repository = parseRepository(source);
    let urls = shards(source.replace(/^(https:\/\/huggingface\.co\/[^/]+\/[^/]+)\/blob\//, "$1/resolve/"));
    if (repository) {
      const { id, wanted } = repository;
      const listing = await this.get(`${this.endpoint}/api/models/${id}/revision/main`);
      const { siblings, sha }: { siblings?: { rfilename: string }[]; sha?: string } = await listing
        .json()
        .catch((error) => Promise.reject(this.failed(id, error)));
      const names = choose(id, siblings?.map((file) => file.rfilename) ?? [], wanted);
      const path = (name: string) => name.split("/").map(encodeURIComponent).join("/");
      urls = names.map((name) => `${this.endpoint}/${id}/resolve/${sha ?? "main"}/${path(name)}`);
    }
    return Promise.all(urls.map((url) => this.probe(url)));
  }

  /** An open range tells both the size and whether ranges work, through headers that CORS always shows. */
  private async probe(url: string): Promise<Remote> {
    const { status, headers, body } = await this.get(url, "0-");
    await body?.cancel().catch(() => {});
    const size = headers.has("content-encoding") ? 0 : Number(headers.get("content-length"));
    return { url, size, version: version(headers), hasRanges: status === 206 };
  }

  /** The bytes from `start` to `end` as they arrive. A broken connection is taken up where it stopped. */
  async *stream(file: Remote, start: number, end: number): AsyncGenerator<Uint8Array> {
    for (let at = start, failures = 0; at < end; ) {
      const connection = new AbortController();
      let timer: ReturnType<typeof setTimeout> | undefined;
      try {
        const response = await this.get(file.url, `${at}-${end - 1}`, connection);
        if (version(response.headers) !== file.version) {
          failures = RETRY_MS.length;
          throw new Error("the file changed on the server");
        }
        const reader = response.body?.getReader();
        for (let position = firstByte(response, at, end); at < end; ) {
          timer = setTimeout(() => connection.abort(new Error("it stalled")), STALL_MS);
          const bytes = (await reader?.read())?.value;
          clearTimeout(timer);
          if (!bytes) throw new Error("the connection closed early");
          const fresh = bytes.subarray(at - position, end - position);
          [position, at] = [position + bytes.length, at + fresh.length];
          if (fresh.length > 0) failures = 0;
          yield fresh;
        }
      } catch (cause) {
        const [error, delay] = [this.failed(file.url, cause), RETRY_MS[failures++]];
        if (error.code !== "download_failed" || delay === undefined) throw error;
        await new Promise((resolve) => setTimeout(resolve, delay));
      } finally {
        clearTimeout(timer);
        connection.abort();
      }
    }
  }

  /** Reads a file from the server as it is needed. */
  ranges(file: Remote): Bytes {
    const blocks = new Map<number, Uint8Array>();
    return ofParts(file.size, BLOCK, async (index, start, end) => {
      let block = blocks.get(index);
      if (!block) {
        block = new Uint8Array(Math.min(BLOCK, file.size - index * BLOCK));
        let filled = 0;
        for await (const bytes of this.stream(file, index * BLOCK, index * BLOCK + block.length)) {
          block.set(bytes, filled);
          filled += bytes.length;
        }
      }
      blocks.delete(index);
      blocks.set(index, block);
      for (const oldest of [...blocks.keys()].slice(0, -BLOCKS_KEPT)) blocks.delete(oldest);
      return block.subarray(start, end);
    });
  }

  /** Fetches a whole file into a blob, which a browser pages to disk. */
  async whole(url: string, onBytes?: (count: number) => void): Promise<Bytes> {
    const counter = new TransformStream<Uint8Array, Uint8Array>({
      transform(bytes, next) {
        onBytes?.(bytes.length);
        next.enqueue(bytes);
      },
    });
    const blob = new Response((await this.get(url)).body?.pipeThrough(counter)).blob();
    return ofBlob(await blob.catch((error) => Promise.reject(this.failed(url, error))));
  }

  private async get(url: string, range?: string, connection = new AbortController()): Promise<Response> {
    const headers = new Headers(range ? { range: `bytes=${range}` } : {});
    if (this.token && url.startsWith(`${this.endpoint}/`))
      headers.set("authorization", `Bearer ${this.token}`);
    const timer = setTimeout(() => connection.abort(new Error("the server did not answer")), STALL_MS);
    const signal = AbortSignal.any([this.signal, connection.signal]);
    const response = await fetch(url, { headers, signal, cache: "no-store" })
      .catch((error) => Promise.reject(this.failed(url, error)))
      .finally(() => clearTimeout(timer));
    if (response.ok) return response;
    await response.body?.cancel();
    if (![401, 403, 404].includes(response.status)) throw this.failed(url, `status ${response.status}`);
    const remedy = "check the name, and give `hub.token` for a private or gated repository";
    throw failure("not_found", `${withoutQuery(url)} was not found (status ${response.status}); ${remedy}`);
  }

  private failed(url: string, cause: unknown): WeftlineError {
    if (this.signal.aborted) return aborted();
    if (cause instanceof WeftlineError) return cause;
    const remedy = "check the connection and that the server allows this origin (CORS), then load it again";
    return failure("download_failed", `cannot download ${withoutQuery(url)} (${describe(cause)}); ${remedy}`);
  }
}

const version = (headers: Headers) => headers.get("etag") ?? headers.get("last-modified");

/** Where the answer to a request for `start` to `end` begins. Throws if its headers show that it is misplaced. */
function firstByte({ status, headers }: Response, start: number, end: number): number {
  if (status !== 206) return 0;
  const stated = headers.get("content-range")?.match(/^bytes (\d+)-/i)?.[1];
  if (stated && Number(stated) <= start) return Number(stated);
  // CORS hides that header unless the server exposes it, but always shows the length.
  if (!stated && Number(headers.get("content-length") ?? end - start) === end - start) return start;
  throw new Error(`the server sent another range than bytes ${start} to ${end - 1}`);
}

/** A query may hold a signature. */
const withoutQuery = (url: string) => url.replace(/\?.*/, "");
