"""`tenure limits`: how much of each shared limit is in use, and who waits."""

from __future__ import annotations

import click

from tenure.api.runtime import Runtime
from tenure.cli.blockers import NO_HOST, has_no_host
from tenure.cli.describe import duration
from tenure.cli.options import with_runtime
from tenure.cli.output import json_option, print_json, print_table, wants_json
from tenure.kernel.results import LimitUse


@click.command()
@json_option
@with_runtime
async def limits(runtime: Runtime) -> None:
    """Show each shared limit's use over all hosts, and the calls that have waited longest."""
    found = await runtime.limits()
    if has_no_host(runtime):
        click.echo(NO_HOST.format(what="limits"), err=True)
    elif not (found or wants_json()):
        click.echo("No host has the setting `limits`, so no limit is in use.")
    if wants_json():
        return print_json(found)
    if not found:
        return None
    print_table(("LIMIT", "IN USE", "LAST MINUTE", "WAITING", "RETRY-AFTER"), map(_row, found))
    waiters = [
        (use.name, each.tenant, each.session_id, each.priority, duration(each.seconds))
        for use in found
        for each in use.waiters
    ]
    if waiters:
        click.echo()
        print_table(("LIMIT", "TENANT", "SESSION", "PRIORITY", "WAITED"), waiters)
    return None


def _row(use: LimitUse) -> tuple[object, ...]:
    return (
        use.name,
        f"{use.in_use} of {use.concurrency}" if use.concurrency else use.in_use,
        f"{use.last_minute} of {use.per_minute}" if use.per_minute else "-",
        use.waiting,
        duration(use.held_for) if use.held_for else "-",
    )
