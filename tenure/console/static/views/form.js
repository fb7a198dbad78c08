// The inputs for a value that has a JSON Schema. What no simple input fits is typed as JSON.

import { h } from "../dom.js";
import { drafted } from "../drafts.js";
import { asText, parseExactly, parseTyped } from "../format.js";
import { choice } from "../widgets.js";

/** Gives the `inputs`, and `read`, which makes the value of a form's elements. */
export function schemaForm(schema, draftKey) {
  const { properties, required = [] } = schema;
  if (schema.type !== "object" || !Object.keys(properties ?? {}).length) {
    return field("value", "Your answer", schema, schema, true, draftKey);
  }
  const fields = Object.entries(properties).map(([key, each], at) => [
    key,
    field(`field${at}`, each.title ?? key, each, schema, required.includes(key), draftKey),
  ]);
  const given = (elements) => fields.map(([key, { read }]) => [key, read(elements)]);
  return {
    inputs: fields.map(([, { inputs }]) => inputs),
    read: (elements) => Object.fromEntries(given(elements).filter(([, v]) => v !== undefined)),
  };
}

export function readJson(input) {
  try {
    return parseTyped(input.value);
  } catch {
    input.focus();
    throw new Error('That is not JSON, so nothing was sent. Put text in quotes, as in "R-1".');
  }
}

/** An empty field is left out, or is null if its key is needed. */
function field(name, title, declared, root, needed, draftKey) {
  const { schema, nullable } = simplified(declared, root);
  const required = needed && !nullable;
  const label = required ? title : `${title} (optional)`;
  const { input, parse } = control(schema, label, { name, required });
  const help = schema.description && h("small.quiet", schema.description);
  return {
    inputs: h("label.field", label, drafted(draftKey(name), input), help),
    read({ [name]: element }) {
      if (element.value !== "") return parse(element);
      return needed ? null : undefined;
    },
  };
}

/** Follows a `$ref`, and takes null out of a choice between it and one other type. */
function simplified(schema, root) {
  const others = schema.anyOf?.filter(({ type }) => type !== "null");
  const nullable = others?.length < schema.anyOf?.length;
  const only = others?.length === 1 ? { ...schema, ...others[0] } : schema;
  return { schema: { ...root.$defs?.[only.$ref?.split("/").at(-1)], ...only }, nullable };
}

function control(schema, label, attributes) {
  const { type, format } = schema;
  const values = schema.enum ?? (type === "boolean" && [true, false]);
  const named = { ...attributes, "aria-label": label };
  if (values) {
    const text = (value) => (typeof value === "boolean" ? (value ? "Yes" : "No") : asText(value));
    const options = Object.fromEntries(values.map((value, at) => [`at ${at}`, text(value)]));
    const input = choice(label, { "": "Choose…", ...options }, attributes);
    return { input, parse: ({ selectedIndex }) => values[selectedIndex - 1] };
  }
  if (type === "string") {
    const isDate = format === "date";
    const input = isDate
      ? h("input", { ...named, type: "date" })
      : h("textarea", { ...named, rows: 1, placeholder: format });
    return { input, parse: ({ value }) => value };
  }
  if (type === "integer" || type === "number") {
    const input = h("input", { ...named, type: "number", step: type === "integer" ? 1 : "any" });
    // The browser takes "007" and ".5", which are no JSON, and a double would round a long id.
    const parse = ({ value }) => (/^-?[1-9]\d*$/.test(value) ? parseExactly(value) : Number(value));
    return { input, parse };
  }
  return { input: h("textarea", { ...named, rows: 3, placeholder: "JSON" }), parse: readJson };
}
