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
 * After `hangUp()` they break off there.
 */
export async function serveModels(files) {
  const state = {
    files,
    requests: [],
    isDown: false,
    hasRanges: true,
    statesRanges: true,
    shift: 0,
    version: 1,
    cutAt: Infinity,
  };
  const hungUp = new Promise((resolve) => Object.assign(state, { hangUp: resolve }));
  state.url = await listen((request, response) => {
    if (state.isDown) return request.socket.destroy();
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
    if (end <= state.cutAt) return response.end(file.subarray(start, end));
    response.write(file.subarray(start, state.cutAt), () => hungUp.then(() => response.socket?.end()));
  });
  return state;
}
