// Times SmolLM2 on one CPU thread in Chromium, beside wllama. The two take turns, so that load hits both alike.
import { execSync } from "node:child_process";
import { APP, browser, reopen } from "../tests/support/browser.js";
import { serveModels } from "../tests/support/server.js";
import { smollm2 } from "../tests/support/smollm2.js";

const PEER = "@wllama/wllama@3.13.0";

async function compare(url) {
  const file = await (await fetch(url)).blob();
  const folder = "../plain/node_modules/@wllama/wllama/esm";
  const { Wllama } = await import(`${folder}/index.js`);
  const wllama = new Wllama({ default: `${folder}/wasm/wllama.wasm` }, { suppressNativeLog: true });
  await wllama.loadModel([file], { n_threads: 1, n_gpu_layers: 0, n_ctx: 1024 });
  const model = await Weftline.load(file, { backend: "cpu", context: 1024 });
  const engines = {
    weftline: (request) => model.forget().then(() => model.completions.create(request)),
    wllama: (request) => wllama.createCompletion({ ...request, cache_prompt: false }),
  };

  const table = {};
  for (const [part, words, max_tokens] of [
    ["prefill", 128, 1],
    ["decode", 1, 48],
  ]) {
    const request = {
      prompt: " the".repeat(words),
      max_tokens,
      ignore_eos: true,
      temperature: 0.7,
      top_k: 40,
      top_p: 0.9,
    };
    const speeds = { weftline: [], wllama: [] };
    for (let run = 0; run <= 5; run++) {
      for (const [name, complete] of Object.entries(engines)) {
        const start = performance.now();
        const { usage } = await complete(request);
        const tokens = Math.max(usage.prompt_tokens, usage.completion_tokens);
        if (run > 0) speeds[name].push((1000 * tokens) / (performance.now() - start));
      }
    }
    const [ours, theirs] = Object.values(speeds).map((all) => all.sort((a, b) => a - b)[2]);
    table[part] = {
      weftline: +ours.toFixed(1),
      wllama: +theirs.toFixed(1),
      ratio: +(ours / theirs).toFixed(2),
    };
  }
  return table;
}

execSync(`npm install --no-audit --no-fund --ignore-scripts ${PEER}`, { cwd: APP });
const page = await reopen(await browser.newContext());
const { url } = await serveModels({ "m.gguf": smollm2() });
console.table(await page.evaluate(compare, `${url}/m.gguf`));
await browser.close();
