// A conversation in the element `#messages`, with the form `#composer` below it.

import { byId, element, explain, onSubmit, rate } from "./dom.js";
import { markdown } from "./markdown.js";
import { chatRequest } from "./settings.js";

/**
 * @typedef {import("./settings.js").Message} Message
 * @typedef {ReturnType<typeof chatRequest>} ChatRequest
 * @typedef {{ content?: string | null, reasoning_content?: string | null }} Delta
 * @typedef {{ delta?: Delta, finish_reason?: string | null }} Choice
 * @typedef {{ choices: Choice[], usage?: { completion_tokens: number } | null }} Chunk
 * @typedef {(request: ChatRequest, signal: AbortSignal) => Promise<AsyncIterable<Chunk>>} StreamReply
 */

/** The log follows a growing reply while it is scrolled to within this many pixels of its end. */
const FOLLOW_DISTANCE = 60;

const log = byId("messages");
/** @type {HTMLTextAreaElement} */
const prompt = byId("prompt");
const button = byId("send");
/** @type {Message[]} */
let history = [];
/** @type {AbortController | undefined} */
let replying;

export function resetChat() {
  replying?.abort();
  history = [];
  log.replaceChildren();
}

/** @param {StreamReply} streamReply */
export function setUpChat(streamReply) {
  /** @type {HTMLFormElement} */
  const composer = byId("composer");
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
    await converse(streamReply, history, text, replying.signal);
    replying = undefined;
    button.textContent = "Send";
  });
}

/**
 * Shows the user's `text` and streams the reply. Both join `history` if the reply has an answer.
 * @param {StreamReply} streamReply
 * @param {Message[]} history
 * @param {string} text
 * @param {AbortSignal} signal
 */
async function converse(streamReply, history, text, signal) {
  const thoughts = element("div");
  const answer = element("div");
  const footer = element("small", {}, "Reading…");
  const summary = element("summary", {}, "Reasoning");
  const reasoning = element("details", { hidden: true, open: true }, summary, thoughts);
  const bubble = element("div", { className: "assistant" }, reasoning, answer, footer);
  log.append(element("div", { className: "user" }, text), bubble);
  log.scrollTop = log.scrollHeight;

  const reply = { content: "", reasoning: "" };
  let tokens = 0;
  let firstTokenTime = 0;
  let lastTokenTime = 0;
  let frame = 0;
  let ending = "";
  const render = () => {
    const isFollowing = log.scrollHeight - log.scrollTop - log.clientHeight < FOLLOW_DISTANCE;
    reasoning.hidden = !reply.reasoning;
    thoughts.replaceChildren(...markdown(reply.reasoning));
    answer.replaceChildren(...markdown(reply.content));
    const seconds = (lastTokenTime - firstTokenTime) / 1000;
    const speed = seconds > 0 && `${rate((tokens - 1) / seconds)} tokens/s`;
    footer.textContent = [`${tokens} tokens`, speed, ending].filter(Boolean).join(" · ");
    if (isFollowing) log.scrollTop = log.scrollHeight;
    frame = 0;
  };

  /** @type {Message} */
  const asked = { role: "user", content: text };
  try {
    for await (const chunk of await streamReply(chatRequest([...history, asked]), signal)) {
      const choice = chunk.choices[0];
      const { content, reasoning_content } = choice?.delta ?? {};
      if (content && !reply.content) reasoning.open = false;
      reply.content += content ?? "";
      reply.reasoning += reasoning_content ?? "";
      if (choice?.finish_reason === "length") ending = "reached the length limit";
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
