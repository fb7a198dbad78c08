"""The protocol's methods. A minor version may add methods, optional parameters and fields.

Most methods of a session come from the command table. Those that are written out here concern the
connection or the host, send notifications, or can make a session.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, get_type_hints
from uuid import uuid4

from pydantic import Field

from tenure.api.service import PAGE_MAX, SCHEDULES_PAGE_MAX, submit
from tenure.journal.reading import place_of
from tenure.kernel import commands as c
from tenure.kernel.command_table import COMMANDS, TABLE, MethodSpec
from tenure.kernel.errors import Conflict, UnsupportedCapability
from tenure.kernel.events import Json, Payload
from tenure.kernel.results import (
    Deletion,
    LimitUse,
    Missed,
    Pending,
    Receipt,
    Schedule,
    SessionInfo,
    Snapshot,
    TenantInfo,
)
from tenure.ports.store import AuditQuery, SessionQuery
from tenure.protocol import frames, tenant_tree
from tenure.protocol.notifications import Envelope, Subscription
from tenure.protocol.registry import METHODS as METHODS
from tenure.protocol.registry import method, method_for
from tenure.protocol.request import RpcCall
from tenure.supervision.actor import Node
from tenure.values.checks import name
from tenure.values.files import File

F = TypeVar("F", bound=Callable[..., Any])
Count: TypeAlias = Annotated[int, Field(ge=0, lt=10**18)]

# ---- The connection ----


@dataclass
class Welcome:
    protocol_version: str
    capabilities: dict[str, bool]
    methods: list[str]
    frame_max_bytes: int
    tenant: str
    role: str
    name: str
    session_id: str | None
    all_tenants: bool
    staff: bool = True
    running: bool = True
    """False if no host runs, and the answers come from what a stopped home has stored."""


@method("initialize", "reader", "session", end_users=True)
async def initialize(
    call: RpcCall,
    protocol_version: str,
    capabilities: Payload | None = None,
    tenant: str | None = None,
    client_info: Payload | None = None,
) -> Welcome:
    """Comes first. The answer has the version and capabilities that both sides support."""
    major, minor = frames.VERSION.split(".")
    theirs = re.fullmatch(r"([0-9]{1,9})\.([0-9]{1,9})", protocol_version)
    if not theirs or theirs[1] != major:
        raise UnsupportedCapability(
            f"This host speaks protocol {frames.VERSION}, and not {protocol_version!r:.40}.",
            f"Use a client for {major}.x, or a release of Tenure that matches this client.",
        )
    grant, batches = call.grant, (capabilities or {}).get("batches") is True
    said = (client_info or {}).get("user")
    user = name(said, "clientInfo.user") if said and grant.all_tenants else None
    shared = f"{major}.{min(int(minor), int(theirs[2]))}"
    call.connection.initialize(call, shared, tenant, user, batches)
    return Welcome(
        shared,
        {"batches": batches},
        list(METHODS),
        call.context.limits.frame_max_bytes,
        call.tenant,
        grant.role,
        grant.name,
        grant.session,
        grant.all_tenants,
        bool(grant.staff),
        call.context.running,
    )


@method("cancel", "reader", "session", end_users=True)
async def cancel(call: RpcCall, id: str | int | float) -> None:
    """Ends a subscription, or stops waiting for the call with this id. It cancels no turn."""
    call.connection.cancel(id)


# ---- The command table ----


def _declare(spec: MethodSpec) -> None:
    """Declares a row's method, which takes `sessionId` and then the fields of its command."""

    async def serve(call: RpcCall, /, session_id: str, **fields: Any) -> Any:
        return await submit(call.service, session_id, spec.command(**fields), call.request)

    *leading, _ = inspect.signature(serve, eval_str=True).parameters.values()
    parameters = [*leading, *inspect.signature(spec.command).parameters.values()]
    signature = inspect.Signature(parameters, return_annotation=spec.returns)
    serve.__signature__, serve.__doc__ = signature, spec.doc  # type: ignore[attr-defined]
    method_for(spec.command)(serve)


for _spec in TABLE.values():
    if _spec.wire_name and not _spec.creates and _spec.command is not c.Rewind:
        _declare(_spec)

# ---- Inputs ----


