// The blocks of the Markdown that models write: paragraphs, headings, code, quotes, lists and tables.

import { element } from "./dom.js";
import { inline } from "./markdown-inline.js";

const FENCE = /^( *)(`{3,}(?!.*`)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const LIST_MARKER = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_DIVIDER = /^(?=.*\|)(?=.*-)[-:| ]+$/;
/** Quotes and lists that are nested more deeply than this stay text. */
const MAX_DEPTH = 16;

/** @typedef {{ node: Node, end: number }} Block A block, and the index of the first line after it. */

/**
 * Builds nodes from Markdown. HTML in it stays text, and an image becomes a link that loads nothing.
 * @param {string} source
 */
export function markdown(source) {
  return blocks(source.split(/\r?\n/), 0);
}

/**
 * @param {string[]} lines
 * @param {number} depth
 * @returns {Node[]}
 */
function blocks(lines, depth) {
  const nodes = [];
  let index = 0;
  while (index < lines.length) {
    if (lines[index]?.trim()) {
      const { node, end } = block(lines, index, depth);
      nodes.push(node);
      index = end;
    } else {
      index += 1;
    }
  }
  return nodes;
}

/**
 * @param {string[]} lines
 * @param {number} start
 * @param {number} depth
 * @returns {Block}
 */
function block(lines, start, depth) {
  const line = lines[start] ?? "";
  if (FENCE.test(line)) return codeBlock(lines, start);
  if (RULE.test(line)) return { node: element("hr"), end: start + 1 };
  const [, hashes, title = ""] = HEADING.exec(line) ?? [];
  if (hashes) return { node: element(hashes.length < 3 ? "h3" : "h4", {}, ...inline(title)), end: start + 1 };
  if (depth < MAX_DEPTH && QUOTE.test(line)) {
    const end = findEnd(lines, start, (next) => !QUOTE.test(next));
    const quoted = lines.slice(start, end).map((next) => next.replace(QUOTE, ""));
    return { node: element("blockquote", {}, ...blocks(quoted, depth + 1)), end };
  }
  if (depth < MAX_DEPTH && LIST_MARKER.test(line)) return list(lines, start, depth);
  if (startsTable(lines, start)) return table(lines, start);

  const end = findEnd(lines, start, (next, index) => endsParagraph(next) || startsTable(lines, index));
  return { node: element("p", {}, ...inline(lines.slice(start, end).join("\n").trim())), end };
}

/**
 * The index of the first line after `start` for which `isEnd` holds, or else the number of lines.
 * @param {string[]} lines
 * @param {number} start
 * @param {(line: string, index: number) => boolean} isEnd
 */
function findEnd(lines, start, isEnd) {
  let index = start + 1;
  while (index < lines.length && !isEnd(lines[index] ?? "", index)) index += 1;
  return index;
}

/** @param {string} line */
function endsParagraph(line) {
  return !line.trim() || [FENCE, HEADING, RULE, QUOTE, LIST_MARKER].some((pattern) => pattern.test(line));
}

/** @param {string} line */
function indentOf(line) {
  return line.length - line.trimStart().length;
}

/**
 * Removes at most `width` characters of indentation.
 * @param {string} line
 * @param {number} width
 */
function outdent(line, width) {
  return line.slice(Math.min(width, indentOf(line)));
}

/**
 * A block whose closing fence has not been written yet reaches to the end.
 * @param {string[]} lines
 * @param {number} start
 * @returns {Block}
 */
function codeBlock(lines, start) {
  const [, indent = "", fence = ""] = FENCE.exec(lines[start] ?? "") ?? [];
  const closingFence = new RegExp(`^\\s*${fence}+\\s*$`);
  const close = findEnd(lines, start, (line) => closingFence.test(line));
  const code = lines.slice(start + 1, close).map((line) => outdent(line, indent.length));
  return { node: element("pre", {}, element("code", {}, code.join("\n"))), end: close + 1 };
}

/**
 * An item holds the lines that are indented further than the list's first marker.
 * @param {string[]} lines
 * @param {number} start
 * @param {number} depth
 * @returns {Block}
 */
function list(lines, start, depth) {
  const [, indent = "", firstNumber] = LIST_MARKER.exec(lines[start] ?? "") ?? [];
  const node = firstNumber ? element("ol", { start: Number(firstNumber) }) : element("ul");
  let index = start;
  while (index < lines.length) {
    const line = lines[index] ?? "";
    const [marker, , number] = LIST_MARKER.exec(line) ?? [];
    if (!marker || RULE.test(line) || Boolean(number) !== Boolean(firstNumber)) break;
    const end = findEnd(lines, index, (next) => next.trim() !== "" && indentOf(next) < indent.length + 2);
    const rest = lines.slice(index + 1, end).map((next) => outdent(next, marker.length));
    node.append(element("li", {}, ...blocks([line.slice(marker.length), ...rest], depth + 1)));
    index = end;
  }
  return { node, end: index };
}

/**
 * @param {string[]} lines
 * @param {number} index
 */
function startsTable(lines, index) {
  return Boolean(lines[index]?.includes("|")) && TABLE_DIVIDER.test(lines[index + 1] ?? "");
}

/**
 * @param {string[]} lines
 * @param {number} start
 * @returns {Block}
 */
function table(lines, start) {
  const end = findEnd(lines, start, (line) => !line.includes("|"));
  const body = lines.slice(start + 2, end).map((line) => tableRow(line, "td"));
  return { node: element("table", {}, tableRow(lines[start] ?? "", "th"), ...body), end };
}

/**
 * @param {string} line
 * @param {"th" | "td"} tag
 */
function tableRow(line, tag) {
  const betweenBorders = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  const cells = betweenBorders.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
  return element("tr", {}, ...cells.map((cell) => element(tag, {}, ...inline(cell))));
}
