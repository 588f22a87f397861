// The settings of a chat, which the user gives in the form `#settings-form`.

import { byId, fields } from "./dom.js";

/** @typedef {{ role: "system" | "user" | "assistant", content: string }} Message */

/** @type {HTMLFormElement} */
const form = byId("settings-form");

/** @param {string | undefined} text */
export function optionalNumber(text) {
  return text ? Number(text) : undefined;
}

/**
 * The request to OpenAI's Chat Completions that streams the reply to `history`.
 * @param {Message[]} history
 */
export function chatRequest(history) {
  const { system, temperature, top_p, max_tokens, thinking } = fields(form);
  /** @type {Message[]} */
  const instructions = system ? [{ role: "system", content: system }] : [];
  return {
    messages: [...instructions, ...history],
    temperature: optionalNumber(temperature),
    top_p: optionalNumber(top_p),
    max_tokens: optionalNumber(max_tokens),
    reasoning_effort: thinking || undefined,
    stream: /** @type {const} */ (true),
    stream_options: { include_usage: true },
  };
}

/** Restores the settings of the last visit, and saves each change. */
export function rememberSettings() {
  try {
    /** @type {Record<string, string>} */
    const saved = JSON.parse(localStorage.getItem("settings") ?? "{}");
    for (const [name, value] of Object.entries(saved)) {
      Object.assign(form.elements.namedItem(name) ?? {}, { value });
    }
    form.onchange = () => localStorage.setItem("settings", JSON.stringify(fields(form)));
  } catch {
    // Where storage is blocked, settings last as long as the page.
  }
}
