import assert from "node:assert/strict";
import { execSync } from "node:child_process";
import { readdirSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { gzipSync } from "node:zlib";
import { APP, INSTALLED, openPage, PACKAGE } from "./support/browser.js";
import { tiny } from "./support/models.js";
import { serveModels } from "./support/server.js";

export default () => {
  test("all that is shipped is under 2.0 MB gzipped", (t) => {
    const paths = readdirSync(INSTALLED, { recursive: true }).map((name) => join(INSTALLED, name));
    const sizes = paths
      .filter((path) => statSync(path).isFile())
      .map((path) => gzipSync(readFileSync(path)).length);
    const total = sizes.reduce((a, b) => a + b);
    t.diagnostic(`${total} bytes`);
    assert.ok(total > 1e6 && total < 2e6, `${total} bytes`);
  });

  test("it runs from a plain script, with no bundler", async (t) => {
    const imports = '{"imports": {"weftline": "./node_modules/weftline/dist/index.js"}}';
    const scripts = `<script type="importmap">${imports}</script><script type="module" src="main.js"></script>`;
    writeFileSync(join(APP, "plain.html"), scripts);
    const page = await openPage(t, "plain/plain.html");
    const { url } = await serveModels({ "m.gguf": tiny("llama") });
    const usage = await page.evaluate(async (url) => {
      const model = await Weftline.load(url, { backend: "cpu" });
      return (await model.completions.create(greedy(4))).usage;
    }, `${url}/m.gguf`);
    assert.deepEqual([usage.completion_tokens, page.workers().length], [4, 1]);
  });

  test("its types stand alone, and follow the request", () => {
    const program = `import { Weftline } from "weftline";
      const model = await Weftline.load("owner/repo");
      for await (const chunk of await model.chat.completions.create({ messages: [], stream: true })) chunk.choices[0].delta;
      const { answers } = await model.ask({ state: "", questions: { a: { type: "noul" } } });
      answers.a.noul.toFixed();
      // @ts-expect-error
      answers.a.choice;`;
    writeFileSync(join(APP, "use.ts"), program);
    const tsc = join(PACKAGE, "node_modules/.bin/tsc");
    execSync(`"${tsc}" --strict --noEmit --module nodenext --target es2022 use.ts`, {
      cwd: APP,
      stdio: "inherit",
    });
  });
};
