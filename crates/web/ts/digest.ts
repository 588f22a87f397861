export interface DigestOptions {
  /** `html` gives the page's clipped HTML in place of the summary. */
  format?: "summary" | "html";
  /** The most characters in the whole digest; 8000 by default. */
  maxLength?: number;
  /** The most characters in one item of the summary; 300 by default. */
  maxItemLength?: number;
  /** Whether to include the values of hidden fields. Passwords are never included. */
  hiddenValues?: boolean;
  /** Whether to include local and session storage. */
  storage?: boolean;
}

/** Turns a page into a compact state for `ask` and `scan`. */
export function digestPage(page: Document = document, options: DigestOptions = {}): string {
  const { format = "summary", maxLength = 8000, maxItemLength = 300, hiddenValues = false } = options;
  const isSecret = (type: string) => type === "password" || (type === "hidden" && !hiddenValues);
  if (format === "html") {
    // A copy in a document of its own loads nothing and runs nothing.
    const copy = page.implementation.createHTMLDocument().importNode(page.documentElement, true);
    const scrub = (root: ParentNode) => {
      for (const input of root.querySelectorAll("input"))
        if (isSecret(input.type)) input.removeAttribute("value");
      for (const { content } of root.querySelectorAll("template")) if (content) scrub(content);
    };
    scrub(copy);
    return clip(copy.outerHTML, maxLength);
  }

  const all = <T extends Element>(selector: string) => [...page.querySelectorAll<T>(selector)];
  const text = (node: Node) => node.textContent ?? "";
  const field = (input: HTMLInputElement) => {
    const value = input.type === "hidden" && hiddenValues ? `=${input.value}` : "";
    return `${input.name || input.id || input.placeholder || "unnamed"} (${input.type})${value}`;
  };
  const fields = all<HTMLInputElement>("input:not([type=submit], [type=button]), select, textarea");
  const form = (form: HTMLFormElement) => {
    // This reads attributes, because an input named `action` hides the form's `action` property.
    const target = `${form.getAttribute("method") ?? "get"} ${form.getAttribute("action") ?? ""}`;
    return `${target}: ${fields
      .filter((input) => input.form === form)
      .map(field)
      .join(", ")}`;
  };
  const sections: [string, string[]][] = [
    // An element named `title` hides `document.title`.
    ["Title", all("title:not(svg title)").slice(0, 1).map(text)],
    ["Forms", all<HTMLFormElement>("form").map(form)],
    ["Inputs", fields.filter((input) => !input.form).map(field)],
    [
      "Buttons",
      all<HTMLInputElement>("button, [role=button], input[type=submit], input[type=button]").map(
        (button) => text(button) || button.value || "",
      ),
    ],
    ["Links", all("a[href]").map((link) => `${text(link)} -> ${link.getAttribute("href")}`)],
    ["Code", all("pre, code:not(pre code)").map(text)],
    ["Errors", all("[role=alert], [class*=error i], [id*=error i]").map(text)],
    ["Comments", comments(page).map(text)],
    ["Scripts", all("script:not([src])").map(text)],
    ["Storage", options.storage ? stored(page) : []],
  ];

  const line = (item: string) => clip(item.replace(/\s+/g, " ").trim(), maxItemLength);
  const blocks = sections
    .map(([title, items]) => [`${title}:`, ...new Set(items.map(line).filter(Boolean))])
    .filter((lines) => lines.length > 1)
    .map((lines) => lines.join("\n- "));
  // Short sections stay whole, and the long ones share what is left.
  let room = maxLength - blocks.length;
  let count = blocks.length;
  for (const length of blocks.map((block) => block.length).sort((a, b) => a - b)) {
    if (count === 1 || length > room / count) break;
    room -= length;
    count -= 1;
  }
  return blocks.map((block) => clip(block, Math.floor(room / count))).join("\n");
}

/** Shortens `text` to `length`, of which 60% comes from the text's start and 40% from its end. */
function clip(text: string, length: number): string {
  if (text.length <= length) return text;
  if (length < 1) return "";
  const front = Math.round((length - 1) * 0.6);
  return `${text.slice(0, front)}…${text.slice(text.length - (length - 1 - front))}`;
}

function comments(page: Document): Node[] {
  const walker = page.createTreeWalker(page, NodeFilter.SHOW_COMMENT);
  const found: Node[] = [];
  while (walker.nextNode()) found.push(walker.currentNode);
  return found;
}

function stored({ defaultView: view }: Document): string[] {
  const stores = view ? [view.localStorage, view.sessionStorage] : [];
  return stores.flatMap((store) => Object.entries(store).map(([key, value]) => `${key}=${value}`));
}
