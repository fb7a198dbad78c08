"""The protocol's methods. A minor version may add methods, optional parameters and fields."""

from __future__ import annotations

import re
from contextlib import aclosing
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeAlias
from uuid import uuid4

from pydantic import Field

from tenure.api.service import PAGE_MAX
from tenure.kernel import commands as c
from tenure.kernel.errors import Conflict, UnsupportedCapability
from tenure.kernel.events import Json, Payload
from tenure.kernel.results import Deletion, Pending, Receipt, Result, SessionInfo, Snapshot
from tenure.protocol import frames
from tenure.protocol.notifications import Envelope, Follower
from tenure.protocol.registry import METHODS as METHODS
from tenure.protocol.registry import Method, method
from tenure.protocol.server import tenant_tree
from tenure.protocol.server.request import RpcCall
from tenure.supervision.actor import Node
from tenure.values.checks import name

Amounts: TypeAlias = dict[str, int | float]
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


@method("initialize", "reader", "session")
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
    call.connection.begin(tenant, user, batches)
    return Welcome(
        f"{major}.{min(int(minor), int(theirs[2]))}",
        {"batches": batches},
        list(METHODS),
        call.gateway.bounds.frame_max_bytes,
        call.tenant,
        grant.role,
        grant.name,
        grant.session,
        grant.all_tenants,
        bool(grant.staff),
    )


@method("cancel", "reader", "session")
async def cancel(call: RpcCall, id: str | int | float) -> None:
    """Ends a subscription, or stops waiting for the call with this id. It cancels no turn."""
    call.connection.cancel(id)


# ---- Inputs ----


@dataclass
class _Created:
    session_id: str


@method("session.create", "client")
async def create(
    call: RpcCall,
    session_id: str | None = None,
    agent: str | None = None,
    metadata: Json = None,
    budget: Amounts | None = None,
) -> _Created:
    """Makes a session now, rather than with its first input. Doing so twice is fine."""
    id = (call.request or uuid4().hex) if session_id is None else session_id
    command = call.grant.creation(c.Create(agent, metadata, budget))
    await call.service.command(id, command, call.request)
    return _Created(name(id, "A session's id"))


@method("session.sendMessage", "client")
async def send(
    call: RpcCall,
    session_id: str,
    content: Json,
    input_id: str | None = None,
    policy: str | None = None,
    coalesce_key: str | None = None,
    delay: int | float | None = None,
    budget: Amounts | None = None,
    agent: str | None = None,
    metadata: Json = None,
    session_budget: Amounts | None = None,
) -> Receipt:
    """Answers once the input is committed or rejected. The last three are for a new session."""
    if budget is not None:  # A running turn's budget grows by that of each input that it reads.
        call.grant.require_staff_to_choose("budget")
    create = call.grant.creation(c.Create(agent, metadata, session_budget))
    command = c.Send(content, input_id, policy, coalesce_key, delay, budget, create)
    receipt: Receipt = await call.service.command(session_id, command, call.request)
    return receipt


@method("session.steer", "client")
async def steer(call: RpcCall, session_id: str, text: Json, input_id: str | None = None) -> Receipt:
    """Sends an input that the running turn may read. If it does not, the input runs next."""
    return await send.serve(call, session_id, text, input_id, "steer")


@method("session.withdraw", "client")
async def withdraw(call: RpcCall, session_id: str, input_id: str) -> None:
    """Drops a waiting input. It is `CONFLICT` if the agent has it already."""
    await call.service.command(session_id, c.Withdraw(input_id), call.request)


@method("session.result", "reader")
async def result(call: RpcCall, session_id: str, input_id: str) -> Result:
    """Waits for the input's outcome."""
    return await call.service.result(session_id, input_id)


# ---- Control ----


@method("session.interrupt", "client")
async def interrupt(call: RpcCall, session_id: str) -> bool:
    """Cancels the current turn, and says whether there was one."""
    return bool(await call.service.command(session_id, c.Control("interrupt"), call.request))


@method("session.pause", "client")
async def pause(call: RpcCall, session_id: str) -> None:
    """Holds the turn at its next recorded call, and starts no other."""
    await call.service.command(session_id, c.Control("pause"), call.request)


@method("session.resumeRun", "client")
async def resume_run(call: RpcCall, session_id: str) -> None:
    """Ends a pause."""
    await call.service.command(session_id, c.Control("resume"), call.request)


@method("session.retry", "client")
async def retry(call: RpcCall, session_id: str) -> Receipt:
    """Runs the failed turn again. What it had finished is not done a second time."""
    receipt: Receipt = await call.service.command(session_id, c.Control("retry"), call.request)
    return receipt


@method("session.close", "client")
async def close(call: RpcCall, session_id: str) -> None:
    """Drops waiting inputs, and completes the session once its turn has ended."""
    await call.service.command(session_id, c.Control("close"), call.request)


@method("session.archive", "client")
async def archive(call: RpcCall, session_id: str) -> None:
    """Hides a completed session from listings."""
    await call.service.command(session_id, c.Control("archive"), call.request)


@method("session.delete", "operator")
async def delete(call: RpcCall, session_id: str) -> Deletion:
    """Erases the session and its sub-agents for good. Its forks stay."""
    deletion: Deletion = await call.service.command(session_id, c.Control("delete"), call.request)
    return deletion


@method("tenant.delete", "operator", "host")
async def delete_tenant(call: RpcCall, tenant: str) -> Deletion:
    """Erases all of a tenant's sessions for good, and revokes its stored tokens."""
    return await call.service.delete_tenant(tenant)


CONTROLS: dict[str, Method[[str], Any]] = {
    "interrupt": interrupt,
    "pause": pause,
    "resume": resume_run,
    "retry": retry,
    "close": close,
    "archive": archive,
    "delete": delete,
}


