"""An option's value, typed as JSON."""

from __future__ import annotations

import json
from typing import Any

import click


def json_value(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError):
        hint = "It is not JSON. Text needs its quotes, as in '\"R-17\"'."
        raise click.BadParameter(hint) from None