@dataclass
class _Created:
    session_id: str


@method_for(c.Create)
async def create(
    call: RpcCall,
    session_id: str | None = None,
    agent: str | None = None,
    metadata: Json = None,
    budget: c.Amounts | None = None,
) -> _Created:
    """Makes a session now, rather than with its first input. Doing so twice is fine."""
    id = (call.request or uuid4().hex) if session_id is None else session_id
    command = call.grant.creation(c.Create(agent, metadata, budget))
    await call.service.command(id, command, call.request)
    return _Created(name(id, "A session's id"))


@method_for(c.Send)
async def send(
    call: RpcCall,
    session_id: str,
    content: Json,
    input_id: str | None = None,
    policy: str | None = None,
    coalesce_key: str | None = None,
    delay: int | float | None = None,
    budget: c.Amounts | None = None,
    priority: int = 0,
    as_answer: bool = False,
    client: Json = None,
    agent: str | None = None,
    metadata: Json = None,
    session_budget: c.Amounts | None = None,
) -> Receipt:
    """Answers once the input is committed or rejected. The last three are for a new session."""
    if budget is not None:  # A running turn's budget grows by that of each input that it reads.
        call.grant.require_staff_to_choose("budget")
    if priority:
        call.grant.require_staff_to_choose("priority")
    if client is not None:  # It can write any key of the state.
        call.grant.require_staff_to_choose("client")
    create = call.grant.creation(c.Create(agent, metadata, session_budget))
    command = c.Send(
        content, input_id, policy, coalesce_key, delay, budget, priority, as_answer, client, create
    )
    receipt: Receipt = await call.service.command(session_id, command, call.request)
    return receipt


@method("session.steer", "client", end_users=True)
async def steer(call: RpcCall, session_id: str, text: Json, input_id: str | None = None) -> Receipt:
    """Sends an input that the running turn may read. If it does not, the input runs next."""
    return await send.serve(call, session_id, text, input_id, "steer")


@method_for(c.Signal)
async def signal(
    call: RpcCall,
    session_id: str,
    name: str,
    value: Json = None,
    id: str | None = None,
    agent: str | None = None,
    metadata: Json = None,
    budget: c.Amounts | None = None,
) -> None:
    """Answers once the signal is committed. The last three are for a new session."""
    call.grant.require_signal(name)
    create = call.grant.creation(c.Create(agent, metadata, budget))
    await call.service.command(session_id, c.Signal(name, value, id, create), call.request)


# ---- Control ----


@method("tenant.delete", "operator", "host", resend=False)
async def delete_tenant(call: RpcCall, tenant: str) -> Deletion:
    """Erases all of a tenant's sessions for good, and revokes its stored tokens."""
    return await call.service.delete_tenant(tenant)


@method_for(c.Fork)
async def fork(
    call: RpcCall, session_id: str, new_id: str, after_turn: Count | None = None
) -> None:
    """Makes a session with this one's state and history as of a turn, the last by default."""
    await call.service.fork(session_id, new_id, after_turn, call.request)


@method_for(c.Rewind)
async def rewind(
    call: RpcCall, session_id: str, after_turn: Count, effects: Literal["refuse", "keep"] = "refuse"
) -> None:
    """Takes later turns out of the history. If they ran effects, it needs `effects` to be keep."""
    await call.service.rewind(session_id, after_turn, effects, call.request)


# ---- Files ----


@method("file.upload", "client", "session", end_users=True)
async def upload(
    call: RpcCall, session_id: str, data: str, media_type: str, name: str | None = None
) -> Payload:
    """Stores a file, given in base64, for a day. The answer is a part that stands for it."""
    part = {"data": data, "media_type": media_type, "name": name}
    return await call.service.upload(session_id, File.from_json(part))


@method("file.download", "reader", "session", end_users=True)
async def download(call: RpcCall, session_id: str, id: str) -> Payload:
    """The file with an id that an upload or the history has given, as a part with its `data`."""
    return await call.service.download(session_id, id)


# ---- Schedules ----


