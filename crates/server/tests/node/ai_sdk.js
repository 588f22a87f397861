// Vercel's AI SDK in its default set-up. `../python/test_node_clients.py` runs this against a scripted model.

import assert from "node:assert/strict";
import { test } from "node:test";
import { openai } from "@ai-sdk/openai";
import { generateText, Output, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const model = openai("scripted");
const weather = tool({
  description: "The weather in a city",
  inputSchema: z.object({ city: z.string() }),
  execute: ({ city }) => `sunny in ${city}`,
});
const request = { model, prompt: "What is the weather?", tools: { weather }, stopWhen: stepCountIs(3) };

for (const [name, run] of Object.entries({ generateText, streamText })) {
  // Unless `store` is false, the SDK sends earlier text and reasoning back as references.
  for (const providerOptions of [undefined, { openai: { store: false } }]) {
    test(`${name} calls a tool, with the options ${JSON.stringify(providerOptions)}`, async () => {
      const result = await run({ ...request, providerOptions });
      const [first, second] = await result.steps;
      assert.equal(first.reasoningText, "I need the tool.");
      assert.equal(first.text, "One moment.");
      assert.deepEqual(first.toolCalls[0].input, { city: "Paris" });
      assert.equal(first.finishReason, "tool-calls");
      assert.equal(second.text, "Take a hat.");
      assert.equal(second.finishReason, "stop");
      assert.ok(second.usage.inputTokens > first.usage.inputTokens);
    });
  }
}

test("a conversation has a second turn, with structured output", async () => {
  const messages = [{ role: "user", content: "It is sunny in Paris." }];
  const first = await generateText({ model, messages });
  messages.push(...first.response.messages, { role: "user", content: "Plan a trip." });
  const schema = z.object({ city: z.string(), days: z.number() });
  const second = await generateText({ model, messages, output: Output.object({ schema }) });
  assert.deepEqual(second.output, { city: "Rome", days: 3 });
});
