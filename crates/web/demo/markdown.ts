import { lexer, type MarkedToken, type Token, type Tokens } from "marked";
import { element } from "./dom.js";

/** Builds nodes from Markdown's tokens. HTML in it stays text, and an image stays a link that loads nothing. */
export function markdown(source: string): (Node | string)[] {
  return nodes(lexer(source));
}

function nodes(tokens: Token[] = []): (Node | string)[] {
  return (tokens as MarkedToken[]).flatMap(node);
}

function node(token: MarkedToken): (Node | string)[] | Node | string {
  switch (token.type) {
    case "space":
    case "def":
      return [];
    case "text":
    case "escape":
      return "tokens" in token && token.tokens ? nodes(token.tokens) : token.text;
    case "paragraph":
      return element("p", {}, ...nodes(token.tokens));
    case "heading":
      return element(token.depth < 3 ? "h3" : "h4", {}, ...nodes(token.tokens));
    case "strong":
    case "em":
    case "del":
    case "blockquote":
      return element(token.type, {}, ...nodes(token.tokens));
    case "br":
    case "hr":
      return element(token.type);
    case "codespan":
      return element("code", {}, token.text);
    case "code":
      return element("pre", {}, element("code", {}, token.text));
    case "list": {
      const items = token.items.map((item) => element("li", {}, ...nodes(item.tokens)));
      return token.ordered
        ? element("ol", { start: Number(token.start) }, ...items)
        : element("ul", {}, ...items);
    }
    case "table": {
      const row = (cells: Tokens.TableCell[]) =>
        element(
          "tr",
          {},
          ...cells.map((cell) => element(cell.header ? "th" : "td", {}, ...nodes(cell.tokens))),
        );
      return element("table", {}, row(token.header), ...token.rows.map(row));
    }
    case "link":
    case "image":
      if (!/^https?:\/\//i.test(token.href)) return token.raw;
      return element("a", { href: token.href, target: "_blank", rel: "noreferrer" }, ...nodes(token.tokens));
    default:
      return token.raw;
  }
}
