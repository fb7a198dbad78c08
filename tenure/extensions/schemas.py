"""Checks inputs, outputs and settings against the JSON Schemas in a manifest."""

import json
from typing import Any

from tenure.extensions.manifest import MANIFEST, Manifest, object_schema
from tenure.kernel.errors import InvalidArgument


def problem_with(value: object, schema: dict[str, Any]) -> str | None:
    from jsonschema import Draft202012Validator
    from jsonschema.exceptions import best_match
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    # An empty registry, or a publisher's `$ref` would be fetched from the network.
    validator = Draft202012Validator(schema, registry=Registry())
    try:
        error = best_match(validator.iter_errors(value))
    except (Unresolvable, RecursionError):
        return "its schema has a $ref that leads nowhere"
    if error is None:
        return None
    return ": ".join([*map(str, error.absolute_path), error.message[:500]])


def checked(values: dict[str, Any], schema: dict[str, Any], what: str, fix: str) -> dict[str, Any]:
    """`values` with the schema's defaults filled in, if they fit it."""
    fields = schema.get("properties", {})
    defaults = {
        name: field["default"]
        for name, field in fields.items()
        if isinstance(field, dict) and field.get("default") is not None
    }
    values = defaults | values
    if problem := problem_with(values, schema):
        raise InvalidArgument(f"Bad {what}: {problem}.", fix)
    return {
        # JSON Schema counts 5.0 as an integer; the command asked for an int.
        name: int(value) if _type_of(fields.get(name)) == "integer" else value
        for name, value in values.items()
    }


def from_text(text: str, field: object) -> Any:
    """The value that `text`, typed on a command line, means for a field."""
    if _type_of(field) == "string":
        return text

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        value = json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return text  # If the field wanted something else, checking it says so.
    as_text_only = isinstance(field, dict) and "type" not in field and problem_with(value, field)
    return text if as_text_only else value


def check_schemas(manifest: Manifest) -> None:
    """Refuse, at install, a schema that would fail at the first call."""
    from jsonschema import Draft202012Validator, SchemaError

    schemas = {"settings": object_schema(manifest.settings)}
    for name, command in manifest.commands.items():
        schemas[f"commands.{name}.input"] = command.parameters
        schemas[f"commands.{name}.output"] = command.output or {}
    for where, schema in schemas.items():
        try:
            Draft202012Validator.check_schema(schema)
        except SchemaError as error:
            raise InvalidArgument(
                f"{MANIFEST}: {where} is not a JSON Schema: {error.message}.",
                "A type is string, integer, number, boolean, array or object.",
            ) from None


def _type_of(field: object) -> object:
    return field.get("type") if isinstance(field, dict) else None
