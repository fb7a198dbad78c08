"""The work behind a program's steps and effects, in each form that a user may pass it in."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from tenure import Done, NotDone, Uncertain, action_id
from tenure.testing.programs import state
from tenure.testing.programs.run import _Scope
from tenure.testing.programs.tree import AstNode

_ERRORS: dict[str, type[Exception]] = {
    "not done": NotDone,
    "refused": ConnectionError,
    "lost": ConnectionError,
    "uncertain": Uncertain,
}
_FAILS_AFTER_LANDING = ("lost", "uncertain")


class _Job:
    """The function of one step or effect. Only its first run ever fails.

    It is a plain object, so nothing in it enters a call's id. Its result is its place, followed by
    the tallies that it made.
    """

    def __init__(self, scope: _Scope, node: AstNode) -> None:
        self._scope, self._run, self._node = scope, scope.run, node

    async def perform(self) -> list[str]:
        node, slow = self._node, self._node.options.get("slow")
        failure = self._enter()
        if slow:
            await self._run.jitter(slow)
        lane = None if node.options.get("retries") else self._scope.apart(node).lane
        inside = _Scope(self._run, lane, [])
        await inside.play(node.body)
        try:
            return self._act(failure) + inside.counted
        finally:
            if slow and node.kind == "effect":
                await self._run.jitter(slow)

    def perform_sync(self) -> list[str]:
        return self._act(self._enter())

    async def look_up(self, action: str) -> object:
        landed = [note["place"] for note in self._run.notes("landed", action=action)]
        return Done(landed[:1]) if landed else NotDone

    def _enter(self) -> str | None:
        """Returns how this run is to fail."""
        place, failure = self._node.place, self._node.options.get("fails")
        if failure and self._run.notes("entered", place=place):
            failure = None
        self._note("entered")
        return failure

    def _act(self, failure: str | None) -> list[str]:
        node = self._node
        if node.kind == "effect" and failure in (None, *_FAILS_AFTER_LANDING):
            self._note("landed", what=f"{self._run.program}:{node.place}")
        # A failure that the agent handles may keep its writes. One that is run again may not.
        tallies = [] if failure and node.options.get("tries") else state.write(self._run, node)
        if failure:
            raise _ERRORS[failure](node.place)
        return [node.place, *tallies]

    def _note(self, saw: str, **fields: str) -> None:
        node = self._node
        action = action_id() if node.kind == "effect" else None
        idempotent = bool(node.options.get("idempotent"))
        self._run.note(saw, place=node.place, action=action, idempotent=idempotent, **fields)


def job_at(scope: _Scope, node: AstNode) -> _Job:
    job: _Job = scope.run.jobs.setdefault(node.place, _Job(scope, node))
    return job


def as_passed(scope: _Scope, node: AstNode) -> tuple[Callable[..., Any], *tuple[object, ...]]:
    """The function and the arguments that the agent gives to `step` or `effect`."""
    job, sync = job_at(scope, node), node.options.get("sync")
    place = f"{scope.run.program}:{node.place}"

    async def by_place(place: str) -> list[str]:
        return await job.perform()

    on_job: Callable[[_Job], Any] = _Job.perform_sync if sync else _Job.perform
    on_data: Callable[[str], Any] = (lambda place: job.perform_sync()) if sync else by_place
    match node.options.get("form", "data"):
        case "lambda":
            return (lambda: on_job(job),)
        case "method":
            return (job.perform_sync if sync else job.perform,)
        case "object":
            return on_job, job
        case "partial":
            return (partial(on_job, job),)
        case "partial data":
            return (partial(on_data, place),)
    return on_data, place
