"""Checks inputs, outputs and settings against the JSON Schemas in a manifest."""

import json
import re
from typing import Any

from tenure.extensions.manifest import MANIFEST, Manifest, object_schema
from tenure.kernel.errors import InvalidArgument


def problem_with(value: object, schema: dict[str, Any], *, lenient: bool = False) -> str | None:
    """How `value` fails the schema. If `lenient`, a rule that cannot be checked here passes."""
    from jsonschema.exceptions import best_match
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    # An empty registry, or a publisher's `$ref` would be fetched from the network.
    validator = _dialect(schema)(schema, registry=Registry())
    try:
        error = best_match(validator.iter_errors(value))
    except (Unresolvable, RecursionError):
        return None if lenient else "its schema has a $ref that leads nowhere"
    except re.error:
        return None if lenient else "its schema has a pattern that Python cannot read"
    if error is None:
        return None
    return ": ".join([*map(str, error.absolute_path), error.message[:500]])


def fault_in(schema: dict[str, Any], *, lenient: bool = False) -> str | None:
    """Why this is no JSON Schema. If `lenient`, its patterns need not be Python's."""
    from jsonschema import SchemaError

    dialect = _dialect(schema)
    try:
        dialect.check_schema(schema, None if lenient else dialect.FORMAT_CHECKER)
    except SchemaError as error:
        return error.message[:500]
    except RecursionError:
        return "it is nested too deeply"
    return None


def _dialect(schema: dict[str, Any]) -> Any:
    """The validator class for the draft that a schema names, or else that it is written in."""
    from jsonschema import Draft7Validator, Draft202012Validator
    from jsonschema.validators import validator_for

    if isinstance(schema.get("$schema"), str):
        return validator_for(schema, Draft202012Validator)
    # Only the older draft has a list as `items`, which many generators still write for a tuple.
    return Draft7Validator if '"items": [' in json.dumps(schema) else Draft202012Validator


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
    schemas = [("settings", object_schema(manifest.settings), False)]
    for name, command in manifest.commands.items():
        schemas.append((f"commands.{name}.input", command.parameters, command.mode == "mcp"))
        schemas.append((f"commands.{name}.output", command.output or {}, command.mode == "mcp"))
    for where, schema, lenient in schemas:
        if fault := fault_in(schema, lenient=lenient):
            raise InvalidArgument(
                f"{MANIFEST}: {where} is not a JSON Schema: {fault}.",
                "A type is string, integer, number, boolean, array or object.",
            )


def _type_of(field: object) -> object:
    return field.get("type") if isinstance(field, dict) else None
