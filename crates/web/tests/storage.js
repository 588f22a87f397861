import assert from "node:assert/strict";
import { test } from "node:test";
import { ORIGIN, openPage, reopen } from "./support/browser.js";
import { assertReadout, blankLlama, expected, tiny, whole } from "./support/models.js";
import { serveModels } from "./support/server.js";

const MODEL = tiny("qwen35");

/** Loads in a page, checks the answers, and gives the progress, the warnings and the cache's list. */
async function load(page, source, options = {}) {
  const found = await page.evaluate(
    async ([source, options, { ids, positions }]) => {
      const progress = [];
      const warnings = [];
      const observers = {
        onProgress: (step) => progress.push(step),
        onWarning: (text) => warnings.push(text),
      };
      const model = await Weftline.load(source, { backend: "cpu", ...observers, ...options });
      return {
        ...(await model.readout({ ids, positions })),
        progress,
        warnings,
        cache: await Weftline.cache.list(),
      };
    },
    [source, options, expected("qwen35")],
  );
  assertReadout("qwen35", found);
  return { ...found, downloads: found.progress.filter(({ phase }) => phase === "download") };
}

const failure = (page, source, options) =>
  page.evaluate(([source, options]) => codeOf(Weftline.load(source, options)), [source, options]);

const untilStored = (page, bytes) =>
  page.evaluate(async (bytes) => {
    while (!((await Weftline.cache.list())[0]?.stored > bytes)) await new Promise((go) => setTimeout(go, 50));
  }, bytes);

async function setUp(t) {
  const server = await serveModels({ "m.gguf": MODEL });
  return [await openPage(t), server, `${server.url}/m.gguf`];
}

/** A file whose header is read without reaching the byte at which downloads are cut. */
async function setUpLong(t) {
  const [page, server, url] = await setUp(t);
  const file = Buffer.concat([MODEL], 12 << 20);
  Object.assign(server, { cutAt: Math.floor(file.length * 0.4) }).files["m.gguf"] = file;
  return [page, server, url, file.length];
}

