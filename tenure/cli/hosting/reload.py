"""`tenure reload`: has a host's workers take up the code as it is on disk."""

from __future__ import annotations

import click

from tenure.api.runtime import Runtime
from tenure.cli.blockers import has_no_host
from tenure.cli.options import with_runtime
from tenure.cli.output import json_option, say
from tenure.kernel.errors import NotFound


@click.command()
@json_option
@with_runtime
async def reload(runtime: Runtime) -> None:
    """Start workers on the new code, and switch to them once they are ready.

    Running turns end on the old code, and no connection drops. If the new workers cannot start,
    the old ones stay.
    """
    if has_no_host(runtime):
        raise NotFound(
            "No host is listening on this home.",
            "Start one with `tenure serve APP --workers N`, or name one with --home or --url.",
        )
    version = await runtime.reload()
    say(f"The workers run version {version}.", {"app_version": version})
