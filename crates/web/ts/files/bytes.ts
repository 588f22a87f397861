import { node } from "../node.js";

/** A file that is read a range at a time, so that it never has to be in memory. */
export interface Bytes {
  size: number;
  read(start: number, end: number): Promise<Uint8Array>;
  /** Throws if any bytes that were read are damaged. Only a file that is verified while it is read has this method. */
  verify?(): Promise<void>;
}

export function ofBlob(blob: Blob): Bytes {
  return {
    size: blob.size,
    read: async (start, end) => new Uint8Array(await blob.slice(start, end).arrayBuffer()),
  };
}

/** A file on Node's disk. */
export async function ofPath(path: string): Promise<Bytes | undefined> {
  const fs = node?.getBuiltinModule("node:fs/promises");
  const found = await fs?.stat(path).catch(() => undefined);
  if (!fs || !found?.isFile()) return undefined;
  const read = async (start: number, end: number) => {
    const bytes = new Uint8Array(end - start);
    const file = await fs.open(path);
    const { bytesRead } = await file.read(bytes, 0, bytes.length, start).finally(() => file.close());
    return bytes.subarray(0, bytesRead);
  };
  return { size: found.size, read };
}

/** A file that is made of parts of `partSize` bytes. `read` takes a range within one part. */
export function ofParts(
  size: number,
  partSize: number,
  read: (part: number, start: number, end: number) => Promise<Uint8Array>,
): Bytes {
  const join = async (start: number, end: number) => {
    const bytes = new Uint8Array(end - start);
    for (let at = start; at < end; ) {
      const offset = at % partSize;
      const length = Math.min(partSize - offset, end - at);
      const piece = await read(Math.floor(at / partSize), offset, offset + length);
      if (piece.length !== length) throw new Error("a part of it is cut short");
      bytes.set(piece, at - start);
      at += length;
    }
    return bytes;
  };
  return { size, read: join };
}
