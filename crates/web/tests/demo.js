import assert from "node:assert/strict";
import { test } from "node:test";
import { openPage } from "./support/browser.js";
import { look, PHONE, say } from "./support/chat.js";
import { tiny, tinyPath } from "./support/models.js";
import { serveModels } from "./support/server.js";
import { smollm2 } from "./support/smollm2.js";

async function setSettings(page, { backend, ...numbers }) {
  await page.click("#open-settings");
  await page.selectOption("[name=backend]", backend);
  for (const [name, value] of Object.entries(numbers)) await page.fill(`[name=${name}]`, String(value));
  await page.click("text=Done");
}

/** In a page: the model's worker is given a script to recite, in place of each chat request. */
function recite(deltas) {
  const { postMessage } = Worker.prototype;
  Worker.prototype.postMessage = function (message) {
    if (message.call?.method !== "chat") return postMessage.call(this, message);
    const events = [null, ...deltas.map((delta) => ({ choices: [{ delta }] }))];
    for (const event of events) setTimeout(() => this.onmessage({ data: { id: message.id, event } }));
  };
}

export default () => {
  test("on a phone, it loads, explains an error, benchmarks and clears the cache", async (t) => {
    const page = await openPage(t, "demo/index.html", PHONE);
    const { url } = await serveModels({ "m.gguf": tiny("llama") });
    await setSettings(page, { backend: "cpu" });
    await look(page, "phone-picker");
    await page.fill("[name=source]", `${url}/missing.gguf`);
    await page.click("#address button");
    await page.waitForSelector("#load-error:has-text('not found')");
    await page.fill("[name=source]", `${url}/m.gguf`);
    await page.click("#address button");
    assert.match(await (await say(page, "Hi")).innerText(), /no chat template/);

    await page.click("[aria-controls=benchmark]");
    await page.click("#run-benchmark");
    await page.waitForSelector("text=Finished");
    assert.ok(Number(await page.innerText("#decode")) > 0);
    await look(page, "phone-benchmark");
    await page.click("#open-settings");
    await page.waitForSelector("#cached >> text=m.gguf");
    await look(page, "phone-settings");
    await page.click("#clear-cache");
    await page.waitForSelector("text=Nothing is stored");
  });

  test("a reply is Markdown with folded reasoning, is never live HTML, and can be stopped", async (t) => {
    const page = await openPage(t, "demo/index.html", { ...PHONE, colorScheme: "dark" });
    await page.setInputFiles("#files", tinyPath("llama"));
    const content =
      "**Bold** and `a < b`\n\n- <img src=x onerror=alert(1)>\n- [link](javascript:alert(1)) ![a picture](https://example.com/a.png)\n\n<script>alert(1)</script>\n\n```js\nlet a;\n```";
    await page.evaluate(recite, [{ reasoning_content: "Let me *think*." }, { content }]);
    await page.fill("#prompt", "Show me");
    await page.click("#send");
    await page.waitForSelector(".assistant pre");
    await page.click("#send:text('Stop')");
    await page.waitForSelector("text=stopped");
    const reply = page.locator(".assistant");
    assert.equal(await reply.locator("img, script, a[href^=javascript], details[open]").count(), 0);
    assert.deepEqual(await reply.locator("details em, strong, code").allTextContents(), [
      "think",
      "Bold",
      "a < b",
      "let a;",
    ]);
    assert.match(await reply.innerText(), /<script>alert\(1\)<\/script>/);
    await look(page, "phone-markdown");
  });

  test("SmolLM2 chats and decides", async (t) => {
    const page = await openPage(t, "demo/index.html", { viewport: { width: 900, height: 620 } });
    await setSettings(page, { backend: "cpu", temperature: 0, max_tokens: 120 });
    await page.fill("[name=source]", `${(await serveModels({ "m.gguf": smollm2() })).url}/m.gguf`);
    await look(page, "picker");
    await page.click("#address button");
    assert.match(
      await (await say(page, "What is the capital of France?")).innerText(),
      /^The capital of France is Paris\..*tokens\/s/s,
    );
    assert.match(
      await (await say(page, "Write a Python function that adds two numbers."))
        .locator("pre")
        .first()
        .innerText(),
      /^def /,
    );
    await look(page, "chat");

    await page.click("[aria-controls=decide]");
    await page.click("#decide-form button");
    await page.waitForSelector(".bar");
    const percents = (await page.locator(".bar output").allTextContents()).map(Number.parseFloat);
    assert.ok(percents.length === 3 && Math.abs(percents.reduce((a, b) => a + b) - 100) < 0.2, `${percents}`);
    await look(page, "decide");
  });
};
