import assert from "node:assert/strict";
import { execSync } from "node:child_process";
import { cpSync, existsSync, mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { delimiter, join } from "node:path";
import { fileURLToPath } from "node:url";
import { chromium } from "playwright-core";
import { build } from "vite";
import { serveFolders } from "./server.js";

export const PACKAGE = fileURLToPath(new URL("../..", import.meta.url));

/** An application outside the checkout, with the packed package installed in it. */
export const APP = mkdtempSync(join(tmpdir(), "weftline-app-"));
process.on("exit", () => rmSync(APP, { recursive: true }));
cpSync(join(PACKAGE, "tests/app"), APP, { recursive: true });
writeFileSync(join(APP, "package.json"), '{"type": "module"}');
const [{ filename }] = JSON.parse(execSync(`npm pack --json "${PACKAGE}"`, { cwd: APP }));
execSync(`npm install --offline --no-audit --no-fund ./${filename}`, { cwd: APP });
export const INSTALLED = join(APP, "node_modules/weftline");

const folders = { vite: join(APP, "dist"), demo: join(APP, "demo"), plain: APP };
await build({ root: APP, base: "./", logLevel: "error" });
await build({ root: join(PACKAGE, "demo"), base: "./", logLevel: "error", build: { outDir: folders.demo } });
export const ORIGIN = await serveFolders(folders);

function findChromium() {
  const names = ["chromium", "chromium-browser", "google-chrome"];
  const paths = process.env.PATH.split(delimiter).flatMap((folder) =>
    names.map((name) => join(folder, name)),
  );
  const found = process.env.CHROMIUM ?? paths.find(existsSync);
  assert.ok(found, "the tests need Chromium; install it (Debian: chromium), or set CHROMIUM to its path");
  return found;
}

/** Starts Chromium. Without a GPU, its WebGPU is SwiftShader. The browser can reach nothing but this machine. */
export const browser = await chromium.launch({
  executablePath: findChromium(),
  args: [
    "--enable-unsafe-webgpu",
    "--disable-gpu-watchdog",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
  ],
});

/** A page with storage of its own. An uncaught error in it fails the test. */
export async function openPage(t, path = "vite/index.html", options = {}) {
  const context = await browser.newContext(options);
  const errors = [];
  context.setDefaultTimeout(90_000);
  context.on("weberror", (error) => errors.push(error.error().message));
  t.after(async () => {
    await context.close();
    assert.deepEqual(errors, []);
  });
  return reopen(context, path);
}

export async function reopen(context, path = "vite/index.html") {
  const page = await context.newPage();
  await page.goto(`${ORIGIN}/${path}`);
  return page;
}
