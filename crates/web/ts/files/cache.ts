import type { CacheEntry } from "../types/options.js";
import { type Bytes, ofParts } from "./bytes.js";
import type { Folders } from "./folders.js";
import type { Http, Remote } from "./http.js";

const RECORD = "record.json";

interface Record {
  source: string;
  files: Pick<Remote, "size" | "version">[];
}

interface Part {
  file: number;
  name: string;
  start: number;
  end: number;
}

/** The most that an interruption can lose. */
const partSize = (size: number) => Math.min(Math.max(Math.ceil(size / 64), 1 << 14), 1 << 24);

/**
 * One model in the cache: a folder with a record and the model's files in parts. Each part is written
 * whole, so what is there can be trusted whenever the page was closed.
 */
export class Entry {
  private constructor(
    private readonly folders: Folders,
    private readonly folder: string,
    private record: Record,
  ) {}

  /** An entry with no files, if the cache does not know `source`. */
  static async of(folders: Folders, source: string): Promise<Entry> {
    const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", new TextEncoder().encode(source)));
    const folder = Array.from(digest.subarray(0, 16), (byte) => byte.toString(16).padStart(2, "0")).join("");
    return new Entry(folders, folder, (await readRecord(folders, folder)) ?? { source, files: [] });
  }

  static async all(folders: Folders): Promise<Entry[]> {
    const entries = [];
    for (const folder of (await folders.list()).filter((name) => /^[0-9a-f]{32}$/.test(name))) {
      const record = await readRecord(folders, folder);
      if (record) entries.push(new Entry(folders, folder, record));
    }
    return entries;
  }

  get source(): string {
    return this.record.source;
  }

  async summary(): Promise<CacheEntry> {
    const size = this.record.files.reduce((sum, file) => sum + file.size, 0);
    return { source: this.source, size, stored: size - length(await this.missing()) };
  }

  async isComplete(): Promise<boolean> {
    return this.record.files.length > 0 && (await this.missing()).length === 0;
  }

  /** Whether it holds these very files, in whole or in part. */
  matches(files: Remote[]): boolean {
    return JSON.stringify(identities(files)) === JSON.stringify(this.record.files);
  }

  files(): Bytes[] {
    return this.record.files.map(({ size }, file) =>
      ofParts(size, partSize(size), async (index, start, end) => {
        const part = await this.folders.open(this.folder, `${file}-${index}`);
        if (!part) throw new Error("it was removed from the cache");
        return part.read(start, end);
      }),
    );
  }

  remove(): Promise<void> {
    return this.folders.remove(this.folder);
  }

  /** Downloads what is missing. Another tab that does the same is waited for. */
  fill(files: Remote[], http: Http, signal: AbortSignal, onLeft: (bytes: number) => void): Promise<void> {
    const fill = async () => {
      this.record = (await readRecord(this.folders, this.folder)) ?? { ...this.record, files: [] };
      if (!this.matches(files)) {
        await this.remove();
        this.record.files = identities(files);
        await this.folders.write(this.folder, RECORD, new TextEncoder().encode(JSON.stringify(this.record)));
      }
      const missing = await this.missing();
      let left = length(missing);
      if (left > (await this.folders.room())) throw new Error("there is not enough room");
      const arrived = (count: number) => {
        left -= count;
        onLeft(left);
      };
      arrived(0);
      for (const [index, file] of files.entries()) {
        const first = missing.find((part) => part.file === index);
        if (!first) continue;
        const parts = this.parts().filter((part) => part.file === index && part.start >= first.start);
        left += length(parts) - length(missing.filter((part) => part.file === index));
        await this.store(parts, http.stream(file, first.start, file.size), arrived);
      }
    };
    const locks = globalThis.navigator?.locks;
    return locks ? locks.request(`weftline/${this.folder}`, { signal }, fill) : fill();
  }

  /** Cuts `stream` into consecutive `parts`. */
  private async store(parts: Part[], stream: AsyncGenerator<Uint8Array>, arrived: (count: number) => void) {
    let rest: Uint8Array = new Uint8Array();
    try {
      for (const { name, start, end } of parts) {
        const bytes = new Uint8Array(end - start);
        for (let filled = 0; filled < bytes.length; ) {
          if (rest.length === 0) rest = (await stream.next()).value;
          const taken = rest.subarray(0, bytes.length - filled);
          bytes.set(taken, filled);
          [filled, rest] = [filled + taken.length, rest.subarray(taken.length)];
          arrived(taken.length);
        }
        await this.folders.write(this.folder, name, bytes);
      }
    } finally {
      await stream.return(undefined);
    }
  }

  private parts(): Part[] {
    return this.record.files.flatMap(({ size }, file) =>
      Array.from({ length: Math.ceil(size / partSize(size)) }, (_, index) => {
        const start = index * partSize(size);
        return { file, name: `${file}-${index}`, start, end: Math.min(start + partSize(size), size) };
      }),
    );
  }

  private async missing(): Promise<Part[]> {
    const parts = this.parts();
    const found = await Promise.all(parts.map((part) => this.folders.open(this.folder, part.name)));
    return parts.filter((part, index) => found[index]?.size !== part.end - part.start);
  }
}

const length = (parts: Part[]) => parts.reduce((sum, part) => sum + part.end - part.start, 0);
const identities = (files: Remote[]) => files.map(({ size, version }) => ({ size, version }));

async function readRecord(folders: Folders, folder: string): Promise<Record | undefined> {
  const file = await folders.open(folder, RECORD);
  return file?.size ? JSON.parse(new TextDecoder().decode(await file.read(0, file.size))) : undefined;
}
