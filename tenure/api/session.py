"""`Session`: a handle on one conversation or task."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Awaitable, Mapping
from contextlib import aclosing
from typing import Any, Literal, cast
from uuid import uuid4

from tenure.actors.hub import Notification
from tenure.actors.transcript import Delta
from tenure.api.service import PAGE_MAX, Service, submit
from tenure.kernel import commands as c
from tenure.kernel.command_table import SessionMethods
from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Event
from tenure.kernel.results import Answered, PastTurn, PolicyChoice, Receipt
from tenure.values import checks
from tenure.values.files import File


def new_session_id() -> str:
    return uuid4().hex


class Session(SessionMethods):
    """A handle on one session. A caller that stops waiting, or goes away, cancels nothing."""

    # It inherits a method for each row of the command table. These do more than send one command.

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
        policy: PolicyChoice | None = None,
        coalesce_key: str | None = None,
        delay: float | None = None,
        budget: Mapping[str, float] | None = None,
        priority: int = 0,
        as_answer: bool = False,
        client: Mapping[str, object] | None = None,
    ) -> Receipt:
        """Returns once the input is committed or rejected. It does not wait for the turn.

        Sending an `input_id` again is safe. `policy` says what happens if the session is busy:
        `queue`, `reject`, `interrupt` or `coalesce`. Among a tenant's sessions that wait for a slot
        or a limit, a higher `priority` goes first. With `as_answer`, the input answers the turn's
        text question for the user if one is open, and then shares that turn's result.
        `client` has the `tools` that a front end can run, and the `state` keys that it sets.
        """
        amounts = cast("c.Amounts | None", budget)
        send = c.Send(
            content,
            input_id,
            policy,
            coalesce_key,
            delay,
            amounts,
            priority,
            as_answer,
            client,
            self._create,
        )
        receipt: Receipt = await self._service.command(self.id, send)
        return receipt

    async def steer(self, text: object, *, input_id: str | None = None) -> Receipt:
        """Sends an input that the running turn may read with `steering`. If not, it runs next."""
        steer = c.Send(text, input_id, "steer", create=self._create)
        receipt: Receipt = await self._service.command(self.id, steer)
        return receipt

    async def signal(self, name: str, value: object = None, *, id: str | None = None) -> None:
        """Sends a signal for `turn.receive`, and returns once it is committed.

        It is kept until a turn receives it. The same `name` and `id` again count once.
        """
        await self._submit(c.Signal(name, value, id, self._create))

    async def upload(self, file: File) -> dict[str, Any]:
        """Stores a file for a day, and returns a small part that stands for it in an input."""
        if not (isinstance(file, File) and file.base64 is not None):
            raise InvalidArgument("Only a file's bytes can be uploaded.", "Pass File(data, type).")
        return await self._service.upload(self.id, file)

    async def download(self, id: str) -> File:
        """The file with an id that `upload` or `history(file_ids=True)` has given."""
        return await self._service.download(self.id, id)

    # ---- Control ----

    async def create(self) -> None:
        """Makes the session now rather than with its first input. Doing so twice is fine."""
        await self._submit(self._create)

    async def top_up(self, **amounts: float) -> None:
        """Adds to the budget, and resumes a session that was paused for the lack of it."""
        await self._top_up(amounts)

    async def fork(self, new_id: str | None = None, *, after_turn: int | None = None) -> Session:
        """A new session with this one's state and history as of a turn, the last by default."""
        fork = Session(self._service, new_session_id() if new_id is None else new_id, c.Create())
        await self._service.fork(self.id, fork.id, after_turn)
        return fork

    async def rewind(
        self, after_turn: int, *, effects: Literal["refuse", "keep"] = "refuse"
    ) -> None:
        """Takes the later turns out of the history, and puts `turn.state` back. The log keeps them.

        If they ran effects it raises `Conflict`, unless `effects="keep"`. The state then stays as
        it is, and the next turn is told of those effects.
        """
        await self._service.rewind(self.id, after_turn, effects)

    # ---- Decisions ----

    async def approve(
        self, id: str, *, reason: str | None = None, arguments: object = None
    ) -> Answered:
        """Grants an approval. `arguments` changes a request that was marked editable."""
        return await self._respond(id, "approve", reason, arguments)

    async def deny(self, id: str, *, reason: str | None = None) -> Answered:
        """Refuses an approval. The agent is told the `reason`."""
        return await self._respond(id, "deny", reason)

    # ---- Watching ----

    async def history(
        self,
        last: int | None = None,
        *,
        before: int | None = None,
        calls: bool = False,
        file_ids: bool = False,
    ) -> list[PastTurn]:
        """The finished turns, oldest first, or only the `last` so many.

        To page backwards, pass the first turn's number as `before`. With `calls`, each turn comes
        with what it recorded. With `file_ids`, each file has an id for `download`, and no bytes.
        """
        checks.optional_count(last, "last")
        turns: list[PastTurn] = []
        while True:
            wanted = None if last is None else last - len(turns)
            page = await self._history(wanted, before, calls, file_ids)
            turns[:0] = page
            if len(page) < PAGE_MAX or len(turns) == last:
                return turns
            before = page[0].number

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

    def _submit(self, command: c.CallerCommand) -> Awaitable[Any]:
        return submit(self._service, self.id, command)
