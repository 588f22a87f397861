// `node check.js FOLDER` compiles each WGSL file of the folder with Tint, the compiler of Chrome's WebGPU.
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { create } from "webgpu";

const folder = process.argv[2];
// Dawn's null backend has every feature, and needs no GPU.
const gpu = create(["backend=null", "enable-dawn-features=allow_unsafe_apis"]);
const adapter = await gpu.requestAdapter();
const requiredFeatures = ["shader-f16", "subgroups", "chromium-experimental-subgroup-matrix"];
const device = await adapter.requestDevice({ requiredFeatures });

async function errorsOf(code) {
  device.pushErrorScope("validation");
  const { messages } = await device.createShaderModule({ code }).getCompilationInfo();
  await device.popErrorScope();
  const lines = code.split("\n");
  const errors = messages.filter(({ type }) => type === "error");
  return errors.map(({ message, lineNum }) => `${message}: ${lines[lineNum - 1]?.trim()}`);
}

let compiled = 0;
let failed = 0;
for (const file of readdirSync(folder).filter((name) => name.endsWith(".wgsl"))) {
  const code = readFileSync(join(folder, file), "utf8");
  // A native build leaves this directive out, because naga refuses it.
  const directive = /\bsubgroup[A-Z]\w*\(|@builtin\(subgroup_/.test(code) ? "enable subgroups;\n" : "";
  const errors = await errorsOf(directive + code);
  for (const error of errors) console.error(`${file}: ${error}`);
  compiled += 1;
  if (errors.length > 0) failed += 1;
}
console.error(`Tint refused ${failed} of ${compiled} shaders.`);
// Dawn would keep Node running.
process.exit(failed === 0 && compiled > 0 ? 0 : 1);
