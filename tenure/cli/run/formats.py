"""The two formats of a piped run: lines of text, and lines of JSON."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from typing import Any

from tenure.cli.output import json_line, plain
from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Json
from tenure.kernel.results import PolicyChoice
from tenure.values import checks

_KEYS = ("session", "content", "input_id", "policy")
_SHAPE = 'Write one object a line, such as {"session": "s1", "content": "Hello"}.'


@dataclass(slots=True)
class InputLine:
    """A parsed line of piped input. `size` is its length in characters."""

    number: int
    size: int
    session: str
    content: Json
    input_id: str = ""
    policy: PolicyChoice | None = None


class TextLines:
    """Each line is one message for `session`, and each output is printed as text."""

    def __init__(self, session: str, sink: int) -> None:
        self._session, self._to_terminal = session, os.isatty(sink)

    def read(self, number: int, text: str) -> InputLine:
        return InputLine(number, len(text), self._session, text.removesuffix("\n"))

    def write(self, line: InputLine, outcome: str, output: Json, error: str | None) -> str:
        if outcome != "succeeded":
            return ""
        if output is not None and not isinstance(output, str):
            return json_line(output) + "\n"
        text = (output or "").removesuffix("\n") + "\n"
        return plain(text) if self._to_terminal else text


class JsonLines:
    """Each line, in and out, is a JSON object that names its session."""

    def __init__(self, default_session: str | None) -> None:
        self._default_session = default_session

    def read(self, number: int, text: str) -> InputLine:
        fields = _object_in(text)
        if unknown := [key for key in fields if key not in _KEYS]:
            raise InvalidArgument(
                f"There is no key {unknown[0]!r:.80}.",
                f"The keys are {', '.join(_KEYS)}. Put your own data inside content.",
            )
        if "content" not in fields:
            raise InvalidArgument("It has no content.", _SHAPE)
        session = _id(fields, "session") or self._default_session
        if session is None:
            raise InvalidArgument("It has no session.", "Add one, or give --session.")
        input_id = _id(fields, "input_id") or ""
        return InputLine(
            number, len(text), session, fields["content"], input_id, fields.get("policy")
        )

    def write(self, line: InputLine, outcome: str, output: Json, error: str | None) -> str:
        fields = {"session": line.session, "input_id": line.input_id, "outcome": outcome}
        return json_line(fields | {"output": output} | ({"error": error} if error else {})) + "\n"


def _object_in(text: str) -> dict[str, Any]:
    try:
        # A byte order mark turns up in mid-stream when files are joined with `cat`.
        fields = json.loads(text.removeprefix("\ufeff"))
    except json.JSONDecodeError as error:
        problem = f"It is not JSON ({error.msg.removesuffix(' at')} at column {error.pos + 1})."
        raise InvalidArgument(problem, _SHAPE) from None
    except (RecursionError, ValueError):
        raise InvalidArgument(
            "It is nested too deeply, or holds too long a number.", "Send such data as a string."
        ) from None
    if not isinstance(fields, dict):
        raise InvalidArgument("It is not a JSON object.", _SHAPE)
    return fields


def _id(fields: dict[str, Any], key: str) -> str | None:
    value = fields.get(key)
    return checks.optional_name(str(value) if type(value) is int else value, key)
