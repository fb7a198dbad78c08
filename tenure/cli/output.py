"""Prints JSON for programs, and text that is safe for terminals."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

import click
from pydantic_core import to_json

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def _note_json(context: click.Context, option: click.Parameter, given: bool) -> None:
    if given:
        context.meta["json"] = True


json_option = click.option(
    "--json", is_flag=True, expose_value=False, callback=_note_json, help="Print JSON."
)


def wants_json() -> bool:
    """Whether the running command, or a group above it, was given `--json`."""
    return "json" in click.get_current_context().meta


def plain(text: str) -> str:
    """Escapes the control characters that a terminal would act on."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def echo(text: str, *, err: bool = False) -> None:
    """Prints a line that may hold users' text."""
    click.echo(plain(text), err=err)


def json_line(value: object) -> str:
    """One line of JSON. C1, bidirectional controls and line separators are escaped too."""
    return _CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", to_json(value).decode())


def print_json(value: object) -> None:
    click.echo(json_line(value).encode())


def say(sentence: str, value: object) -> None:
    """Prints what a command has done: `sentence` for a person, or `value` for a program."""
    if wants_json():
        print_json(value)
    else:
        echo(sentence)


def tabulate(headings: Sequence[str], rows: Iterable[Sequence[object]], value: object) -> None:
    """Prints a listing: a table for a person, or `value` for a program."""
    if wants_json():
        print_json(value)
    else:
        print_table(headings, rows)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints aligned columns. None is cut short, so that an id can always be copied."""
    lines = [list(headings), *([plain(str(c)).replace("\n", r"\n") for c in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        click.echo("  ".join(map(str.ljust, line, widths)).rstrip())
