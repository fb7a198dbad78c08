"""`tenure check`: whether an app fits the turns that are unfinished."""

from __future__ import annotations

import asyncio
import sys
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path

import click

from tenure.cli.describe import one_line
from tenure.cli.options import FILE, home_option
from tenure.cli.output import echo, json_option, print_json, wants_json
from tenure.host import check as checking
from tenure.host.settings import load_settings
from tenure.kernel.errors import CannotStart, TenureError

_HEADINGS = {"misfit": "These do not fit:", "unknown": "These cannot be checked to their end:"}


@click.command()
@click.argument("app")
@home_option
@click.option("--export", type=FILE, help="Check the turns in this export, and read no store.")
@click.option("--strict", is_flag=True, help="Also exit 1 for a turn that cannot be checked.")
@json_option
def check(app: str, home: Path | None, export: Path | None, strict: bool) -> None:
    """Replay every unfinished turn against APP, and list the misfits.

    It runs no step or effect and writes nothing, so a host may be running. It exits 1 if a turn
    would not fit.
    """
    with redirect_stdout(sys.stderr):  # The app may print.
        try:
            turns = asyncio.run(checking.check(app, load_settings({"home": home}), export))
        except TenureError as error:  # The status 1 must mean only that a turn does not fit.
            raise CannotStart(error.message, error.suggestion) from None
    counts = Counter(turn.verdict for turn in turns)
    if wants_json():
        print_json(turns)
    else:
        for verdict, heading in _HEADINGS.items():
            if lines := [f"  {one_line(str(turn))}" for turn in turns if turn.verdict == verdict]:
                echo("\n".join([heading, *lines, ""]))
        echo(
            f"Unfinished turns: {len(turns)}. Fit: {counts['fits']}. "
            f"Do not fit: {counts['misfit']}. Unknown: {counts['unknown']}."
        )
    sys.exit(int(bool(counts["misfit"] or (strict and counts["unknown"]))))
