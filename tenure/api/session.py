"""`Session`: a handle on one conversation or task."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any, Literal, cast
from uuid import uuid4

from tenure.actors.hub import Notification
from tenure.actors.transcript import Delta
from tenure.api.service import Service
from tenure.kernel import commands as c
from tenure.kernel.events import Event
from tenure.kernel.results import Deletion, Receipt, Result, Snapshot
from tenure.values import checks


def new_session_id() -> str:
    return uuid4().hex


class Session:
    """A caller that stops waiting, or goes away, cancels nothing."""

    def __init__(self, service: Service, id: str, create: c.Create) -> None:
        self.id = checks.name(id, "A session's id")
        self._service, self._create = service, create

    def __repr__(self) -> str:
        return f"<Session {self.id!r}>"

    # ---- Inputs ----

    async def send(
        self,
        content: object,
        *,
        input_id: str | None = None,
        policy: str | None = None,
        coalesce_key: str | None = None,
        delay: float | None = None,
        budget: Mapping[str, float] | None = None,
    ) -> Receipt:
        """Returns once the input is committed or rejected. It does not wait for the turn.

        Sending an `input_id` again is safe. `policy` says what happens if the session is busy:
        `queue`, `reject`, `interrupt` or `coalesce`.
        """
        amounts = cast("dict[str, float] | None", budget)
        send = c.Send(content, input_id, policy, coalesce_key, delay, amounts, self._create)
        receipt: Receipt = await self._service.command(self.id, send)
        return receipt

    async def steer(self, text: object, *, input_id: str | None = None) -> Receipt:
        """Sends an input that the running turn may read with `steering`. If not, it runs next."""
        return await self.send(text, input_id=input_id, policy="steer")

    async def withdraw(self, input_id: str) -> None:
        """Drops a waiting input, or raises `Conflict` if the agent has it already."""
        await self._do(c.Withdraw(input_id))

    async def result(self, input_id: str) -> Result:
        """Waits for the input's outcome."""
        return await self._service.result(self.id, input_id)

    # ---- Control ----

    async def create(self) -> None:
        """Makes the session now rather than with its first input. Doing so twice is fine."""
        await self._do(self._create)

    async def interrupt(self) -> bool:
        """Cancels the current turn, and says whether there was one. Waiting inputs stay."""
        return bool(await self._do(c.Control("interrupt")))

    async def pause(self) -> None:
        """Holds the turn at its next recorded call, and starts no other."""
        await self._do(c.Control("pause"))

    async def resume(self) -> None:
        await self._do(c.Control("resume"))

    async def retry(self) -> Receipt:
        """Runs the failed turn again. What it had finished is not done a second time."""
        receipt: Receipt = await self._do(c.Control("retry"))
        return receipt

    async def top_up(self, **amounts: float) -> None:
        """Adds to the budget, and resumes a session that was paused for the lack of it."""
        await self._do(c.TopUp(amounts))

    async def close(self) -> None:
        """Drops waiting inputs and lets the turn start nothing new. Then the session completes."""
        await self._do(c.Control("close"))

    async def archive(self) -> None:
        """Hides a completed session from listings."""
        await self._do(c.Control("archive"))

    async def delete(self) -> Deletion:
        """Erases the session and its sub-agents for good. Its `forks` stay."""
        deletion: Deletion = await self._do(c.Control("delete"))
        return deletion

    async def fork(self, new_id: str | None = None, *, after_turn: int | None = None) -> Session:
        """A new session with this one's state and history as of a turn, the last by default."""
        fork = Session(self._service, new_session_id() if new_id is None else new_id, c.Create())
        await self._service.fork(self.id, fork.id, after_turn)
        return fork

    async def forks(self) -> list[str]:
        """The ids of its forks, its sub-agents' and theirs. It reads all of the tenant."""
        return await self._service.forks(self.id)

    # ---- Decisions ----

    async def approve(
        self, id: str, *, reason: str | None = None, arguments: object = None
    ) -> None:
        """`arguments` changes a request that was marked editable."""
        await self._do(c.Answer(id, True, reason, arguments))

    async def deny(self, id: str, *, reason: str | None = None) -> None:
        await self._do(c.Answer(id, False, reason))

    async def resolve(
        self,
        id: str,
        verdict: Literal["done", "retry", "fail"],
        result: object = None,
        *,
        reason: str | None = None,
    ) -> None:
        """Settles an uncertain effect: it took place, it may run again, or it is to fail."""
        await self._do(c.Resolve(id, verdict, result, reason))

    # ---- Watching ----

    async def snapshot(self) -> Snapshot:
        return await self._service.snapshot(self.id)

    async def events(self, after: int = 0, follow: bool = False) -> AsyncGenerator[Event]:
        """The events after a seq, up to the tail or, with `follow`, for good."""
        if follow:
            async with aclosing(self._service.follow(self.id, after, live=False)) as events:
                async for event in events:
                    yield cast(Event, event)
        while not follow and (page := await self._service.events(self.id, after)):
            after = page[-1].seq
            for event in page:
                yield event

    def stream(self, input_id: str) -> AsyncGenerator[Delta]:
        """The text of the input's turn, from its start until it ends."""
        return self._service.stream(self.id, input_id)

    def watch(self, after: int = 0) -> AsyncGenerator[Notification]:
        """Events as `events(follow=True)` gives them, with live deltas and phases in between."""
        return self._service.follow(self.id, after, live=True)

    async def stack(self) -> list[str]:
        """Where the agent's code is just now, as the lines of a traceback."""
        return await self._service.stack(self.id)

    async def _do(self, command: c.CallerCommand) -> Any:
        return await self._service.command(self.id, command)
