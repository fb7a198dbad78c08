"""Reads and checks a person's answer by the JSON Schema of its question."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from typing import Any

from pydantic_core import SchemaValidator, ValidationError

from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Json, Payload
from tenure.kernel.results import takes_text

_PYDANTIC_TYPES: dict[str, Any] = {
    "date": "date",
    "date-time": "datetime",
    "duration": "timedelta",
    "time": "time",
    "uuid": "uuid",
}
"""The formats that are checked. pydantic does that, since it is what will read them."""
_WORDS = {"y": True, "yes": True, "n": False, "no": False}
_SIMPLE = {
    "boolean": "yes or no",
    "integer": "a whole number",
    "number": "a number",
    "string": "text",
    "null": "null",
}


def _has_format(validator: SchemaValidator, value: object) -> bool:
    if isinstance(value, str):
        validator.validate_python(value)
    return True


@cache
def _formats() -> Any:
    from jsonschema import FormatChecker

    checker = FormatChecker(())
    for name, kind in _PYDANTIC_TYPES.items():
        checker.checks(name, ValidationError)(partial(_has_format, SchemaValidator({"type": kind})))
    return checker


def checked(value: Json, schema: Payload) -> Json:
    """The value, if it fits. A pattern or a `$ref` that cannot be used is left to the agent."""
    from jsonschema import Draft202012Validator  # It is slow to import, and few commands need it.
    from jsonschema.exceptions import best_match
    from jsonschema.validators import validator_for
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    # With an empty registry, no `$ref` is fetched from the network.
    dialect = validator_for(schema, Draft202012Validator)
    validator = dialect(schema, registry=Registry(), format_checker=_formats())
    try:
        error = best_match(islice(validator.iter_errors(value), 1))
    except (re.error, Unresolvable, RecursionError):
        return value
    if error is None:
        return value
    where = ".".join(map(str, error.absolute_path)) or "value"
    raise InvalidArgument(
        f"The answer does not fit ({where:.200}: {error.message:.300}).",
        "The question is still open. Its schema says what it takes.",
    )


def from_text(text: str, schema: Payload) -> Json:
    """What a person means by text that they have typed: the text, its JSON, or yes or no.

    It is the first of these that fits. If none does, it is the one that gets the clearest refusal.
    """
    if takes_text(schema):
        return text
    readings: list[Json] = [text]
    with suppress(ValueError, RecursionError):
        readings.insert(0, json.loads(text))
    if (word := text.strip().lower()) in _WORDS:
        readings.append(_WORDS[word])
    for reading in readings:
        with suppress(InvalidArgument):
            return checked(reading, schema)
    return readings[0]


def hint(schema: Payload) -> str:
    """Tells a person what to type. It is empty if any text will do."""
    if "enum" in schema:
        return f"Answer with one of: {', '.join(map(_typed, schema['enum']))}."
    if takes_text(schema):
        return f"Answer with a {schema['format']}." if "format" in schema else ""
    choices = schema.get("anyOf", [schema])
    kinds = [str(isinstance(each, dict) and each.get("type")) for each in choices]
    if kinds == ["number", "string"]:  # A `Decimal`.
        kinds.pop()
    if kinds and all(kind in _SIMPLE for kind in kinds):
        return f"Answer with {', or '.join(_SIMPLE[kind] for kind in kinds)}."
    return f"Answer with JSON that fits this schema: {_typed(schema)}."


def _typed(value: Json) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
