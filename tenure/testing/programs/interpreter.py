"""Runs a program as an agent, through nothing but Tenure's public API."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable, Callable
from random import Random

from tenure import Conflict, Turn
from tenure.kernel.events import Json
from tenure.testing.programs import calls, state, tasks
from tenure.testing.programs.run import _Run, _Scope
from tenure.testing.programs.tree import AstNode
from tenure.testing.recorder import Recorder

_LONGEST_IO = 0.02


def agent(
    recorder: Recorder, random: Random, version: int, limited: bool = False
) -> Callable[[Turn], Awaitable[Json]]:
    """An agent for inputs made by `content`. Its code is of `version` 0 or 1.

    If it is `limited`, its host must have the limit `LIMIT`.
    """

    async def run_program(turn: Turn) -> Json:
        [given] = turn.inputs
        tree = AstNode.load(json.loads(given["tree"]))
        await play(turn, recorder, random, version, given["program"], tree, limited)
        return [tree.place]

    return run_program


async def play(
    turn: Turn,
    recorder: Recorder,
    random: Random,
    version: int,
    program: str,
    tree: AstNode,
    limited: bool = False,
) -> None:
    run = _Run(turn, recorder, random, version, program, tree, _HANDLERS, limited)
    run.note("began", turn=turn.number, version=version, may_fail=_may_fail(tree))
    scope = _Scope(run, tree.place, [])
    if stateful := tree.has("writes"):
        state.prepare(run)
    await scope.play(tree.body)
    scope.decide(tree, "finished")
    run.finished = True
    run.note(
        "finished",
        state=state.read(turn.state, program) if stateful else None,
        counted=scope.counted,
    )


def _may_fail(tree: AstNode) -> str | None:
    """Why Tenure may refuse to go on with the program."""
    if any(node.options.get("how") in ("unasked", "renamed") for node in tree.body):
        return "leaves the path"
    return "needs keys" if tree.has("bare") else None


async def _write(scope: _Scope, node: AstNode) -> None:
    if scope.run.finished:
        return
    try:
        scope.counted.extend(state.write(scope.run, node))
    except Conflict:
        if node.options["writes"] != "assign":
            raise
        scope.decide(node, "conflict")


async def _read(scope: _Scope, node: AstNode) -> None:
    """Where real I/O may have decided the order of the tallies, that order is not looked at."""
    if scope.run.tree.has("writes"):
        seen = state.read(scope.run.turn.state, scope.run.program)
        if scope.run.tree.has("loose"):
            seen["log"].sort()
        scope.decide(node, seen)


async def _draw(scope: _Scope, node: AstNode) -> None:
    what = node.options["what"]
    scope.decide(node, {what: str(getattr(scope.run.turn, what)())})


async def _io(scope: _Scope, node: AstNode) -> None:
    await scope.run.jitter(_LONGEST_IO)
    if node.options["thread"]:
        await asyncio.to_thread(len, node.place)


_HANDLERS: dict[str, Callable[[_Scope, AstNode], Awaitable[None]]] = {
    "step": calls.call,
    "effect": calls.call,
    "approval": calls.approval,
    "sleep": calls.sleep,
    "receive": calls.receive,
    "child": calls.child,
    "overdue": calls.overdue,
    "hold": calls.hold,
    "changed": calls.changed,
    "drift": calls.drift,
    "together": tasks.together,
    "race": tasks.race,
    "as_completed": tasks.as_completed,
    "lock": tasks.lock,
    "queue": tasks.queue,
    "cancel": tasks.cancel,
    "deadline": tasks.deadline,
    "regroup": tasks.regroup,
    "heartbeat": tasks.heartbeat,
    "write": _write,
    "read": _read,
    "draw": _draw,
    "io": _io,
}
