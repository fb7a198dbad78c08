/** JSON that loses nothing: an integer that a `number` would round is a `bigint`, both ways. */

import { isInteger, parse as parseExactly } from "lossless-json";
import { InvalidArgument } from "./errors.js";
import { newId } from "./ids.js";

const LONG_INTEGER = /[:,[]\s*-?\d{16}/;
const BIGINT = newId();
const QUOTED_BIGINT = new RegExp(`"${BIGINT}(-?\\d+)"`, "g");

export function parse(text: string): unknown {
  return LONG_INTEGER.test(text) ? parseExactly(text, null, toNumber) : JSON.parse(text);
}

function toNumber(digits: string): number | bigint {
  const value = Number(digits);
  return isInteger(digits) && !Number.isSafeInteger(value) ? BigInt(digits) : value;
}

/** As `JSON.stringify`, but it refuses the values that that would quietly turn into others. */
export function stringify(value: unknown): string {
  try {
    return JSON.stringify(value, checked).replace(QUOTED_BIGINT, "$1");
  } catch (error) {
    throw error instanceof InvalidArgument ? error : notJson(`This value (${error})`);
  }
}

function checked(key: string, value: unknown): unknown {
  const refused = (what: string) => notJson(key ? `${what}, at ${JSON.stringify(key)},` : what);
  switch (typeof value) {
    case "bigint":
      return `${BIGINT}${value}`;
    case "number":
      if (!Number.isFinite(value)) throw refused(String(value));
      return value;
    case "function":
    case "symbol":
      throw refused(`A ${typeof value}`);
    case "object": {
      const kind = Object.prototype.toString.call(value).slice("[object ".length, -1);
      if (!["Null", "Array", "Object"].includes(kind)) throw refused(`A value of type ${kind}`);
      return value;
    }
    default:
      return value;
  }
}

function notJson(what: string): InvalidArgument {
  return new InvalidArgument(
    `${what} cannot be sent, since it is not JSON.`,
    "Send objects, arrays, text, numbers, booleans and null. Wrap bytes with file().",
  );
}
