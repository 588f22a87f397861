// One process, so that the package is packed and the browser started once.
import { after, describe } from "node:test";
import { browser } from "./support/browser.js";

const all = [
  "package",
  "answers",
  "calls",
  "engine",
  "threads",
  "storage",
  "ranges",
  "hub",
  "devices",
  "shaders",
  "decisions",
  "encoders",
  "images",
  "node",
  "ai-sdk",
  "manual",
  "platforms",
  "demo",
  "demo-chat",
  "markdown",
  "page",
];
const chosen = process.argv.length > 2 ? process.argv.slice(2) : all;
const suites = await Promise.all(chosen.map((name) => import(`./${name}.js`)));

describe("weftline", () => {
  for (const [index, suite] of suites.entries()) describe(chosen[index], suite.default);
  after(() => browser.close());
});
