"""`tenure audit`: what the broker decided."""

from __future__ import annotations

import time
from datetime import datetime

import click

from tenure.api.runtime import Runtime
from tenure.cli.options import with_runtime
from tenure.cli.output import json_option, print_json, print_table
from tenure.extensions.broker.audit import audit_records

_COLUMNS = ("decision", "subject", "operation", "command", "resource", "stage", "reason")


@click.command()
@click.option("--session", "session_id", help="Only this session's records.")
@click.option(
    "--decision",
    type=click.Choice(["allow", "deny", "undecided", "login_required"], case_sensitive=False),
)
@click.option("--last", type=click.FloatRange(0), metavar="SECONDS", help="Only recent records.")
@json_option
@with_runtime
async def audit(
    runtime: Runtime,
    session_id: str | None,
    decision: str | None,
    last: float | None,
    as_json: bool,
) -> None:
    """List the broker's decisions, oldest first."""
    since = 0 if last is None else time.time() - last
    records = await audit_records(runtime, session_id=session_id, since=since)
    records = [record for record in records if decision in (None, record["decision"])]
    if as_json:
        for record in records:
            print_json(record)
        return
    rows = (
        [f"{datetime.fromtimestamp(record['time']):%Y-%m-%d %H:%M:%S}"]
        + [record[name] or "-" for name in _COLUMNS]
        for record in records
    )
    print_table(["TIME", *map(str.upper, _COLUMNS)], rows)
