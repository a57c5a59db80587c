// The Markdown that models write. HTML stays text, and a picture is only a link, so a reply can
// neither run code nor make the browser fetch anything.

import { copyButton, element } from "./elements.js";

const DEEPEST = 12;
const FENCE = /^( *)(`{3,}|~{3,}) *([^\s`]*)[^`]*$/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)$/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^ *\|? *:?-+:? *(\| *:?-+:? *)+\|? *$/;
// Spans are bounded, so that a reply full of unmatched marks still takes linear time.
const SPAN = new RegExp(
  [
    /\\(?<escaped>[\\`*_~[\]|<>#])/,
    /(?<!`)(?<ticks>`{1,3})(?<code>[^`][^\n]{0,2000}?)\k<ticks>(?!`)/,
    /!?\[(?<label>[^\]\n]{1,300})\]\((?<url>https?:\/\/[^\s)]{1,2000})\)/,
    /(?<strongMark>\*\*|(?<!\w)__)(?<strong>\S(?:[^\n]{0,500}?\S)??)\k<strongMark>(?![*_])/,
    /(?<![\w*])(?<emMark>[*_])(?<em>[^\s*_](?:[^\n]{0,500}?\S)??)\k<emMark>(?!\w)/,
    /~~(?<del>\S[^\n]{0,500}?)~~/,
  ].map((pattern) => pattern.source).join("|"),
  "g",
);

export function markdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

// Each reader takes the lines and where to start. It gives an element and the line after it.
const READERS = [fence, heading, rule, quote, list, table];

function blocks(lines, depth) {
  if (depth > DEEPEST) return [element("p", {}, [lines.join("\n")])];
  const made = [];
  let paragraph = [];
  const endParagraph = () => {
    if (paragraph.length) made.push(element("p", { dir: "auto" }, spans(paragraph.join("\n"))));
    paragraph = [];
  };
  for (let at = 0; at < lines.length; ) {
    const found = READERS.reduce((known, read) => known ?? read(lines, at, depth), null);
    if (found || !lines[at].trim()) endParagraph();
    else paragraph.push(lines[at]);
    if (found) made.push(found.block);
    at = found?.next ?? at + 1;
  }
  endParagraph();
  return made;
}

function endOf(lines, start, belongs) {
  let end = start;
  while (end < lines.length && belongs(lines[end])) end++;
  return end;
}

const indentOf = (line) => line.match(/^ */)[0].length;
const outdented = (line, width) => line.slice(Math.min(indentOf(line), width));

// One that is still being written runs to the end of the text.
function fence(lines, at) {
  const [, indent, marks, language] = lines[at].match(FENCE) ?? [];
  if (!marks) return null;
  const closing = new RegExp(`^ *${marks}${marks[0]}* *$`);
  const end = endOf(lines, at + 1, (line) => !closing.test(line));
  const code = lines.slice(at + 1, end).map((line) => outdented(line, indent.length)).join("\n");
  const bar = element("div", { className: "note" }, [element("span", {}, [language]), copyButton(code)]);
  const body = element("pre", {}, [element("code", {}, [code])]);
  return { block: element("div", { className: "code" }, [bar, body]), next: end + 1 };
}

function heading(lines, at) {
  const [, marks, title] = lines[at].match(HEADING) ?? [];
  if (!marks) return null;
  return { block: element(`h${Math.min(marks.length + 1, 6)}`, {}, spans(title)), next: at + 1 };
}

function rule(lines, at) {
  return RULE.test(lines[at]) ? { block: element("hr"), next: at + 1 } : null;
}

function quote(lines, at, depth) {
  const next = endOf(lines, at, (line) => QUOTE.test(line));
  if (next === at) return null;
  const inner = lines.slice(at, next).map((line) => line.replace(QUOTE, ""));
  return { block: element("blockquote", {}, blocks(inner, depth + 1)), next };
}

function list(lines, at, depth) {
  const [, indent, number] = lines[at].match(ITEM) ?? [];
  if (indent === undefined) return null;
  const block = element(number ? "ol" : "ul");
  let next = at;
  for (let item; (item = lines[next]?.match(ITEM)) && !item[2] === !number; ) {
    const end = endOf(lines, next + 1, (line) => !line.trim() || indentOf(line) > indent.length);
    const rest = lines.slice(next + 1, end).map((line) => outdented(line, item[0].length));
    const inner = blocks([lines[next].slice(item[0].length), ...rest], depth + 1);
    // The numbers are the model's, even where they do not count up.
    block.append(element("li", number ? { value: item[2] } : {}, inner));
    next = end;
  }
  return { block, next };
}

function table(lines, at) {
  if (!lines[at].includes("|") || !TABLE_RULE.test(lines[at + 1] ?? "")) return null;
  const row = (tag, line) => {
    const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
    return element("tr", {}, cells.map((cell) => element(tag, {}, spans(cell.trim()))));
  };
  const next = endOf(lines, at + 2, (line) => line.includes("|"));
  const body = lines.slice(at + 2, next).map((line) => row("td", line));
  return { block: element("table", {}, [row("th", lines[at]), ...body]), next };
}

function spans(text) {
  const made = [];
  let at = 0;
  for (const match of text.matchAll(SPAN)) {
    made.push(text.slice(at, match.index), span(match.groups));
    at = match.index + match[0].length;
  }
  made.push(text.slice(at));
  return made;
}

function span({ escaped, code, label, url, ...styles }) {
  if (escaped) return escaped;
  if (code) return element("code", {}, [code]);
  if (url) return element("a", { href: url, title: url, target: "_blank", rel: "noreferrer" }, [label]);
  const tag = ["strong", "em", "del"].find((name) => styles[name]);
  return element(tag, {}, spans(styles[tag]));
}
