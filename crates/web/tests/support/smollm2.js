import { execFileSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { APP, PACKAGE } from "./browser.js";

/** SmolLM2 as a GGUF: the one that `WEFTLINE_TEST_SMOLLM2_GGUF` names, or else a fresh conversion. */
export function smollm2() {
  const path = join(APP, "smollm2.gguf");
  const convert = [
    "run",
    "--quiet",
    "--",
    "convert",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    path,
    "--quant",
    "q8_0",
  ];
  if (!process.env.WEFTLINE_TEST_SMOLLM2_GGUF)
    execFileSync("cargo", convert, { cwd: join(PACKAGE, "../..") });
  return readFileSync(process.env.WEFTLINE_TEST_SMOLLM2_GGUF ?? path);
}
