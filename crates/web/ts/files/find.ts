import { describe, failure, WeftlineError } from "../error.js";
import type { FetchOptions } from "../types/options.js";
import { type Bytes, ofBlob, ofPath } from "./bytes.js";
import { Entry } from "./cache.js";
import { Download } from "./download.js";
import { openFolders } from "./folders.js";
import { Http } from "./http.js";
import { parseRepository, shards } from "./names.js";
import { ofRanges, ofVerifiedRanges } from "./ranges.js";

/** How long a cached model waits to hear whether the server has a newer one. */
const REVALIDATE_MS = 4000;

/** An absolute URL, a repository, a path, or a model's files. */
export type Source = string | Blob[];

/** A model that has been found. */
interface Found {
  /** Good for reading the headers. */
  files: Bytes[];
  /** Makes the files good for reading whole. It is absent if they are here already. */
  download?: (observer: Observer) => Promise<Bytes[]>;
}

interface Observer {
  progress(done: number, total: number): void;
  warn(message: string): void;
}

export async function find(source: Source, options: FetchOptions, signal: AbortSignal): Promise<Found> {
  if (typeof source !== "string") return { files: source.map(ofBlob) };
  if (/^(blob|data):/.test(source))
    return { files: [await new Http(options, signal).whole({ url: source })] };
  const isRemote = /^https?:\/\//.test(source) || (parseRepository(source) && !(await ofPath(source)));
  if (isRemote) return findRemote(source, options, signal);
  const open = async (path: string) =>
    (await ofPath(path)) ?? Promise.reject(failure("not_found", `there is no file ${path}; check the name`));
  return { files: await Promise.all(shards(source).map(open)) };
}

/** Joins a model's files and its draft's into one list, with one download and one count of progress. */
export function join(first: Found, second: Found): Found {
  const files = [...first.files, ...second.files];
  if (!first.download && !second.download) return { files };
  const [before = 0, after = 0] = [first, second].map(({ files, download }) =>
    download ? sizeOf(files) : 0,
  );
  const download = async ({ progress, warn }: Observer) => {
    const get = (found: Found, start: number) =>
      found.download?.({ progress: (done) => progress(start + done, before + after), warn }) ?? found.files;
    return [...(await get(first, 0)), ...(await get(second, before))];
  };
  return { files, download };
}

export const sizeOf = (files: Bytes[]) => files.reduce((sum, file) => sum + file.size, 0);

async function findRemote(source: string, options: FetchOptions, signal: AbortSignal): Promise<Found> {
  const opening =
    options.cache === false ? undefined : openFolders(options).then((all) => Entry.of(all, source));
  const entry = await opening?.catch(() => undefined);
  const cached = (await entry?.isComplete()) ? entry : undefined;
  if (options.offline) {
    if (cached) return { files: cached.files() };
    throw failure("not_cached", `${source} is not in the cache; load it once without \`offline\``);
  }

  const http = new Http(options, signal);
  const impatient = new Http(options, AbortSignal.any([signal, AbortSignal.timeout(REVALIDATE_MS)]));
  const remotes = cached ? await impatient.locate(source).catch(() => []) : await http.locate(source);
  if (cached && remotes.length === 0) return { files: cached.files() };
  if (cached?.matches(remotes)) {
    const check = new Download(cached, remotes, http, signal).verifyStored();
    // If storage fails during the check, the download below says why.
    const isIntact = await check.then(() => cached.isComplete()).catch(() => false);
    if (isIntact) return { files: cached.files() };
  }

  const uncached = "so it runs uncached and will be downloaded again next time";
  if (remotes.some((remote) => remote.size === 0)) {
    const files = await Promise.all(remotes.map((remote) => http.whole(remote)));
    const download = async ({ warn }: Observer) => {
      if (opening) warn(`the server does not tell the model's size, ${uncached}`);
      return files;
    };
    return { files, download };
  }

  const files = remotes.map((remote) => ofRanges(remote, http));
  const total = remotes.reduce((sum, remote) => sum + remote.size, 0);
  const download = async ({ progress, warn }: Observer) => {
    try {
      // This throws the reason that there is no entry, if storage could not be opened.
      await opening;
      if (entry) {
        await new Download(entry, remotes, http, signal).run((left) => progress(total - left, total));
        return entry.files();
      }
    } catch (error) {
      if (error instanceof WeftlineError || signal.aborted) throw error;
      await entry?.remove().catch(() => {});
      warn(`the model cannot be stored (${describe(error)}), ${uncached}`);
    }
    if (remotes.every((remote) => remote.hasRanges))
      return remotes.map((remote) => ofVerifiedRanges(remote, http));
    let done = 0;
    const arrived = (count: number) => {
      done += count;
      progress(done, total);
    };
    return Promise.all(remotes.map((remote) => http.whole(remote, arrived)));
  };
  return { files, download };
}
