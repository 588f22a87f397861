import assert from "node:assert/strict";
import { join } from "node:path";
import { buffer } from "node:stream/consumers";
import { test } from "node:test";
import { pathToFileURL } from "node:url";
import { INSTALLED } from "./support/browser.js";
import { serveModels } from "./support/server.js";

const { Http } = await import(pathToFileURL(join(INSTALLED, "dist/files/http.js")));

const FILE = Buffer.from(Array.from({ length: 1000 }, (_, index) => index % 251));

/** The second half of a file, from a server that has changed since the first. */
async function resume(change) {
  const server = await serveModels({ m: FILE });
  const http = new Http({}, new AbortController().signal);
  const [file] = await http.locate(`${server.url}/m`);
  Object.assign(server, change);
  return buffer(http.stream(file, 500, FILE.length));
}

export default () => {
  test("a resumed download finds its place in a whole file or an earlier range", async () => {
    for (const change of [{}, { statesRanges: false }, { hasRanges: false }, { shift: -7 }]) {
      assert.deepEqual(await resume(change), FILE.subarray(500));
    }
  });

  test("a resumed download refuses a later range, one that it cannot place, and a new version", async () => {
    const refused = (change, message) => assert.rejects(resume(change), { code: "download_failed", message });
    await Promise.all([
      refused({ shift: 7 }, /another range/),
      refused({ shift: -7, statesRanges: false }, /another range/),
      refused({ version: 2 }, /changed on the server/),
    ]);
  });
};
