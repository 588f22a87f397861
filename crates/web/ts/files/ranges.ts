import { type Bytes, ofParts } from "./bytes.js";
import { DamageError, type Hash, sha256, Verifier } from "./hash.js";
import type { Http, RemoteFile } from "./http.js";

const BLOCK_BYTES = 4 << 20;
/** This many blocks stay in memory, since a layer's tensors are not read in the order of the file. */
const BLOCKS_KEPT = 16;

/** Reads a file from its server as it is needed, unchecked. This is good enough for a header. */
export function ofRanges(file: RemoteFile, http: Http): Bytes {
  return new BlockCache(file, http).bytes();
}

/** Reads a file from its server as it is needed, and checks it against its hash if it has one. */
export function ofVerifiedRanges(file: RemoteFile, http: Http): Bytes {
  if (!file.hash) return ofRanges(file, http);
  const verifier = new BlockVerifier(file.hash, Math.ceil(file.size / BLOCK_BYTES));
  const bytes = new BlockCache(file, http, verifier).bytes();
  // Reading the last byte hashes all that comes before it.
  return { ...bytes, verify: async () => void (await bytes.read(file.size - 1, file.size)) };
}

/** A file on a server, fetched a block at a time into an LRU cache. */
class BlockCache {
  /** The blocks that were used last, oldest first. */
  private readonly kept = new Map<number, Uint8Array>();

  constructor(
    private readonly file: RemoteFile,
    private readonly http: Http,
    private readonly verifier?: BlockVerifier,
  ) {}

  bytes(): Bytes {
    return ofParts(this.file.size, BLOCK_BYTES, async (index, start, end) => {
      await this.hashUpTo(index);
      return (await this.get(index)).subarray(start, end);
    });
  }

  /** Fetches the blocks before `index` that have not been hashed, since a hash takes a file's bytes in order. */
  private async hashUpTo(index: number): Promise<void> {
    while (this.verifier && this.verifier.hashedBlocks < index) await this.get(this.verifier.hashedBlocks);
  }

  private async get(index: number): Promise<Uint8Array> {
    const block = this.kept.get(index) ?? (await this.fetch(index));
    this.kept.delete(index);
    this.kept.set(index, block);
    for (const oldest of [...this.kept.keys()].slice(0, -BLOCKS_KEPT)) this.kept.delete(oldest);
    return block;
  }

  private async fetch(index: number): Promise<Uint8Array> {
    const start = index * BLOCK_BYTES;
    const block = new Uint8Array(Math.min(BLOCK_BYTES, this.file.size - start));
    let filled = 0;
    for await (const bytes of this.http.stream(this.file, start, start + block.length)) {
      block.set(bytes, filled);
      filled += bytes.length;
    }
    this.verifier?.check(index, block);
    return block;
  }
}

/** Checks a file whose blocks first arrive in order, and may then arrive again in any order. */
class BlockVerifier {
  private readonly whole: Verifier;
  /** The SHA-256 of each block as it went into the hash of the whole file. */
  private readonly blockHashes: string[] = [];

  constructor(
    private readonly hash: Hash,
    private readonly blockCount: number,
  ) {
    this.whole = new Verifier(hash);
  }

  get hashedBlocks(): number {
    return this.blockHashes.length;
  }

  /** Throws if the block differs from its first copy, or if it ends a file that has the wrong hash. */
  check(index: number, block: Uint8Array): void {
    const blockHash = sha256(block);
    if (index === this.hashedBlocks) {
      this.whole.update(block);
      this.blockHashes.push(blockHash);
    }
    if (blockHash !== this.blockHashes[index]) throw new DamageError(this.hash);
    if (index === this.blockCount - 1) this.whole.finish();
  }
}
