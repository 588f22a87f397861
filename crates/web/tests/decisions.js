import assert from "node:assert/strict";
import { test } from "node:test";
import { withModel } from "./calls.js";
import { openPage } from "./support/browser.js";
import { TEMPLATE, tiny } from "./support/models.js";
import { serveModels } from "./support/server.js";

const near = (a, b, within = 1e-3) => assert.ok(Math.abs(a - b) < within, `${a} is not ${b}`);

export default () => {
  test("ask, scan and embeddings answer, and name a bad field", async (t) => {
    const found = await withModel(t, async (model) => {
      const state = "The lamp is in pieces. ".repeat(12);
      const team = {
        type: "choice",
        instructions: "Who?",
        criteria: { returns: "Broken goods", sales: null },
      };
      const progress = [];
      const ids = await model.tokenize("A lamp");
      return {
        together: await model.ask({
          state,
          questions: { damaged: { type: "noul", instructions: "Damaged?" }, team },
        }),
        alone: await model.ask({ state, questions: { team } }),
        param: await model
          .ask({ state, questions: { team: { type: "choice" } } })
          .catch((error) => error.param),
        scan: await model.scan(
          { state, question: "Damaged?", window: 64 },
          { onProgress: (step) => progress.push(step) },
        ),
        progress,
        bytes: state.length,
        embedding: (await model.embeddings.create({ input: [ids], normalize: false })).data[0].embedding,
        hidden: (await model.readout({ ids, positions: [ids.length - 1] })).hidden[0],
      };
    });
    const { team } = found.together.answers;
    near(team.probabilities.returns + team.probabilities.sales, 1);
    near(team.probabilities.sales, found.alone.answers.team.probabilities.sales, 0.01);
    assert.equal(found.param, "questions.team.criteria");
    const { windows } = found.scan;
    assert.deepEqual([windows[0].start, windows.at(-1).end], [0, found.bytes]);
    assert.deepEqual(found.progress.at(-1), { done: windows.length, total: windows.length });
    for (const [index, value] of found.hidden.entries()) near(found.embedding[index], value);
  });

  test("a head given to load answers its question", async (t) => {
    const page = await openPage(t);
    const { url } = await serveModels({ "m.gguf": tiny("llama") });
    const work = async ([url, chatTemplate]) => {
      const options = { backend: "cpu", chatTemplate };
      const { hiddenSize } = await Weftline.load(url, options);
      // Wq and Wk are zero, bq is 2 and bk is 1.
      const json = JSON.stringify({ headDim: 1, hiddenSize, temperature: 1 });
      const values = new Uint16Array(2 * hiddenSize + 2);
      [values[hiddenSize], values[2 * hiddenSize + 1]] = [0x4000, 0x3c00];
      const head = new Blob([Uint32Array.of(json.length), json, values]);
      const model = await Weftline.load(url, { ...options, heads: { damaged: await head.arrayBuffer() } });
      const { answers } = await model.ask({
        state: "a",
        questions: { damaged: { type: "noul", method: "head" } },
      });
      return [
        answers.damaged.noul,
        await codeOf(Weftline.load(url, { heads: { damaged: head.slice(0, -2) } })),
      ];
    };
    const [probability, code] = await page.evaluate(work, [`${url}/m.gguf`, TEMPLATE]);
    near(probability, 1 / (1 + Math.exp(-2)));
    assert.equal(code, "invalid_value");
  });

  test("a page's digest is short, and holds secrets only on request", async (t) => {
    const html = `<title>Shop</title><!-- old login --><form action="/pay" method="post"><input name="action">
      <input type="hidden" name="csrf" value="HIDDEN"><input type="password" name="pin" value="PASSWORD"><button>Pay</button></form>
      <img name="title"><template><template><input type="password" value="PASSWORD"></template></template>
      <a href="/help">Help</a><pre>${"x".repeat(5000)}</pre><p class="error">Denied</p><script>run()</script>`;
    const work = (html) => {
      document.documentElement.innerHTML = html;
      localStorage.setItem("token", "STORED");
      const options = [{}, { format: "html" }, { hiddenValues: true, storage: true }, { maxLength: 250 }];
      return options.map((options) => digestPage(document, options));
    };
    const [summary, clipped, revealing, short] = await (await openPage(t)).evaluate(work, html);
    const parts = [
      "Shop",
      "post /pay: action (text), csrf (hidden), pin (password)",
      "Pay",
      "Help -> /help",
      "Denied",
      "old login",
      "run()",
    ];
    for (const part of parts) assert.ok(summary.includes(`- ${part}`), part);
    assert.ok(summary.length < 600 && short.length <= 250 && short.includes("run()"), short);
    assert.doesNotMatch(summary + clipped, /HIDDEN|PASSWORD|STORED/);
    assert.deepEqual(revealing.match(/HIDDEN|PASSWORD|STORED/g), ["HIDDEN", "STORED"]);
  });
};
