import type { Message, Model } from "weftline";
import { byId, element, explain, onSubmit, rate } from "./dom.js";
import { markdown } from "./markdown.js";
import { chatRequest } from "./settings.js";

const log = byId("messages");
const prompt = byId<HTMLTextAreaElement>("prompt");
const button = byId("send");
let history: Message[] = [];
let replying: AbortController | undefined;

export function resetChat(): void {
  replying?.abort();
  history = [];
  log.replaceChildren();
}

export function setUpChat(model: () => Model): void {
  const composer = byId<HTMLFormElement>("composer");
  byId("new-chat").onclick = resetChat;
  prompt.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!replying) composer.requestSubmit();
  };
  onSubmit(composer, async () => {
    const text = prompt.value.trim();
    if (replying) return replying.abort();
    if (!text) return;
    prompt.value = "";
    replying = new AbortController();
    button.textContent = "Stop";
    await converse(model(), history, text, replying.signal);
    replying = undefined;
    button.textContent = "Send";
  });
}

async function converse(model: Model, history: Message[], text: string, signal: AbortSignal): Promise<void> {
  const thoughts = element("div");
  const answer = element("div");
  const footer = element("small", {}, "Reading…");
  const reasoning = element(
    "details",
    { hidden: true, open: true },
    element("summary", {}, "Reasoning"),
    thoughts,
  );
  const bubble = element("div", { className: "assistant" }, reasoning, answer, footer);
  log.append(element("div", { className: "user" }, text), bubble);
  log.scrollTop = log.scrollHeight;

  const reply = { role: "assistant" as const, content: "", reasoning_content: "" };
  let tokens = 0;
  let firstTokenTime = 0;
  let lastTokenTime = 0;
  let frame = 0;
  let ending = "";
  const render = () => {
    const isFollowing = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
    reasoning.hidden = !reply.reasoning_content;
    thoughts.replaceChildren(...markdown(reply.reasoning_content));
    answer.replaceChildren(...markdown(reply.content));
    const speed =
      lastTokenTime > firstTokenTime &&
      `${rate((1000 * (tokens - 1)) / (lastTokenTime - firstTokenTime))} tokens/s`;
    footer.textContent = [`${tokens} tokens`, speed, ending].filter(Boolean).join(" · ");
    if (isFollowing) log.scrollTop = log.scrollHeight;
    frame = 0;
  };

  const asked: Message = { role: "user", content: text };
  try {
    const request = { ...chatRequest([...history, asked]), stream_options: { include_usage: true } };
    for await (const chunk of await model.chat.completions.create({ ...request, stream: true }, { signal })) {
      const { delta: { content, reasoning_content } = {}, finish_reason } = chunk.choices[0] ?? {};
      if (content && !reply.content) reasoning.open = false;
      reply.content += content ?? "";
      reply.reasoning_content += reasoning_content ?? "";
      if (finish_reason === "length") ending = "reached the length limit";
      // A chunk is about a token; the usage at the end gives the exact count.
      tokens = chunk.usage?.completion_tokens ?? tokens + (content || reasoning_content ? 1 : 0);
      if (tokens === 0) continue;
      lastTokenTime = performance.now();
      firstTokenTime ||= lastTokenTime;
      frame ||= requestAnimationFrame(render);
    }
  } catch (error) {
    ending = signal.aborted ? "stopped" : "";
    bubble.append(element("p", { className: "error", role: "alert" }, explain(error)));
  }
  cancelAnimationFrame(frame);
  render();
  if (reply.content) history.push(asked, { role: "assistant", content: reply.content });
}
