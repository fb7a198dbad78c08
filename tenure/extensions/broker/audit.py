"""The audit trail is the `broker.decided` events of every session, read as one list."""

from contextlib import suppress
from typing import Any

from tenure.api.runtime import Runtime
from tenure.kernel.errors import NotFound
from tenure.kernel.events import BrokerDecided


async def audit_records(
    runtime: Runtime, *, session_id: str | None = None, since: float = 0
) -> list[dict[str, Any]]:
    """Each decision's payload with its `time`, `session` and `seq`, oldest first."""
    if session_id is None:
        sessions = await runtime.sessions(archived=True)
        ids = [session.id for session in sessions if session.updated_at >= since]
    else:
        ids = [(await runtime.session(session_id).snapshot()).session_id]
    records = []
    for id in ids:
        with suppress(NotFound):  # deleted since it was listed
            async for event in runtime.session(id).events():
                if event.type == BrokerDecided.TYPE and event.time >= since:
                    records.append(
                        event.payload | {"time": event.time, "session": id, "seq": event.seq}
                    )
    return sorted(records, key=lambda record: (record["time"], record["session"], record["seq"]))