@method("session.topUp", "operator")
async def top_up(call: RpcCall, session_id: str, amounts: Amounts) -> None:
    """Adds to the session's budget."""
    await call.service.command(session_id, c.TopUp(amounts), call.request)


@method("session.fork", "client", "tenant")
async def fork(
    call: RpcCall, session_id: str, new_id: str, after_turn: Count | None = None
) -> None:
    """Makes a session with this one's state and history as of a turn, the last by default."""
    await call.service.fork(session_id, new_id, after_turn, call.request)


@method("session.forks", "reader", "tenant")
async def forks(call: RpcCall, session_id: str) -> list[str]:
    """The ids of the session's forks, its sub-agents' forks, and the forks of those."""
    return await call.service.forks(session_id)


# ---- Decisions ----


@method("approval.respond", "client")
async def respond(
    call: RpcCall,
    session_id: str,
    id: str,
    decision: Literal["approve", "deny"],
    reason: str | None = None,
    arguments: Json = None,
) -> None:
    """Answers an approval. `arguments` changes a request that is `editable`."""
    answer = c.Answer(id, decision == "approve", reason, arguments)
    await call.service.command(session_id, answer, call.request)


@method("effect.resolve", "operator")
async def resolve(
    call: RpcCall,
    session_id: str,
    id: str,
    verdict: Literal["done", "retry", "fail"],
    result: Json = None,
    reason: str | None = None,
) -> None:
    """Settles an uncertain effect: it took place, it may run again, or it is to fail."""
    await call.service.command(session_id, c.Resolve(id, verdict, result, reason), call.request)


@method("pending.list", "reader")
async def pending(
    call: RpcCall, after_session: str = "", after_id: str = "", limit: Count = PAGE_MAX
) -> list[Pending]:
    """A page of open approvals and uncertain effects, in order of session and id."""
    return await call.service.pending((after_session, after_id), limit)


# ---- Watching ----


@method("session.snapshot", "reader")
async def snapshot(call: RpcCall, session_id: str) -> Snapshot:
    """The session as of `lastSeq`, archived or not."""
    return await call.service.snapshot(session_id)


@method("session.attach", "reader")
async def attach(call: RpcCall, session_id: str) -> Snapshot:
    """A snapshot to go on from, with `session.resume` at its `lastSeq`."""
    found = await call.service.snapshot(session_id)
    if found.archived:
        raise Conflict(f"Session {session_id!r} is archived.", "Read it with session.events.")
    return found


@dataclass
class _Subscribed:
    subscription: frames.Id


@method("session.resume", "reader")
async def resume(
    call: RpcCall, session_id: str, from_seq: Count = 0, live: bool = True
) -> _Subscribed:
    """Subscribes to every event after `fromSeq` and, with `live`, to deltas and phases."""
    id = name(session_id, "A session's id")
    follower = Follower(call.service, id, from_seq, live, call.notify)
    await follower.check()
    call.subscription = follower
    return _Subscribed(call.id)


@method("session.stream", "reader")
async def stream(call: RpcCall, session_id: str, input_id: str) -> None:
    """Sends the text of the input's turn as deltas, from its start, and answers at its end."""
    follower = Follower(call.service, name(session_id, "A session's id"), 0, True, call.notify)
    async with aclosing(call.service.stream(session_id, input_id)) as deltas:
        async for delta in deltas:
            await follower.pass_on(delta)


@method("session.events", "reader")
async def events(call: RpcCall, session_id: str, from_seq: Count = 0) -> list[Envelope]:
    """A page of the events after `fromSeq`. It is empty at the tail."""
    return [Envelope.of(event) for event in await call.service.events(session_id, from_seq)]


@method("session.list", "reader")
async def sessions(
    call: RpcCall,
    after: str = "",
    limit: Count = PAGE_MAX,
    state: str | None = None,
    archived: bool = False,
) -> list[SessionInfo]:
    """A page of sessions, in order of id."""
    return await call.service.sessions(after, limit, state, archived)


# ---- The host ----


@method("session.stack", "operator")
async def stack(call: RpcCall, session_id: str) -> list[str]:
    """Where the agent's code is just now, as the lines of a traceback."""
    return await call.service.stack(session_id)


@method("supervision.tree", "reader")
async def tree(call: RpcCall, limit: Count | None = None) -> Node:
    """The live tree, with at most `limit` children to a branch. A tenant sees only its branch."""
    if call.grant.all_tenants:
        return await call.service.tree(limit)
    return await tenant_tree.of_tenant(call.service, call.tenant, limit)


@method("supervision.kill", "operator")
async def kill(call: RpcCall, path: str) -> None:
    """Ends an actor, which its supervisor restarts. A tenant may kill only in its branch."""
    if tenant_tree.tenant_at(path) != call.tenant:
        call.grant.require(kill.name, "operator", "host")
    kills, this = call.gateway.kills, (call.tenant, call.request or uuid4().hex)
    if this not in kills:
        kills.append(this)
        try:
            await call.service.kill(path)
        except Exception:
            kills.remove(this)
            raise


@method("diagnostics.get", "operator", "host")
async def diagnostics(call: RpcCall) -> Payload:
    """The host's plan, capabilities, store, last recovery and queue levels."""
    return await call.service.diagnostics()


@method("diagnostics.export", "operator", "host")
async def bundle(call: RpcCall) -> Payload:
    """The diagnostics bundle, which holds no secrets and no users' text."""
    return await call.gateway.operations.bundle()


@method("diagnostics.smoke", "operator", "host")
async def smoke(call: RpcCall) -> Payload:
    """Runs the smoke probes, if `probe_smoke` is on."""
    return (await call.gateway.operations.readiness(True))[1]
