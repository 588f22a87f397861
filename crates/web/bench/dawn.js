// `node bench/dawn.js MODEL.gguf [RUNS]` times the package on Chrome's WebGPU, from the npm package `webgpu`.
import { create, globals } from "webgpu";
import { Weftline } from "weftline";

const [path, runs = 7] = process.argv.slice(2);
if (!path) throw new Error("usage: node bench/dawn.js MODEL.gguf [RUNS]");
Object.assign(globalThis, globals);
const gpu = create(process.env.DAWN_FLAGS?.split(" ") ?? []);

const opening = performance.now();
const model = await Weftline.load(path, { gpu, backend: "gpu" });
const load_s = (performance.now() - opening) / 1000;

/** Tokens a second: the median after a warm-up, each run from an empty cache. */
async function measure(promptTokens, max_tokens) {
  const prompt = Array.from({ length: promptTokens }, (_, index) => (index * 7919 + 100) % model.vocabulary);
  const request = { prompt, max_tokens, ignore_eos: true, temperature: 0.7, top_k: 40, top_p: 0.9 };
  const speeds = [];
  for (let run = 0; run <= runs; run++) {
    await model.forget();
    const start = performance.now();
    const { usage } = await model.completions.create(request);
    const tokens = Math.max(usage.prompt_tokens, usage.completion_tokens);
    if (run > 0) speeds.push((1000 * tokens) / (performance.now() - start));
  }
  return speeds.sort((a, b) => a - b)[speeds.length >> 1];
}

const decode_tps = await measure(1, 128);
const prefill_tps = await measure(Math.min(512, model.context - 1), 1);
const { heapBytes } = await model.stats();
console.log(JSON.stringify({ device: model.device.name, decode_tps, prefill_tps, load_s, heapBytes }));
await model.dispose();
// Dawn keeps Node running for as long as `gpu` is referenced.
process.exit();
