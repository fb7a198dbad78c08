"""One model call: its tries, the waits between them, and its hosted tools."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable

from tenure.integrations import outages
from tenure.integrations.failures import NotRun
from tenure.integrations.options import Options
from tenure.kernel.errors import Unavailable, Uncertain
from tenure.kernel.events import Json
from tenure.turn.turn import Turn
from tenure.values import exceptions

Work = Callable[[], Awaitable[Json]]


class ModelCall:
    """A model call as a step. With a hosted tool that can act, each try is an effect inside it."""

    def __init__(
        self,
        turn: Turn,
        options: Options,
        ask: Work,
        is_outage: Callable[[Exception], bool],
        watch: bool,
        hosted: list[str],
    ) -> None:
        self._turn, self._options, self._ask = turn, options, ask
        self._is_outage, self._watch, self._hosted = is_outage, watch, hosted
        self._not_before = 0.0

    async def record(self, name: str, key: list[Json] | None, can_cut: bool) -> Json:
        self._can_cut, retries = can_cut, self._options.retries
        return await self._turn.step(
            name, self._try, key=key, retries=retries, retry_on=outages.Outage
        )

    async def _try(self) -> Json:
        if (wait := self._not_before - time.monotonic()) > 0:
            await asyncio.sleep(wait)
        try:
            return await (self._as_effect() if self._hosted else self._watched())
        except outages.Outage:
            raise
        except Exception as error:
            if self._can_cut and outages.is_too_long(error):
                raise outages.TooLong(exceptions.describe(error)) from error
            if not (isinstance(error, Unavailable) or self._is_outage(error)):
                raise
            reason, wait = exceptions.describe(error), outages.retry_after(error)
            if wait > outages.RETRY_AFTER_MAX:
                raise Unavailable(f"It asks for a wait of {wait:.0f} s. {reason}") from error
            self._not_before = time.monotonic() + wait
            raise outages.Outage(reason) from error

    async def _watched(self) -> Json:
        async with outages.watched(self._options.model_timeout):
            if self._watch:
                outages.alive()
            return await self._ask()

    async def _as_effect(self) -> Json:
        async def asking(hosted: list[str]) -> Json:
            try:
                return await self._watched()
            except Exception as error:
                if outages.is_refusal(error):
                    raise NotRun(exceptions.describe(error)) from error
                if isinstance(error, Unavailable) or outages.is_outage(error):
                    raise Uncertain(exceptions.describe(error)) from error
                raise

        try:
            return await self._turn.effect("hosted tools", asking, self._hosted, key="hosted")
        except NotRun as refusal:
            original = refusal.__cause__ and refusal.__cause__.__cause__
            if original is None:  # A crash came between the refusal and the next try.
                raise outages.Outage(str(refusal)) from refusal
        raise original
