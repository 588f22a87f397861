// The manual's JavaScript examples, with tiny models on a loopback hub in place of those that they name.
import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { copyFileSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { promisify } from "node:util";
import { build } from "vite";
import { installApp, openPage, PACKAGE } from "./support/browser.js";
import { chatModel } from "./support/demo.js";
import { encoder, SLOW, tinyPath, visionFiles } from "./support/models.js";
import { serveFolders, serveRepositories } from "./support/server.js";

const ROOT = join(PACKAGE, "../..");
const DOCS = readdirSync(join(ROOT, "docs")).filter((name) => name.endsWith(".md"));
const PAGES = ["README.md", "crates/web/README.md", ...DOCS.map((name) => `docs/${name}`)];
const EXAMPLES = PAGES.flatMap((page) => {
  const blocks = readFileSync(join(ROOT, page), "utf8").matchAll(/^```(?:js|ts)\n(.*?)^```/gms);
  return [...blocks].map(([, code]) => code);
});
/** Its reply is letters, which soon fill its context. */
const CHAT_MODEL = chatModel("model.gguf", { "llama.context_length": 96 }).buffer;

/** A module that points the package at `hub`, and defines the names that the examples leave to their reader. */
const surroundings = (hub) => `import { Weftline } from "weftline";
  const { load } = Weftline;
  Weftline.load = (source, options) => load(source, { hub: { endpoint: "${hub}" }, ...options });
  const [output, canvas] = ["p", "canvas"].map((tag) => document.createElement(tag));
  Object.assign(window, { Weftline, output, canvas, onProgress() {}, signal: new AbortController().signal });`;

/** Bundles `code` with Vite and runs it in a tab. Returns the value of `result`, an expression that follows `code`. */
async function inTab(t, code, result, packages) {
  const hub = await serveRepositories({
    "owner/repo": { "m-Q4_K_M.gguf": CHAT_MODEL },
    "owner/embedder": { "m-F16.gguf": encoder("bert") },
    "owner/vision": visionFiles("idefics3"),
  });
  const app = installApp(packages);
  writeFileSync(join(app, "surroundings.js"), surroundings(hub.url));
  writeFileSync(join(app, "example.js"), `${code}\nexport default ${result};`);
  writeFileSync(
    join(app, "main.js"),
    'import "./surroundings.js"; window.run = () => import("./example.js");',
  );
  await build({ root: app, base: "./", logLevel: "error" });
  writeFileSync(join(app, "model.gguf"), CHAT_MODEL);
  const site = await serveFolders({ app: join(app, "dist"), models: app });
  const page = await openPage(t, `${site.url}/app/index.html`);
  return page.evaluate(async () => (await run()).default);
}

export default () => {
  const untested = new Set(EXAMPLES);
  /** The one example that holds `text`. */
  function example(text) {
    const found = EXAMPLES.filter((code) => code.includes(text));
    assert.equal(found.length, 1, text);
    untested.delete(found[0]);
    return found[0];
  }

  for (const [source, code] of [
    ["a repository", example('Weftline.load("owner/repo:Q4_K_M"')],
    ["the page's own site", example('Weftline.load("/models/model.gguf"')],
  ]) {
    test(`a model from ${source} streams its reply into the page`, async (t) => {
      assert.match(await inTab(t, code, "output.textContent"), /^[a-z]{20,}$/);
    });
  }

  const withImage = example("canvas.toDataURL()");
  test("a canvas reaches the model", async (t) => {
    const code = `const model = await Weftline.load("owner/vision:F32", { context: 256 });\n${withImage}`;
    // The text alone has under 40 tokens.
    assert.ok((await inTab(t, code, "reply.usage.prompt_tokens")) > 50);
  });

  const withSdk = example('from "ai"');
  test("the AI SDK streams and embeds", SLOW, async (t) => {
    const code = `${withSdk}\nfor await (const text of textStream) output.append(text);`;
    const [text, length] = await inTab(t, code, "[output.textContent, embedding.length]", ["ai@7.1.5"]);
    assert.match(text, /^[a-z]{20,}$/);
    assert.ok(length > 0);
  });

  const withDawn = example('from "webgpu"');
  test("Node.js asks Dawn for its GPU", SLOW, async () => {
    const app = installApp(["webgpu@0.6.2"]);
    copyFileSync(tinyPath("llama"), join(app, "model.gguf"));
    const script = `const { requestAdapter } = globals.GPU.prototype;
      globals.GPU.prototype.requestAdapter = function (options) {
        console.log("Dawn was asked");
        return requestAdapter.call(this, options);
      };
      ${withDawn}
      const { usage } = await model.completions.create({ prompt: [5], max_tokens: 3, ignore_eos: true });
      console.log(usage.completion_tokens);
      // Dawn keeps the process running.
      process.exit();`;
    writeFileSync(join(app, "example.js"), script);
    const options = { cwd: app, timeout: 120_000 };
    const { stdout } = await promisify(execFile)(process.execPath, ["example.js"], options);
    // Where Dawn has no hardware adapter, the model then runs on the CPU.
    assert.match(stdout, /^(Dawn was asked\n)+3\n$/);
  });

  test("every example has a test", () => assert.deepEqual([...untested], []));
};
