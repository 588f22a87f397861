import { execFileSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { APP, PACKAGE } from "./browser.js";

/** SmolLM2 as a GGUF: the one that `WEFTLINE_TEST_SMOLLM2_GGUF` names, or else a fresh conversion. */
export function smollm2() {
  const { WEFTLINE_TEST_SMOLLM2_GGUF: given, WEFTLINE_BINARY: binary } = process.env;
  if (given) return readFileSync(given);
  const [program, ...first] = binary ? [binary] : ["cargo", "run", "--quiet", "--"];
  const path = join(APP, "smollm2.gguf");
  const convert = ["convert", "HuggingFaceTB/SmolLM2-135M-Instruct", path, "--quant", "q8_0"];
  execFileSync(program, [...first, ...convert], { cwd: join(PACKAGE, "../..") });
  return readFileSync(path);
}
