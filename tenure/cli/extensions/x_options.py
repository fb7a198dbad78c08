"""Turns a manifest into click commands, so that parsing, help and completion run no code."""

import re
from collections.abc import Callable, Collection
from typing import Any

import click

from tenure.cli.output import json_option, plain
from tenure.extensions.schemas import from_text
from tenure.extensions.tools import Tool

HIDDEN_HOME = click.Option(["--home"], hidden=True, expose_value=False)
"""Lets `--home` stand anywhere. The `x` group has read its value already."""


def command_for(tool: Tool, run: Callable[[Tool, dict[str, Any]], None]) -> click.Command:
    aliases = ", ".join(tool.command.aliases)
    help = plain(tool.description) + (f"\n\nAlso called: {aliases}." if aliases else "")
    if tool.command.mode == "passthrough":
        return _Passthrough(
            tool.command_name, help=help, callback=lambda args: run(tool, {"args": args})
        )
    fields: dict[str, Any] = tool.parameters.get("properties", {})
    names = {f"field{number}": name for number, name in enumerate(fields)}
    required = tool.parameters.get("required", ())

    def call(**typed: Any) -> None:
        given = {names[key]: value for key, value in typed.items() if value not in (None, ())}
        run(tool, {name: _value(value, fields[name]) for name, value in given.items()})

    options: list[click.Parameter] = [
        _option(key, _flags(name, fields), fields[name], name in required)
        for key, name in names.items()
    ]
    if "home" not in fields:
        options.append(HIDDEN_HOME)
    command = click.Command(tool.command_name, help=help, params=options, callback=call)
    return command if "json" in fields else json_option(command)


class _Passthrough(click.Command):
    """A command that hands every word to its program, `--help` and `--` included."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.params["args"] = args
        return []


def _flags(name: str, names: Collection[str]) -> list[str]:
    """An input's options: its name with dashes, unless another has that too, and as it is."""

    def dashed(text: str) -> str:
        return "".join(c if c.isalnum() else "-" for c in text)

    exact = re.sub(r"[\s=/;]", "-", name) if name.isprintable() else dashed(name)
    is_shared = any(dashed(other) == dashed(name) for other in names if other != name)
    return [f"--{each}" for each in dict.fromkeys([exact] if is_shared else [dashed(name), exact])]


def _option(key: str, flags: list[str], field: Any, required: bool) -> click.Option:
    field = field if isinstance(field, dict) else {}
    kind, choices = field.get("type"), field.get("enum")
    help = plain(str(field.get("description", "")))
    if "default" in field:
        help += plain(f"  [default: {field['default']}]")
    if kind == "boolean":
        return click.Option(
            [*(f"{flag}/--no-{flag[2:]}" for flag in flags), key], default=None, help=help
        )
    are_words = choices and all(isinstance(c, str) and c.isprintable() for c in choices)
    return click.Option(
        [*flags, key],
        type=_choice(choices) if choices and are_words else str,
        metavar=None if are_words else _METAVARS.get(str(kind), "JSON"),
        multiple=kind == "array",
        required=required,
        help=f"{help} Give it once for each item.".strip() if kind == "array" else help,
    )


def _choice(words: list[str]) -> click.Choice[str]:
    """A choice that ignores case, unless case is all that tells two of the words apart."""
    return click.Choice(words, case_sensitive=len(set(map(str.casefold, words))) < len(words))


_METAVARS = {"string": "TEXT", "integer": "INTEGER", "number": "NUMBER", "array": "ITEM"}


def _value(typed: bool | str | tuple[str, ...], field: Any) -> Any:
    if isinstance(typed, tuple):
        return [from_text(item, field.get("items")) for item in typed]
    return typed if isinstance(typed, bool) else from_text(typed, field)
