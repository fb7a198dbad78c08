"""Budgets and costs, as they are typed: `NAME=AMOUNT`."""

from __future__ import annotations

import click


def amounts(
    context: click.Context, parameter: click.Parameter, words: tuple[str, ...]
) -> dict[str, float] | None:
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
