// Formats values for display.

// These would hide or reorder the text around them.
const INVISIBLE = /[\u007f-\u009f\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff]/g;

export function visible(text) {
  const escape = (each) => `\\u${each.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return text.replace(INVISIBLE, escape);
}

export const json = (value, indent) => JSON.stringify(value ?? null, null, indent);

export const asText = (value) => (typeof value === "string" ? value : json(value, 2));

export const clip = (text, width) => (text.length > width ? `${text.slice(0, width - 1)}…` : text);

const NUMBERS = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });

export const number = (value) => (typeof value === "number" ? NUMBERS.format(value) : "–");

const AMOUNTS = new Intl.NumberFormat("en", { maximumFractionDigits: 6 });

/** An amount of money or tokens, of which a small part may matter. */
export const amount = (value) => AMOUNTS.format(value.rawJSON ?? value);

export const bytes = (count) => (count ? `${number(Math.round(count / 2 ** 20))} MiB` : "–");

export const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export const words = (name) => name.toLowerCase().replaceAll("_", " ");

export const now = () => Date.now() / 1000;

export function span(seconds) {
  const whole = Math.max(0, Math.floor(seconds));
  const [minutes, hours, days] = [60, 3600, 86400].map((unit) => Math.floor(whole / unit));
  if (days) return `${days}d ${hours % 24}h`;
  if (hours) return `${hours}h ${minutes % 60}m`;
  return minutes ? `${minutes}m ${whole % 60}s` : `${whole}s`;
}

export const ago = (moment) => `${span(now() - moment)} ago`;

export function duration(seconds) {
  if (seconds === null || seconds === undefined) return "–";
  return seconds < 1 ? `${number(seconds * 1000)} ms` : `${number(seconds)} s`;
}

export function clock(moment) {
  const date = new Date(moment * 1000);
  const time = date.toTimeString().slice(0, 8);
  const today = date.toDateString() === new Date().toDateString();
  return today ? time : `${date.toLocaleDateString()} ${time}`;
}

/** `JSON.parse`, except that an id or amount too long for a double keeps its digits. */
export function parseExactly(text) {
  if (!/\d{16}/.test(text) || !JSON.rawJSON) return JSON.parse(text);
  return JSON.parse(text, (key, value, { source }) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) ? JSON.rawJSON(source) : value,
  );
}

/** `JSON.parse` for what a person typed. Each number is sent as written, so 1.0 stays a float. */
export const parseTyped = (text) =>
  JSON.parse(text, (key, value, context) =>
    typeof value === "number" && JSON.rawJSON ? JSON.rawJSON(context.source) : value,
  );
