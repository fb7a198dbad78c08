// An input or an output as people read it: text in its own direction, code, and files.

import { h } from "../dom.js";
import { json, visible } from "../format.js";

const CODE = /(^```[^\n]*\n[\s\S]*?(?:^```[ \t]*$\n?|(?![\s\S])))|(`[^`\n]+`)/m;
/** A block's fence, with its language if the rest of that line is one word. */
const OPENING = /^```(?:[a-z0-9+#.-]{0,20}[ \t]*\n)?/i;
// Accents, the vowel marks of Hebrew and Arabic, and characters that only affect display.
const IGNORED = /[\u00ad\u0300-\u036f\u0591-\u05bd\u064b-\u065f\u200c-\u200f\ufe00-\ufe0f]/g;

const isFile = (part) => part?.type === "file" && typeof part.media_type === "string";
const textIn = (part) => (typeof part === "string" ? part : part?.text);
const hasText = (part) => typeof textIn(part) === "string";

/** Text in the form that a search compares: without case or accents, as the host's index has it. */
export const folded = (text) =>
  text
    .normalize("NFKD")
    .toLowerCase()
    .replace(IGNORED, "")
    .replaceAll("ς", "σ")
    .replaceAll("ß", "ss");

/** Its texts, its files, and as objects whatever else it holds. */
function partsOf(content) {
  const isMessage = Array.isArray(content) && content.some((part) => hasText(part) || isFile(part));
  return (isMessage ? content : [content]).flatMap((part) => {
    if (isFile(part)) return { file: part };
    if (!hasText(part)) return { data: part };
    if (typeof part === "string") return { text: part };
    const { text, type, ...rest } = part;
    const others = type === "text" ? rest : { type, ...rest };
    return json(others) === "{}" ? { text } : [{ text }, { data: others }];
  });
}

/** All that a search can find in it. */
export const plainText = (content) =>
  partsOf(content)
    .map(({ text, file, data }) => text ?? (file ? (file.name ?? "") : json(data, 2)))
    .join("\n");

const fileName = ({ name, media_type: type }) => (name ? `${name} (${type})` : type);

export const fileBadge = (file) => h("span.badge.file", fileName(file));

/** Draws it. The `wanted` words, which are folded, are marked. */
export function message(content, { wanted = [], drawFile = fileBadge } = {}) {
  return partsOf(content).map(({ text, file, data }) => {
    if (file) return drawFile(file);
    return text === undefined ? code("pre", json(data, 2), wanted) : withCode(text, wanted);
  });
}

/** Code reads left to right, and shows what would hide or reorder it. */
const code = (tag, text, wanted) => h(tag, { dir: "ltr" }, marked(visible(text), wanted));

function withCode(text, wanted) {
  // A split with two groups gives text, a block, a span, text, and so on.
  const pieces = text.split(CODE).map((piece, at) => {
    if (!piece) return null;
    if (at % 3 === 0) return marked(piece, wanted);
    if (at % 3 === 2) return code("code", piece.slice(1, -1), wanted);
    return code("pre", piece.replace(OPENING, "").replace(/\n?```\s*$/, ""), wanted);
  });
  return h("div.prose", pieces);
}

/** Text nodes, which `h` leaves as they are, with a mark around each match. */
function marked(text, wanted) {
  const whole = wanted.length ? folded(text) : "";
  if (!wanted.some((word) => whole.includes(word))) return new Text(text);
  // Where in the text each place of its folded form comes from.
  let [plain, origins, offset] = ["", [], 0];
  for (const character of text) {
    const its = folded(character);
    origins.push(...Array(its.length).fill(offset));
    [plain, offset] = [plain + its, offset + character.length];
  }
  const longestFirst = wanted.toSorted((a, b) => b.length - a.length);
  const escaped = longestFirst.map((word) => word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
  const nodes = [];
  let done = 0;
  for (const { 0: match, index } of plain.matchAll(new RegExp(escaped.join("|"), "g"))) {
    const start = Math.max(done, origins[index]);
    const end = origins[index + match.length] ?? text.length;
    nodes.push(new Text(text.slice(done, start)), h("mark", new Text(text.slice(start, end))));
    done = end;
  }
  return [nodes, new Text(text.slice(done))];
}
