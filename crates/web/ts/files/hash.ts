import { WeftlineError } from "../error.js";
import { Hasher } from "../generated/core.js";

/** Bytes are copied into the WebAssembly heap to be hashed, and that heap never shrinks. */
const MAX_COPY = 1 << 18;

/** The hash that the hub lists for a file. */
export interface Hash {
  /** The file's path in its repository. */
  path: string;
  size: number;
  /** A file in Git LFS has a SHA-256, and any other has Git's object id. */
  isLfs: boolean;
  hex: string;
}

/** A file's bytes are not the ones that the hub lists. */
export class DamageError extends WeftlineError {
  constructor({ path, hex }: Hash) {
    const message = `${path} arrived without the hash ${hex} that the hub lists, and was discarded; load it again`;
    super({ code: "download_failed", message });
  }
}

/** Checks a file against its hash, as its bytes arrive in order. */
export class Verifier {
  private readonly hasher: Hasher;
  private actual?: string;

  constructor(private readonly expected: Hash) {
    this.hasher = new Hasher(expected.isLfs, expected.size);
  }

  update(bytes: Uint8Array): void {
    feed(this.hasher, bytes);
  }

  /** Throws a `DamageError` unless the bytes so far are the whole file. No bytes may follow. */
  finish(): void {
    this.actual ??= this.hasher.finish();
    if (this.actual !== this.expected.hex) throw new DamageError(this.expected);
  }
}

export function sha256(bytes: Uint8Array): string {
  const hasher = new Hasher(true, bytes.length);
  feed(hasher, bytes);
  return hasher.finish();
}

function feed(hasher: Hasher, bytes: Uint8Array): void {
  for (let at = 0; at < bytes.length; at += MAX_COPY) hasher.update(bytes.subarray(at, at + MAX_COPY));
}
