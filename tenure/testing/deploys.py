"""`tenure check`, for a test."""

from __future__ import annotations

from os import PathLike
from pathlib import Path
from typing import Any

from tenure.host import check as checking
from tenure.host.apps import App
from tenure.host.check import TurnCheck
from tenure.host.settings import load_settings

_LISTED_MAX = 20


async def check(
    app: App | str,
    *,
    export: str | PathLike[str] | None = None,
    strict: bool = False,
    **settings: Any,
) -> list[TurnCheck]:
    """Replays the unfinished turns of an `export`, or of the `home` or `store`, against the app.

    It raises `AssertionError` if one does not fit, or with `strict` cannot be checked to its end.
    """
    source = None if export is None else Path(export)
    turns = await checking.check(app, load_settings(settings), source)
    refused = ("misfit", "unknown") if strict else ("misfit",)
    if failed := [turn for turn in turns if turn.verdict in refused]:
        heading = f"{len(failed)} of {len(turns)} unfinished turns fail the check."
        raise AssertionError("\n".join([heading, *map(str, failed[:_LISTED_MAX])]))
    return turns
