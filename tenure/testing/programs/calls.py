"""The nodes that make recorded calls."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from contextlib import suppress

from tenure import ChildFailed, Conflict, NotDone
from tenure.kernel.events import Json
from tenure.testing.programs.generator import FOREVER, NAMES
from tenure.testing.programs.jobs import as_passed, job_at
from tenure.testing.programs.run import AGENT, LIMIT, _Scope, content
from tenure.testing.programs.tree import AstNode

PLANNED_ERRORS = (ConnectionError, NotDone)


async def call(scope: _Scope, node: AstNode) -> None:
    """A step or an effect. With `tries`, it is in a loop of the agent's own that handles errors."""
    for _ in range(node.options.get("tries", 0)):
        with suppress(*PLANNED_ERRORS):
            return await _call_once(scope, node)
    if "tries" not in node.options:
        await _call_once(scope, node)
    return None


async def _call_once(scope: _Scope, node: AstNode) -> None:
    run, options = scope.run, node.options
    name, passed = options.get("name", NAMES[0]), as_passed(scope, node)
    key = f"{run.program}:{node.place}" if options.get("keyed") else None
    # A call that waits for others while it holds a share could use the limit up for good.
    limit = LIMIT if run.limited and options.get("limited") and not node.body else None
    if limit:
        run.note("throttled", place=node.place)
    if node.kind == "step":
        if retries := options.get("retries", 0):
            run.note("may retry", place=node.place, inside=[each.place for each in node.walk()])
        pending = run.turn.step(name, passed[0], *passed[1:], key=key, retries=retries, limit=limit)
    else:
        reconcile = job_at(scope, node).look_up if options.get("reconcile") else None
        idempotent = bool(options.get("idempotent"))
        pending = run.turn.effect(
            name, *passed, key=key, idempotent=idempotent, reconcile=reconcile, limit=limit
        )
    try:
        _, *tallies = await _noted(scope, node, pending)
        scope.counted.extend(tallies)
    except Conflict:
        if not any(each.options.get("writes") == "assign" for each in node.walk()):
            raise
        scope.decide(node, "conflict")


async def child(scope: _Scope, node: AstNode) -> None:
    run = scope.run
    program = f"{run.program}:{node.place}"
    tree = node._replace(kind="program", options=run.tree.options)
    key = program if node.options.get("keyed") else None
    await _noted(scope, node, run.turn.child(AGENT, content(program, tree), key=key))


async def sleep(scope: _Scope, node: AstNode) -> None:
    async def slept() -> Json:
        await scope.run.turn.sleep(node.options["seconds"])
        return [node.place]

    await _noted(scope, node, slept())


async def receive(scope: _Scope, node: AstNode) -> None:
    """The signal's name and its value are both of this place alone."""
    turn, name = scope.run.turn, signal_name(scope.run.program, node)

    async def received() -> Json:
        if not (patience := node.options["patience"]):
            await turn.signal(turn.session_id, name, node.place)
        try:
            return [await turn.receive(name, timeout=patience)]
        except TimeoutError:
            return [node.place, None]

    await _noted(scope, node, received())


def signal_name(program: str, node: AstNode) -> str:
    return f"{program}:{node.place}"


async def approval(scope: _Scope, node: AstNode) -> None:
    if await _approved(scope, node):
        await scope.play(node.body)


async def _approved(scope: _Scope, node: AstNode, **shown: Json) -> bool:
    """Asks for approval. The preview says how to answer, unless the node is `unnamed`."""
    run, options = scope.run, node.options
    preview = {"program": run.program}
    if not options.get("unnamed"):
        preview |= {"place": node.place, "says": options["says"], **shown}

    async def decision() -> Json:
        found = await run.turn.approve(options.get("name", NAMES[0]), preview=preview)
        if options.get("unnamed"):
            return [node.place, found.approved, found.reason]
        return [found.reason, found.approved]

    return bool((await _noted(scope, node, decision()))[1])


async def block_if_stuck(scope: _Scope, node: AstNode) -> None:
    """Waits until the agent gives up, if the node is `stuck`."""
    place = f"{node.place}.stuck"
    if node.options.get("stuck") == "sleep":
        await sleep(scope, AstNode("sleep", place, {"seconds": FOREVER}))
    elif node.options.get("stuck"):
        says = "interrupt" if node.kind == "hold" else "nothing"
        await approval(scope, AstNode("approval", place, {"says": says}))


async def overdue(scope: _Scope, node: AstNode) -> None:
    """Fails the turn by a deadline, since the answer comes only after a retry."""
    run = scope.run
    retried = run.turn.number > run.notes("began")[0]["turn"]
    try:
        async with asyncio.timeout(FOREVER if retried else node.options["seconds"]):
            await approval(scope, AstNode("approval", node.place, {"says": "yes to a retry"}))
    except TimeoutError:
        run.note("raised", place=node.place)
        raise


async def hold(scope: _Scope, node: AstNode) -> None:
    """Takes something, and gives it back whatever ends the body."""
    take, give_back = (
        AstNode("effect", f"{node.place}.{verb}", {"form": "method", "slow": 0.01})
        for verb in ("hold", "release")
    )
    try:
        await call(scope, take)
        await scope.play(node.body)
        await block_if_stuck(scope, node)
    finally:
        async with scope.run.turn.cleanup():
            await call(scope, give_back)


async def changed(scope: _Scope, node: AstNode) -> None:
    """A step that only one version of the code has."""
    if scope.run.version == node.options["only_in"]:
        step = AstNode("step", node.place, {"name": f"extra {node.place}", "form": "lambda"})
        await call(scope._replace(lane=None), step)


async def drift(scope: _Scope, node: AstNode) -> None:
    """A new version no longer asks first, renames an effect, or rewords a preview."""
    scope, how, version = scope._replace(lane=None), node.options["how"], scope.run.version
    question = AstNode("approval", f"{node.place}.question", {"name": "sign off", "says": "yes"})
    allowed, name = True, "settle"
    if how == "unasked" and not version:
        allowed = await _approved(scope, question._replace(options={"says": "no"}))
    elif how == "reworded":
        allowed = await _approved(scope, question, version=version)
    elif how == "renamed":
        name = f"settle {version}"
    if allowed:
        await call(scope, AstNode("effect", node.place, {"name": name, "slow": 0.04}))
    await sleep(scope, AstNode("sleep", f"{node.place}.sleep", {"seconds": 0.1}))


async def _noted(scope: _Scope, node: AstNode, pending: Awaitable[Json]) -> Json:
    """Awaits a recorded call, whose result starts with the place that it was meant for."""
    run, place = scope.run, node.place
    run.note("asked", place=place, kind=node.kind, seconds=node.options.get("seconds"))
    try:
        value = await pending
    except asyncio.CancelledError:
        run.note("gave up", place=place)
        raise
    except Exception as error:
        if node.has("fatal") or isinstance(error, ChildFailed):
            run.note("raised", place=place)
        elif isinstance(error, PLANNED_ERRORS) and not node.body:
            run.note("got", place=place, lane=scope.lane, value=[str(error)], failed=True)
        raise
    run.note("got", place=place, lane=scope.lane, value=value, failed=False)
    run.returned.add(place)
    return value
