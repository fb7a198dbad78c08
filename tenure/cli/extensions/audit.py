"""`tenure audit`: every session's `broker.decided` events and the access log, as one list."""

from __future__ import annotations

import time
from contextlib import suppress
from datetime import datetime

import click

from tenure.api.runtime import Runtime
from tenure.cli.extensions.options import grants_at, home_of
from tenure.cli.options import one_of, with_runtime
from tenure.cli.output import echo, json_option, print_json, print_table, wants_json
from tenure.kernel.errors import NotFound, PermissionDenied
from tenure.kernel.events import BrokerDecided, Event, Payload
from tenure.protocol.client.service import RemoteService
from tenure.values.validation import DECISIONS

_COLUMNS = ("decision", "subject", "operation", "command", "resource", "stage", "reason")


@click.command()
@click.option("--session", "session_id", help="Only this session's records.")
@click.option("--decision", type=one_of(DECISIONS))
@click.option("--last", type=click.FloatRange(0), metavar="SECONDS", help="Only recent records.")
@json_option
@with_runtime
async def audit(
    runtime: Runtime, session_id: str | None, decision: str | None, last: float | None
) -> None:
    """List the broker's decisions, and the changes to extensions and their rules, oldest first."""
    since = 0 if last is None else max(0, time.time() - last)
    events = await _decisions(runtime, session_id, decision, since)
    records: list[Payload] = [
        event.payload | {"time": event.time, "session": event.session_id, "seq": event.seq}
        for event in sorted(events, key=lambda event: (event.time, event.session_id, event.seq))
        if decision in (None, event.payload["decision"])
    ]
    if not (session_id or decision):
        records += (_as_record(each) for each in await _changes(runtime) if each["time"] >= since)
        records.sort(key=lambda record: record["time"])
    if wants_json():
        for record in records:
            print_json(record)
        return
    rows = (
        [f"{datetime.fromtimestamp(record['time']):%Y-%m-%d %H:%M:%S}"]
        + [record[name] or "-" for name in _COLUMNS]
        for record in records
    )
    print_table(["TIME", *map(str.upper, _COLUMNS)], rows)


async def _changes(runtime: Runtime) -> list[Payload]:
    """The access log. It is the whole store's, so it is no part of one tenant's trail."""
    given = click.get_current_context().params
    if given["tenant"]:
        return []
    if not isinstance(runtime.service, RemoteService):
        return grants_at(home_of(given["home"]), read_only=True).changes()
    try:
        return await runtime.service.changes()
    except PermissionDenied:
        echo("Changes are left out: they need an operator's token for all tenants.", err=True)
        return []


def _as_record(change: Payload) -> Payload:
    """A change to the extensions, with the fields of a decision. Its stage is `change`."""
    said = {"subject": change["by"], "operation": change["change"], "command": change["name"]}
    known = {"reason": change["detail"], "time": change["time"], "home": change["home"]}
    return dict.fromkeys(_COLUMNS) | {"stage": "change"} | said | known


async def _decisions(
    runtime: Runtime, session_id: str | None, decision: str | None, since: float
) -> list[Event]:
    """A running host has an index of them. Without one the logs are read, which writes nothing."""
    if session_id is not None:
        ids = [(await runtime.session(session_id).snapshot()).session_id]
    elif isinstance(runtime.service, RemoteService):
        return await runtime.audit(decision=decision, since=since)
    else:
        sessions = await runtime.sessions(archived=True)
        ids = [session.id for session in sessions if session.updated_at >= since]
    found = []
    for id in ids:
        with suppress(NotFound):  # deleted since it was listed
            async for event in runtime.session(id).events():
                if event.type == BrokerDecided.TYPE and event.time >= since:
                    found.append(event)
    return found
