// Writes src/protocol.ts from the protocol's schema. With --check, it fails if that is out of date.

import { readFileSync, writeFileSync } from "node:fs";
import { compile } from "json-schema-to-typescript";

const SCHEMA = new URL("../../../docs/reference/protocol.json", import.meta.url);
const OUTPUT = new URL("../src/protocol.ts", import.meta.url);

const protocol = JSON.parse(
  readFileSync(SCHEMA, "utf8").replaceAll("#/components/schemas/", "#/definitions/"),
);

function object(properties, required = Object.keys(properties)) {
  return { type: "object", properties, required };
}

function parameters(list) {
  const own = list.filter((each) => each.name); // The others are those that every call takes.
  const required = own.filter((each) => each.required).map((each) => each.name);
  return object(Object.fromEntries(own.map((each) => [each.name, each.schema])), required);
}

function byName(list, schemaOf) {
  const described = (each) => ({ ...schemaOf(each), description: each.summary });
  return object(Object.fromEntries(list.map((each) => [each.name, described(each)])));
}

// The host sends every field of a result, even one that has its default.
const results = Object.entries(protocol.components.schemas).map(([name, schema]) => [
  name,
  schema.properties ? { ...schema, required: Object.keys(schema.properties) } : schema,
]);
const root = {
  ...object({
    methods: byName(protocol.methods, (method) =>
      object({ params: parameters(method.params), result: method.result.schema }),
    ),
    notifications: byName(protocol["x-notifications"], (each) => parameters(each.params)),
  }),
  definitions: Object.fromEntries(results),
};

const types = await compile(root, "Protocol", {
  additionalProperties: false,
  unreachableDefinitions: false,
  bannerComment: "// Generated from the protocol's schema by `npm run generate`.",
});
const neverResent = protocol.methods.filter((each) => !each["x-resend"]).map((each) => each.name);
const text = `${types}
export const VERSION = ${JSON.stringify(protocol.info.version)};

/** The methods that could act twice if they were sent again. */
export const NEVER_RESENT: ReadonlySet<string> = new Set(${JSON.stringify(neverResent)});
`;

if (!process.argv.includes("--check")) {
  writeFileSync(OUTPUT, text);
} else if (readFileSync(OUTPUT, "utf8") !== text) {
  console.error("src/protocol.ts is out of date. Run `npm run generate` in clients/typescript.");
  process.exit(1);
}
