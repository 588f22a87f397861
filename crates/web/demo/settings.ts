import { type ChatRequest, type EngineOptions, type Message, Weftline } from "weftline";
import { byId, element, fields, size } from "./dom.js";

const form = byId<HTMLFormElement>("settings-form");
const number = (text?: string) => (text ? Number(text) : undefined);

export function loadOptions(): EngineOptions {
  const { backend, precision, context } = fields(form);
  return { backend, precision: precision || undefined, context: number(context) } as EngineOptions;
}

export function chatRequest(history: Message[]): ChatRequest {
  const { system, temperature, top_p, max_tokens, thinking } = fields(form);
  return {
    messages: system ? [{ role: "system", content: system }, ...history] : history,
    temperature: number(temperature),
    top_p: number(top_p),
    max_tokens: number(max_tokens),
    reasoning_effort: thinking || undefined,
  };
}

/** Sets up the settings dialog. `onCacheChange` is called after downloads have been removed. */
export function setUpSettings(onCacheChange: () => void): void {
  const showCache = async () => {
    const rows = (await Weftline.cache.list()).map(({ source, stored, size: total }) => {
      const remove = element("button", { type: "button", className: "quiet" }, "Remove");
      remove.onclick = () => Weftline.cache.remove(source).then(changed);
      const amount = stored < total ? `${size(stored)} of ${size(total)}` : size(total);
      return element(
        "div",
        { className: "row" },
        element("span", {}, source),
        element("small", {}, amount),
        remove,
      );
    });
    byId("cached").replaceChildren(
      ...(rows.length > 0 ? rows : [element("small", {}, "Nothing is stored.")]),
    );
  };
  const changed = () => showCache().then(onCacheChange);
  byId("clear-cache").onclick = () => Weftline.cache.clear().then(changed);
  byId("open-settings").onclick = () => {
    byId<HTMLDialogElement>("settings").showModal();
    showCache();
  };

  try {
    const saved: Record<string, string> = JSON.parse(localStorage.getItem("settings") ?? "{}");
    for (const [name, value] of Object.entries(saved))
      Object.assign(form.elements.namedItem(name) ?? {}, { value });
    form.onchange = () => localStorage.setItem("settings", JSON.stringify(fields(form)));
  } catch {
    // Where storage is blocked, settings last as long as the page.
  }
}