export default () => {
  test("a model reloads from the cache, also with no server, until it changes or is removed", async (t) => {
    const [page, server, url] = await setUp(t);
    const first = await load(page, url);
    assert.deepEqual(first.downloads.at(-1), { phase: "download", done: MODEL.length, total: MODEL.length });
    assert.deepEqual(first.cache, [{ source: url, size: MODEL.length, stored: MODEL.length }]);

    await page.reload();
    server.requests.length = 0;
    await load(page, url);
    server.isDown = true;
    await load(page, url);
    await load(page, url, { offline: true });
    assert.deepEqual(server.requests, []);

    Object.assign(server, { isDown: false, version: 2 });
    assert.equal((await load(page, url)).downloads[0].done, 0);
    assert.equal(await page.evaluate((url) => Weftline.cache.remove(url), url), true);
    assert.equal(await failure(page, url, { offline: true }), "not_cached");
  });

  test("a download resumes after its tab closed at 40%", async (t) => {
    const [page, server, url, size] = await setUpLong(t);
    await page.evaluate((url) => void Weftline.load(url, { backend: "cpu" }), url);
    await untilStored(page, 0.38 * size);
    await page.close();
    server.cutAt = Infinity;
    const { downloads } = await load(await reopen(page.context()), url);
    assert.ok(downloads[0].done > 0.38 * size && server.requests.at(-1).start === downloads[0].done);
  });

  test("a download that breaks or is aborted fails with its code, and resumes", async (t) => {
    const [page, server, url, size] = await setUpLong(t);
    const abort = (url) => {
      const controller = new AbortController();
      return codeOf(Weftline.load(url, { signal: controller.signal, onProgress: () => controller.abort() }));
    };
    assert.equal(await page.evaluate(abort, url), "aborted");
    const broken = failure(page, url);
    // When a connection breaks, a browser drops what it has received and the page has not yet read.
    await untilStored(page, 0.38 * size);
    server.hangUp();
    assert.equal(await broken, "download_failed");
    server.cutAt = Infinity;
    assert.ok((await load(page, url)).downloads[0].done > 0.38 * size);
  });

  for (const hasRanges of [true, false]) {
    test(`with full storage a model runs uncached, from a server ${hasRanges ? "with" : "without"} ranges`, async (t) => {
      const [page, server, url] = await setUp(t);
      server.hasRanges = hasRanges;
      const session = await page.context().newCDPSession(page);
      await session.send("Storage.overrideQuotaForOrigin", { origin: ORIGIN, quotaSize: MODEL.length >> 1 });
      const { warnings, cache } = await load(page, url);
      assert.match(warnings.join(), /cannot be stored.*uncached/);
      assert.deepEqual(cache, []);
    });
  }

  test("when storage fills in mid-download a model runs uncached", async (t) => {
    const [page, , url] = await setUp(t);
    const session = await page.context().newCDPSession(page);
    await session.send("Storage.overrideQuotaForOrigin", { origin: ORIGIN, quotaSize: MODEL.length >> 1 });
    await page.evaluate(() => {
      navigator.storage.estimate = async () => ({});
    });
    const { warnings, cache, downloads } = await load(page, url, { worker: false });
    assert.match(warnings.join(), /cannot be stored.*uncached/);
    assert.ok(downloads.some(({ done }) => done > 0) && !warnings.join().includes("not enough room"));
    assert.deepEqual(cache, []);
  });

  test("a repository's reference loads, and inspecting it first stores nothing", async (t) => {
    const listing = { sha: "abc", siblings: [{ rfilename: "m-Q8_0.gguf" }, { rfilename: "m-F16.gguf" }] };
    const files = {
      "api/models/o/r/revision/main": Buffer.from(JSON.stringify(listing)),
      "o/r/resolve/abc/m-F16.gguf": MODEL,
    };
    const page = await openPage(t);
    const hub = { endpoint: (await serveModels(files)).url };
    const inspect = () => page.evaluate((hub) => Weftline.inspect("hf.co/o/r:F16", { hub }), hub);
    const { supported, fits, cached, size, architecture } = await inspect();
    assert.deepEqual(
      [supported, fits, cached, size, architecture],
      [true, true, false, MODEL.length, "qwen35"],
    );
    assert.deepEqual(await page.evaluate(() => Weftline.cache.list()), []);
    await load(page, "hf.co/o/r:F16", { hub });
    assert.equal((await inspect()).cached, true);
  });

  test("a model that is not supported is refused from its header", async (t) => {
    const file = whole(blankLlama({ architecture: "mamba", width: 2048 })[0]);
    const page = await openPage(t);
    const server = await serveModels({ "m.gguf": file });
    const { supported, reason } = await page.evaluate((url) => Weftline.inspect(url), `${server.url}/m.gguf`);
    assert.ok(!supported && reason.includes("mamba"), reason);
    assert.equal(await failure(page, `${server.url}/m.gguf`), "unsupported_model");
    assert.ok(server.requests.every(({ end }) => end < file.length / 4));
  });

  test("a split model loads from any shard's URL, or from all its Files", async (t) => {
    const [first, second] = blankLlama({ files: 2 }).map(whole);
    const { url } = await serveModels({ "m-00001-of-00002.gguf": first, "m-00002-of-00002.gguf": second });
    const work = async (url) => {
      const urls = [2, 1].map((shard) => `${url}/m-0000${shard}-of-00002.gguf`);
      const files = await Promise.all(
        urls.map(async (url) => new File([await (await fetch(url)).blob()], "shard")),
      );
      const run = async (source) => textOf(await Weftline.load(source, { backend: "cpu" }), 1);
      return Promise.all([urls[0], files, files[1]].map((source) => codeOf(run(source))));
    };
    assert.deepEqual(await (await openPage(t)).evaluate(work, url), [
      "no error",
      "no error",
      "unsupported_model",
    ]);
  });
};
