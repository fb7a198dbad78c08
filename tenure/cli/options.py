"""Parsers of option values that several commands share."""

import json
from typing import Any

import click


def amounts(
    context: click.Context, parameter: click.Parameter, words: tuple[str, ...]
) -> dict[str, float] | None:
    """Parses budgets and costs, each typed as `NAME=AMOUNT`."""
    found: dict[str, float] = {}
    for word in words:
        name, _, number = word.rpartition("=")
        try:
            amount = int(number) if number.isdecimal() else float(number)
        except ValueError:
            name = ""
        if not name or name in found:
            raise click.BadParameter(f"{word!r:.80}. Give each name once, as in usd=2.50.")
        found[name] = amount
    return found or None


def json_value(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError):
        hint = "It is not JSON. Text needs its quotes, as in '\"R-17\"'."
        raise click.BadParameter(hint) from None
