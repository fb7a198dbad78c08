"""`turn.cleanup()`: a block that no cancel breaks into, whose calls run after an interrupt."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from types import TracebackType

from tenure.turn import internals
from tenure.turn.attempt import Attempt
from tenure.turn.scope import CleanupBlock, current_block


class Cleanup(CleanupBlock):
    """An `async with` block that keeps a cancel from outside until it ends.

    One from inside, such as a timeout's, goes through: its callback has the block in its context.
    """

    def __init__(self, attempt: Attempt, wait_for_effects: Callable[[], Awaitable[None]]) -> None:
        self._attempt, self._wait_for_effects = attempt, wait_for_effects
        self._undo = ExitStack()
        self._cancels: list[object] = []
        self._was_cancelled = False

    async def __aenter__(self) -> None:
        attempt, task = self._attempt, asyncio.current_task()
        assert task
        attempt.frame()
        if attempt.stopping:
            await attempt.halt()
        self._task, self.outer, self.is_open = task, current_block.get(), True
        self._undo.callback(current_block.reset, current_block.set(self))
        if task not in (cleaning := attempt.scope.cleaning):
            cleaning[task] = None
            self._undo.callback(cleaning.pop, task)
            internals.divert_cancels(task, self._divert)
            self._undo.callback(internals.restore_cancels, task)
        if anyio := sys.modules.get("anyio"):
            self._undo.enter_context(anyio.CancelScope(shield=True))
        try:
            await self._take_pending_cancel()
            await self._wait_for_effects()
        except BaseException:
            self._close()
            raise

    async def __aexit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        self._close()
        if kind is GeneratorExit:
            return
        if isinstance(error, Exception) and self._attempt.cancelled and self._attempt.root:
            self._attempt.scope.incomplete = True
        for message in self._cancels:
            self._task.cancel(message)
        if self._cancels:
            await asyncio.sleep(0)
        if self._was_cancelled:
            raise asyncio.CancelledError

    def _close(self) -> None:
        self.is_open = False
        self._undo.close()

    async def _take_pending_cancel(self) -> None:
        if internals.cancel_is_pending(self._task):
            try:
                await asyncio.sleep(0)
            except asyncio.CancelledError:
                self._was_cancelled = True

    def _divert(self, message: object) -> bool:
        block = current_block.get()
        while block and block is not self:
            block = block.outer
        if block or self._attempt.stopping:
            return False
        self._cancels.append(message)
        return True