@method("schedule.set", "client", "tenant")
async def schedule(
    call: RpcCall,
    session_id: str,
    name: str,
    content: Json,
    cron: str | None = None,
    every: int | float | None = None,
    tz: str = "UTC",
    policy: str | None = None,
    missed: Missed = "latest",
    agent: str | None = None,
) -> Schedule:
    """Adds a schedule, or replaces the one of that name. `agent` is for a new session."""
    command = COMMANDS["set_schedule"](name, content, cron, every, tz, policy, missed)
    return await call.service.schedule(session_id, call.grant.creation(c.Create(agent)), command)


@method("schedule.list", "reader")
async def schedules(
    call: RpcCall,
    after_name: str = "",
    after_session: str = "",
    limit: Count = SCHEDULES_PAGE_MAX,
    name: str | None = None,
) -> list[Schedule]:
    """A page of schedules in order of name, or only the one of this `name`."""
    return await call.service.schedules((after_name, after_session), limit, name)


@method("schedule.remove", "client")
async def unschedule(call: RpcCall, name: str, if_schedule: Payload | None = None) -> bool:
    """Removes a schedule, and says whether there was one."""
    return await call.service.unschedule(name, if_schedule)


# ---- Watching ----


@method("pending.list", "reader", end_users=True)
async def pending(
    call: RpcCall,
    after_session: str = "",
    after_id: str = "",
    limit: Count = PAGE_MAX,
    after_requested_at: float | None = None,
    kind: Literal["approval", "question", "confirmation"] | None = None,
) -> list[Pending]:
    """A page of open approvals, questions and uncertain effects, oldest first."""
    after = after_requested_at, after_session, after_id
    if kind is None:
        return await call.service.pending(after, limit)
    found: list[Pending] = []
    limit = min(limit, PAGE_MAX)
    while len(found) < limit and (page := await call.service.pending(after, PAGE_MAX)):
        found += (each for each in page if each.kind == kind)
        after = place_of(page[-1])
    return found[:limit]


@method("audit.list", "reader")
async def audit(
    call: RpcCall,
    session: str | None = None,
    decision: str | None = None,
    text: str | None = None,
    since: float | None = None,
    until: float | None = None,
    after_time: float | None = None,
    after_session: str = "",
    after_seq: Count = 0,
    limit: Count = PAGE_MAX,
) -> list[Envelope]:
    """A page of the `broker.decided` events of all sessions that match, newest first."""
    after = None if after_time is None else (after_time, after_session, after_seq)
    query = AuditQuery(session, decision, text, since, until, after)
    return list(map(Envelope.of, await call.service.audit(query, limit)))


@method("audit.changes", "operator", "host")
async def changes(call: RpcCall, offset: Count = 0) -> list[Payload]:
    """A page of the changes to extensions, their grants and their rules, oldest first."""
    return (await call.context.operations.changes())[offset : offset + PAGE_MAX]


@method("session.attach", "reader", end_users=True)
async def attach(call: RpcCall, session_id: str) -> Snapshot:
    """A snapshot to go on from, with `session.resume` at its `lastSeq`."""
    found = await call.service.snapshot(session_id)
    if found.archived:
        raise Conflict(f"Session {session_id!r} is archived.", "Read it with session.events.")
    return found


@dataclass
class _Subscribed:
    subscription: frames.Id


@method("session.resume", "reader", end_users=True)
async def resume(
    call: RpcCall, session_id: str, from_seq: Count = 0, live: bool = True
) -> _Subscribed:
    """Subscribes to every event after `fromSeq` and, with `live`, to deltas and phases."""
    id = name(session_id, "A session's id")
    subscription = Subscription(call.service, id, from_seq, live, call.notify)
    await subscription.check()
    call.subscription = subscription
    return _Subscribed(call.id)


@method("session.stream", "reader", end_users=True)
async def stream(call: RpcCall, session_id: str, input_id: str) -> None:
    """Sends the text of the input's turn as deltas, from its start, and answers at its end."""
    subscription = Subscription(
        call.service, name(session_id, "A session's id"), 0, True, call.notify
    )
    async with aclosing(call.service.stream(session_id, input_id)) as deltas:
        async for delta in deltas:
            await subscription.send(delta)


@method("session.events", "reader", end_users=True)
async def events(call: RpcCall, session_id: str, from_seq: Count = 0) -> list[Envelope]:
    """A page of the events after `fromSeq`. It is empty at the tail."""
    return [Envelope.of(event) for event in await call.service.events(session_id, from_seq)]


