import { aborted } from "../error.js";
import { type CachedModel, lengthOf, type Part } from "./cache.js";
import { DamageError, Verifier } from "./hash.js";
import type { Http, RemoteFile } from "./http.js";

/** Brings a model's files from their server into a cache entry, and checks them against the hub's hashes. */
export class Download {
  constructor(
    private readonly entry: CachedModel,
    private readonly files: RemoteFile[],
    private readonly http: Http,
    private readonly signal: AbortSignal,
  ) {}

  /** Downloads what is missing. `onLeft` is told how many bytes are still to come. */
  run(onLeft: (bytes: number) => void): Promise<void> {
    return this.entry.exclusively(this.signal, async () => {
      await this.entry.beginDownload(this.files);
      for (const [index, file] of this.files.entries()) {
        try {
          await this.complete(index, file, onLeft);
        } catch (error) {
          if (!(error instanceof DamageError)) throw error;
          // The fault may lie in what an earlier load stored. Those parts have been deleted, so try once more.
          await this.complete(index, file, onLeft);
        }
      }
      await this.entry.endDownload();
    });
  }

  /** Checks the files of a complete entry that were stored without a hash, and deletes those that are damaged. */
  async verifyStored(): Promise<void> {
    const needsCheck = (file: RemoteFile, index: number) => file.hash && !this.entry.isVerified(index);
    if (!this.files.some(needsCheck)) return;
    await this.entry.exclusively(this.signal, async () => {
      if (!this.entry.matches(this.files) || !(await this.entry.isComplete())) return;
      for (const [index, file] of this.files.entries()) {
        if (!needsCheck(file, index)) continue;
        try {
          await this.finish(index, file, await this.hashStored(file, this.entry.partsOf(index)));
        } catch (error) {
          if (!(error instanceof DamageError)) throw error;
        }
      }
    });
  }

  /** Downloads one file from its first missing part on. A file that arrives damaged is deleted. */
  private async complete(index: number, file: RemoteFile, onLeft: (bytes: number) => void): Promise<void> {
    const missing = await this.entry.missing();
    const resumeAt = missing.find((part) => part.file === index)?.start ?? file.size;
    let left = file.size - resumeAt + lengthOf(missing.filter((part) => part.file > index));
    onLeft(left);
    if (this.entry.isVerified(index)) {
      if (resumeAt === file.size) return;
      await this.entry.setHash(index, undefined);
    }

    const parts = this.entry.partsOf(index);
    const stored = parts.filter((part) => part.start < resumeAt);
    const verifier = await this.hashStored(file, stored);
    await this.store(parts.slice(stored.length), this.http.stream(file, resumeAt, file.size), (bytes) => {
      verifier?.update(bytes);
      left -= bytes.length;
      onLeft(left);
    });
    await this.finish(index, file, verifier);
  }

  /** Returns a verifier that has hashed the stored `parts`, if the file has a hash. */
  private async hashStored(file: RemoteFile, parts: Part[]): Promise<Verifier | undefined> {
    if (!file.hash) return undefined;
    const verifier = new Verifier(file.hash);
    for (const part of parts) {
      if (this.signal.aborted) throw aborted();
      verifier.update(await this.entry.read(part));
    }
    return verifier;
  }

  /** Records that the file has its hash, or else deletes the file and throws. */
  private async finish(index: number, file: RemoteFile, verifier?: Verifier): Promise<void> {
    if (!verifier) return;
    try {
      verifier.finish();
    } catch (damage) {
      await this.entry.discard(index);
      throw damage;
    }
    // This record only spares the next load the same check, so a read-only cache can do without the record.
    await this.entry.setHash(index, file.hash?.hex).catch(() => {});
  }

  /** Cuts `stream` into consecutive `parts`, and writes each part to the cache. */
  private async store(
    parts: Part[],
    stream: AsyncGenerator<Uint8Array>,
    arrived: (bytes: Uint8Array) => void,
  ) {
    let rest: Uint8Array = new Uint8Array();
    try {
      for (const part of parts) {
        const bytes = new Uint8Array(part.end - part.start);
        for (let filled = 0; filled < bytes.length; ) {
          if (rest.length === 0) rest = (await stream.next()).value;
          const taken = rest.subarray(0, bytes.length - filled);
          bytes.set(taken, filled);
          filled += taken.length;
          rest = rest.subarray(taken.length);
          arrived(taken);
        }
        await this.entry.write(part, bytes);
      }
    } finally {
      await stream.return(undefined);
    }
  }
}
