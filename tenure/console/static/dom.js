// Builds elements, and patches the page to match them. A string only ever becomes a text node.

import { visible } from "./format.js";

const SVG_TAGS = new Set(["svg", "path", "line"]);
const HANDLERS = ["onclick", "oninput", "onchange", "onsubmit", "onkeydown", "onfocus"];

/** `h("a.quiet", {href}, "text")`. `key` makes `patch` reuse the element across redraws. */
export function h(selector, ...content) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  const attributes = content[0]?.constructor === Object ? content.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "key" || HANDLERS.includes(name)) element[name] = value;
    else if (name === "class") classes.push(...[value].flat().filter(Boolean));
    else if (isShown(value)) element.setAttribute(name, value === true ? "" : value);
  }
  if (classes.length) element.classList.add(...classes);
  for (const child of content.flat(Infinity).filter(isShown)) {
    element.append(typeof child === "string" ? visible(child) : child);
  }
  return element;
}

/** Text that people wrote, with its direction marks at work. Other strings show them escaped. */
export const prose = (text) => h("bdi.prose", new Text(text));

function isShown(value) {
  return value !== null && value !== undefined && value !== false;
}

/** Updates `parent`'s children to match `wanted`. Focus, scrolling and half-typed text stay. */
export function patch(parent, wanted) {
  const spare = Map.groupBy(parent.childNodes, identity);
  const pairs = wanted.map((fresh) => [spare.get(identity(fresh))?.shift(), fresh]);
  for (const node of [...spare.values()].flat()) node.remove();
  let place = parent.firstChild;
  for (const [old, fresh] of pairs) {
    if (old) update(old, fresh);
    if (old && old === place) place = place.nextSibling;
    else parent.insertBefore(old ?? fresh, place);
  }
}

function identity(node) {
  return `${node.nodeName} ${node.key ?? node.classList?.[0]}`;
}

function update(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  for (const name of HANDLERS) old[name] = fresh[name];
  patch(old, [...fresh.childNodes]);
}