def _taking_query(up_to: str) -> Callable[[F], F]:
    """Gives a method the fields of `SessionQuery`, `up_to` this one, in place of its `**query`."""
    names = SessionQuery._fields[: SessionQuery._fields.index(up_to) + 1]
    fields, types = inspect.signature(SessionQuery).parameters, get_type_hints(SessionQuery)
    taken = [fields[each].replace(annotation=types[each]) for each in names]

    def declare(serve: F) -> F:
        signature = inspect.signature(serve, eval_str=True)
        call, *own, _ = signature.parameters.values()
        serve.__signature__ = signature.replace(parameters=[call, *taken, *own])  # type: ignore[attr-defined]
        return serve

    return declare


@method("session.list", "reader", end_users=True)
@_taking_query(up_to="after_updated_at")
async def sessions(call: RpcCall, /, limit: Count = PAGE_MAX, **query: Any) -> list[SessionInfo]:
    """A page of the sessions that match, in `order` of `id` or most `recent` first."""
    sender = call.grant.lists_only_for()
    return await call.service.sessions(SessionQuery(**query, sender=sender), limit)


@method("session.count", "reader", end_users=True)
@_taking_query(up_to="top_level")
async def count_sessions(call: RpcCall, /, **query: Any) -> int:
    """How many sessions match."""
    sender = call.grant.lists_only_for()
    return await call.service.count_sessions(SessionQuery(**query, sender=sender))


@method("appVersion.list", "reader")
async def app_versions(call: RpcCall) -> dict[str, int]:
    """How many unfinished turns each version of the app began."""
    return await call.service.app_versions()


@method("tenant.totals", "reader")
async def totals(call: RpcCall) -> TenantInfo:
    """How many of the tenant's sessions are running, paused and failed, and how much waits."""
    return await call.service.totals()


@method("tenant.list", "reader", "host")
async def tenants(
    call: RpcCall, after: str = "", limit: Count = PAGE_MAX, waiting: bool = False
) -> list[TenantInfo]:
    """A page of tenants' totals, in order of name. With `waiting`, only where something waits."""
    return await call.service.tenants(after, limit, waiting)


# ---- The host ----


@method("supervision.tree", "reader")
async def tree(call: RpcCall, limit: Count | None = None, path: str | None = None) -> Node:
    """The live tree, with at most `limit` children to a branch. A tenant sees only its branch."""
    if call.grant.all_tenants:
        return await call.service.tree(limit, path)
    return await tenant_tree.of_tenant(call.service, call.tenant, limit, path)


@method("supervision.kill", "operator")
async def kill(call: RpcCall, path: str, incarnation: str | None = None) -> None:
    """Ends an actor, which its supervisor restarts. A tenant may kill only in its branch."""
    if tenant_tree.tenant_at(path) != call.tenant:
        call.grant.require(kill.name, "operator", "host")
    kills, this = call.context.kills, (call.tenant, call.request or uuid4().hex)
    if this not in kills:
        kills.append(this)
        try:
            await call.service.kill(path, incarnation)
        except Exception:
            kills.remove(this)
            raise


@method("limits.list", "reader", "host")
async def limits(call: RpcCall) -> list[LimitUse]:
    """Each shared limit's use over all hosts, and the calls that have waited longest."""
    return await call.service.limits()


@method("workers.reload", "operator", "host")
async def reload(call: RpcCall) -> str:
    """Switches to new workers on the code as it is on disk. The answer is its version."""
    return await call.service.reload()


@method("diagnostics.get", "operator", "host")
async def diagnostics(call: RpcCall) -> Payload:
    """The host's plan, capabilities, store, last recovery and queue levels."""
    return await call.service.diagnostics()


@method("diagnostics.export", "operator", "host")
async def bundle(call: RpcCall) -> Payload:
    """The diagnostics bundle, which holds no secrets and no users' text."""
    return await call.context.operations.bundle()


@method("diagnostics.smoke", "operator", "host")
async def smoke(call: RpcCall) -> Payload:
    """Runs the smoke probes, if `probe_smoke` is on."""
    return (await call.context.operations.readiness(True))[1]
