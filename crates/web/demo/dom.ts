export function byId<T extends HTMLElement = HTMLElement>(id: string): T {
  return document.getElementById(id) as T;
}

/** Makes an element. Strings become text nodes, so nothing given here is ever parsed as HTML. */
export function element<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  properties: Partial<
    Pick<HTMLElementTagNameMap[Tag], Exclude<keyof HTMLElementTagNameMap[Tag], "innerHTML">>
  > = {},
  ...children: (Node | string)[]
): HTMLElementTagNameMap[Tag] {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function fields(form: HTMLFormElement): Record<string, string> {
  return Object.fromEntries(new FormData(form)) as Record<string, string>;
}

export function onSubmit(form: HTMLFormElement, handle: (values: Record<string, string>) => void): void {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    handle(fields(form));
  });
}

export const size = (bytes: number) =>
  bytes < 1e9 ? `${(bytes / 1e6).toFixed(bytes < 1e7 ? 1 : 0)} MB` : `${(bytes / 1e9).toFixed(2)} GB`;

export const rate = (perSecond: number) => perSecond.toFixed(perSecond < 100 ? 1 : 0);

/** Writes an error as a sentence. A call that the user stopped gives an empty string. */
export function explain(error: unknown): string {
  const { name, message } = error as Error;
  return name === "AbortError"
    ? ""
    : `${message.replace(/^[a-z]+ /, (word) => word.charAt(0).toUpperCase() + word.slice(1))}.`;
}
