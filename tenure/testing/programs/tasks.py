"""The nodes that start tasks, race them, order them and give up on them, in plain asyncio."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from tenure.testing.programs.calls import block_if_stuck
from tenure.testing.programs.run import _Scope
from tenure.testing.programs.tree import AstNode

T = TypeVar("T")

_WORKERS = 2
_BEAT_SECONDS = 0.05


async def together(scope: _Scope, node: AstNode) -> None:
    loose = node.options["loose"]
    plays = [partial((scope.apart(b) if loose else scope).play, b.body) for b in node.body]
    if node.options["how"] == "gather":
        await asyncio.gather(*(play() for play in plays))
    elif node.options["how"] == "TaskGroup":
        async with asyncio.TaskGroup() as group:
            for play in plays:
                group.create_task(play())
    else:
        import anyio

        async with anyio.create_task_group() as anyio_group:
            for play in plays:
                anyio_group.start_soon(play)


async def race(scope: _Scope, node: AstNode) -> None:
    stuck = [block_if_stuck(scope, node)] if node.options["stuck"] else []
    with _started(*(_finish(scope, branch) for branch in node.body), *stuck) as tasks:
        done, losers = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        winners = [branch for task in tasks if task in done and (branch := task.result())]
        scope.decide(node, [branch.place for branch in winners])
        if node.options["cancels"]:
            for task in losers:
                task.cancel()
        for branch in winners[:1]:
            await scope.play(branch.then)
        if not node.options["cancels"]:
            await asyncio.gather(*tasks)


async def as_completed(scope: _Scope, node: AstNode) -> None:
    """`bare` leaves it to asyncio to start the tasks, which it does in no fixed order."""

    async def follow(running: list[Any]) -> None:
        for finishing in asyncio.as_completed(running):
            branch = await finishing
            scope.decide(node, branch.place)
            await scope.play(branch.then)

    coroutines = [_finish(scope, branch) for branch in node.body]
    if node.options.get("bare"):
        return await follow(coroutines)
    with _started(*coroutines) as tasks:
        return await follow(tasks)


async def lock(scope: _Scope, node: AstNode) -> None:
    permits, timeout = node.options["permits"], node.options.get("timeout") or None
    guard = asyncio.Lock() if permits == 1 else asyncio.Semaphore(permits)

    async def contend(branch: AstNode) -> None:
        await scope.play(branch.body)
        try:
            async with asyncio.timeout(timeout):
                await guard.acquire()
        except TimeoutError:
            return scope.decide(branch, "gave up")
        try:
            scope.decide(branch, "acquired")
            return await scope.play(branch.then)
        finally:
            guard.release()

    await asyncio.gather(*map(contend, node.body))


async def queue(scope: _Scope, node: AstNode) -> None:
    items: asyncio.Queue[AstNode] = asyncio.Queue(node.options["size"])
    unclaimed = list(node.body)

    async def produce(branch: AstNode) -> None:
        await scope.play(branch.body)
        await items.put(branch)

    async def work(worker: int) -> None:
        while unclaimed:
            unclaimed.pop()
            branch = await items.get()
            scope.decide(branch, f"worker {worker}")
            await scope.play(branch.then)

    await asyncio.gather(*map(work, range(_WORKERS)), *map(produce, node.body))


async def cancel(scope: _Scope, node: AstNode) -> None:
    """Cancels its first branch when its second has finished."""

    async def first_branch() -> None:
        await scope.play(node.body[0].body)
        await block_if_stuck(scope, node)

    with _started(first_branch()) as [task]:
        await scope.play(node.body[1].body)
        task.cancel()
        await asyncio.wait([task])
        scope.decide(node, "cancelled" if task.cancelled() else task.result())


async def deadline(scope: _Scope, node: AstNode) -> None:
    """With `again`, the call that was given up on is asked for once more, with no deadline."""

    async def work() -> None:
        body = scope.play(node.body)
        await (asyncio.create_task(body) if _has_a_failing_group(node) else body)
        await block_if_stuck(scope, node)

    seconds = node.options["seconds"]
    inside = [each.place for call in node.body for each in call.walk()]
    around = inside[0] if len(inside) == 1 and not node.options["stuck"] else None
    scope.run.note("asked", place=node.place, kind=node.kind, seconds=seconds, around=around)
    try:
        await _within(node.options["how"], seconds, work)
    except TimeoutError:
        scope.decide(node, "timed out")
    else:
        return scope.decide(node, "in time")
    await scope.play(node.then)
    if node.options.get("again"):
        await _play_unreturned(scope, node)
    return None


def _has_a_failing_group(node: AstNode) -> bool:
    """Before Python 3.13, such a `TaskGroup` leaves its task counted as cancelled. A timeout in
    that task then raises `CancelledError`, with or without Tenure."""
    return any(each.kind == "regroup" or each.options.get("retries") for each in node.walk())


async def _within(how: str, seconds: float, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
    if how == "timeout":
        async with asyncio.timeout(seconds):
            await work()
    elif how == "wait_for":
        await asyncio.wait_for(work(), seconds)
    elif how == "wait":
        with _started(work()) as [task]:
            await asyncio.wait([task], timeout=seconds)
            if not task.done():
                raise TimeoutError
            task.result()
    else:
        import anyio

        with getattr(anyio, how)(seconds) as limit:
            await work()
        if limit.cancelled_caught:
            raise TimeoutError


async def regroup(scope: _Scope, node: AstNode) -> None:
    for last in (False, True):
        try:
            async with asyncio.TaskGroup() as group:
                for branch in node.body:
                    group.create_task(_play_unreturned(scope, branch))
        except* ConnectionError:
            if last:
                raise
            scope.decide(node, "once more")


async def heartbeat(scope: _Scope, node: AstNode) -> None:
    async def beat() -> None:
        while True:
            await asyncio.sleep(_BEAT_SECONDS)
            scope.run.turn.phase("working")

    with _started(beat()):
        await scope.play(node.body)


async def _play_unreturned(scope: _Scope, node: AstNode) -> None:
    """To ask again for a call that has returned would be to ask for a second one."""
    await scope.play([call for call in node.body if call.place not in scope.run.returned])


async def _finish(scope: _Scope, branch: AstNode) -> AstNode:
    await scope.play(branch.body)
    return branch


@contextmanager
def _started(*coroutines: Coroutine[Any, Any, T]) -> Iterator[list[asyncio.Task[T]]]:
    """Tasks that are cancelled when the block is left."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
