import { createHash } from "node:crypto";
import { existsSync, readFileSync } from "node:fs";
import { createServer } from "node:http";
import { extname, join } from "node:path";

const TYPES = {
  ".html": "text/html",
  ".js": "text/javascript",
  ".css": "text/css",
  ".svg": "image/svg+xml",
  ".wasm": "application/wasm",
};

async function listen(handle) {
  const server = createServer(handle);
  await new Promise((resolve) => server.listen(0, "127.0.0.1", resolve));
  server.unref().on("connection", (socket) => socket.unref());
  return `http://127.0.0.1:${server.address().port}`;
}

/** Serves each folder under its name, with no special header. */
export function serveFolders(folders) {
  return listen((request, response) => {
    const [, name, ...rest] = new URL(request.url, "http://host").pathname.split("/");
    const path = folders[name] && join(folders[name], ...rest);
    if (!path || !existsSync(path)) return response.writeHead(404).end();
    response.writeHead(200, { "content-type": TYPES[extname(path)] ?? "text/plain" }).end(readFileSync(path));
  });
}

/**
 * Serves `files` by path from an origin of its own. A test may change what it returns: `isDown`, `hasRanges`,
 * `statesRanges`, `shift` (of a range's start), `version`, and `cutAt`, the byte at which downloads go quiet.
 * After `hangUp()` they break off there. `intercept(request, response)` may answer in the server's place and return
 * true, and `alter(bytes, start, path)` may change what is sent. `route` is like `intercept`, for paths that are not files.
 */
export async function serveModels(files, route) {
  const state = {
    files,
    requests: [],
    isDown: false,
    hasRanges: true,
    statesRanges: true,
    shift: 0,
    version: 1,
    cutAt: Infinity,
    intercept: () => false,
    alter: (bytes) => bytes,
  };
  const hungUp = new Promise((resolve) => Object.assign(state, { hangUp: resolve }));
  state.url = await listen((request, response) => {
    if (state.isDown) return request.socket.destroy();
    if (state.intercept(request, response) || route?.(request, response)) return;
    const file = files[decodeURIComponent(request.url.slice(1))];
    const headers = {
      "access-control-allow-origin": "*",
      "last-modified": new Date(state.version * 1000).toUTCString(),
    };
    if (!file) return response.writeHead(404, headers).end();
    const range = state.hasRanges && /bytes=(\d+)-(\d*)/.exec(request.headers.range ?? "");
    const [start, end] = range
      ? [Number(range[1]) + state.shift, range[2] ? Number(range[2]) + 1 : file.length]
      : [0, file.length];
    // An open range only asks for the size.
    if (!request.headers.range?.endsWith("-")) state.requests.push({ path: request.url, start, end });
    if (range && state.statesRanges) headers["content-range"] = `bytes ${start}-${end - 1}/${file.length}`;
    response.writeHead(range ? 206 : 200, { ...headers, "content-length": end - start });
    if (end <= state.cutAt) return response.end(state.alter(file.subarray(start, end), start, request.url));
    const sent = state.alter(file.subarray(start, state.cutAt), start, request.url);
    response.write(sent, () => hungUp.then(() => response.socket?.end()));
  });
  return state;
}

const hex = (algorithm, ...pieces) => createHash(algorithm).update(Buffer.concat(pieces)).digest("hex");

/** Like `serveModels`, as a hub with the repository `o/r`, which lists each file's hash on a page of its own. */
export async function serveHub(files, { inLfs = true } = {}) {
  const json = (value) => Buffer.from(JSON.stringify(value));
  const siblings = Object.keys(files).map((rfilename) => ({ rfilename }));
  const served = { "api/models/o/r/revision/main": json({ sha: "abc", siblings }) };
  const entries = [];
  for (const [path, bytes] of Object.entries(files)) {
    served[`o/r/resolve/abc/${path}`] = bytes;
    const size = bytes.length;
    const lfs = inLfs ? { oid: hex("sha256", bytes), size } : undefined;
    entries.push({ type: "file", path, size, oid: hex("sha1", Buffer.from(`blob ${size}\0`), bytes), lfs });
  }
  return serveModels(served, (request, response) => {
    const url = new URL(request.url, "http://host");
    if (url.pathname !== "/api/models/o/r/tree/abc") return false;
    const page = Number(url.searchParams.get("cursor"));
    const headers = { "access-control-allow-origin": "*", "access-control-expose-headers": "link" };
    if (page + 1 < entries.length) headers.link = `<${url.pathname}?cursor=${page + 1}>; rel="next"`;
    response.writeHead(200, headers).end(json([entries[page]]));
    return true;
  });
}
