import { node } from "../node.js";
import type { CacheOptions } from "../types/options.js";
import { type Bytes, ofBlob, ofPath } from "./bytes.js";

/** The storage of the download cache: folders of files. A file appears whole or not at all. */
export interface CacheStore {
  list(): Promise<string[]>;
  open(folder: string, name: string): Promise<Bytes | undefined>;
  write(folder: string, name: string, bytes: Uint8Array<ArrayBuffer>): Promise<void>;
  remove(folder: string): Promise<void>;
  removeFile(folder: string, name: string): Promise<void>;
  /** How many more bytes may be written. */
  room(): Promise<number>;
}

/**
 * Opens the disk in Node, and the origin private file system (OPFS) in a browser. Throws where there is no
 * storage, as on a page that is not served securely.
 */
export async function openCacheStore({ cacheDir }: CacheOptions): Promise<CacheStore> {
  if (node) return onDisk(node, cacheDir);
  if (!navigator.storage?.getDirectory) throw new Error("this page has no private file system");
  const root = await (await navigator.storage.getDirectory()).getDirectoryHandle("weftline", {
    create: true,
  });
  const unlessMissing = (error: DOMException) =>
    error.name === "NotFoundError" ? undefined : Promise.reject(error);
  return {
    async list() {
      const names = [];
      for await (const name of root.keys()) names.push(name);
      return names;
    },
    open: (folder, name) =>
      root
        .getDirectoryHandle(folder)
        .then(async (found) => ofBlob(await (await found.getFileHandle(name)).getFile()))
        .catch(unlessMissing),
    async write(folder, name, bytes) {
      const parent = await root.getDirectoryHandle(folder, { create: true });
      const writer = await (await parent.getFileHandle(name, { create: true })).createWritable();
      await writer.write(bytes);
      await writer.close();
    },
    remove: (folder) => root.removeEntry(folder, { recursive: true }).catch(unlessMissing),
    removeFile: (folder, name) =>
      root
        .getDirectoryHandle(folder)
        .then((found) => found.removeEntry(name))
        .catch(unlessMissing),
    async room() {
      const { quota = Infinity, usage = 0 } = await navigator.storage.estimate();
      return quota - usage;
    },
  };
}

async function onDisk(node: NodeJS.Process, chosen?: string): Promise<CacheStore> {
  const fs = node.getBuiltinModule("node:fs/promises");
  const { join } = node.getBuiltinModule("node:path");
  const caches = node.env.XDG_CACHE_HOME || join(node.getBuiltinModule("node:os").homedir(), ".cache");
  const root = chosen ?? join(caches, "weftline");
  await fs.mkdir(root, { recursive: true });
  return {
    list: () => fs.readdir(root),
    open: (folder, name) => ofPath(join(root, folder, name)),
    async write(folder, name, bytes) {
      const temporary = join(root, folder, `${crypto.randomUUID()}.tmp`);
      await fs.mkdir(join(root, folder), { recursive: true });
      await fs.writeFile(temporary, bytes);
      await fs.rename(temporary, join(root, folder, name));
    },
    remove: (folder) => fs.rm(join(root, folder), { recursive: true, force: true }),
    removeFile: (folder, name) => fs.rm(join(root, folder, name), { force: true }),
    room: () => fs.statfs(root).then(({ bavail, bsize }) => bavail * bsize),
  };
}
