# mypy: disable-error-code="empty-body"
"""The table of all that a caller can ask of a session.

A row is a method of `SessionMethods` that has a signature and a docstring, and no body. Its
decorator gives the name on the wire, who may call it, the rule that decides it, and how it comes to
act only once. The rest follows from the row:

| What | Where |
|---|---|
| A command class, with a field for each parameter | here |
| The checks on its arguments | `values.validation` |
| The method of `tenure.Session` and of `tenure.sync.Session` | `api.session`, `sync` |
| The protocol's method, its schema and its client | `protocol.methods`, `protocol.client.service` |
| Its form between hosts | `cluster.wire` |
"""

import inspect
from collections.abc import Awaitable, Callable, Coroutine
from functools import wraps
from typing import (
    Any,
    Concatenate,
    Literal,
    NamedTuple,
    ParamSpec,
    Protocol,
    TypeAlias,
    TypeVar,
    cast,
    overload,
)

from msgspec import defstruct
from msgspec.structs import asdict

from tenure.kernel.commands import (
    Amounts,
    CallerCommand,
    Create,
    Fork,
    GivenValue,
    Metadata,
    Reason,
    Rewind,
    Send,
    Signal,
    TickContent,
    TickPolicy,
    Title,
    TypedValue,
)
from tenure.kernel.events import Json
from tenure.kernel.model import INPUTS, ITEMS, SIGNALS
from tenure.kernel.results import Answered, Deletion, Missed, PastTurn, Receipt, Result, Snapshot
from tenure.kernel.rules import admission, lifecycle, questions, schedules, signals, versions
from tenure.kernel.transaction import Transaction

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)

Role: TypeAlias = Literal["reader", "client", "operator"]
"""Each role may do all that those before it may."""
Reach: TypeAlias = Literal["session", "tenant", "host"]
"""What a method touches: the one session that it names, a tenant's sessions, or every tenant's."""
Once: TypeAlias = Literal["by_request_id", "by_rule", "never_resent"]
"""Why a command whose answer was lost does not act a second time.

- `by_request_id`: the session remembers the ids of recent requests, and skips a repeat. It does not
  remember the reply, so the command must return None, or True for having acted.
- `by_rule`: the rule itself knows a repeat, or repeating it changes nothing.
- `never_resent`: nothing could know a repeat, so the caller is told that the outcome is in doubt.
"""


class MethodSpec(NamedTuple):
    """A row of the table."""

    name: str
    command: type[CallerCommand]
    returns: Any
    wire_name: str | None
    """Its method in the protocol. Without one, only the host itself can send it."""
    role: Role
    rule: Callable[[Transaction, Any], object] | None
    """None for a query, which changes nothing. The service's method of that name answers it."""
    once: Once = "by_rule"
    end_users: bool = False
    """Whether callers who are not staff may use it."""
    reach: Reach = "session"
    reads: tuple[str, str] | None = None
    """A table of the store, and the field that has the id of the row which the rule needs."""
    creates: bool = False
    """Whether it may make the session. Any other command needs one that exists."""
    doc: str = ""


TABLE: dict[type, MethodSpec] = {}
"""The rows, by the class of their command."""

_INPUT, _QUESTION = (INPUTS, "input_id"), (ITEMS, "id")


class _Blocking(Protocol):
    """A `tenure.sync.Session`."""

    def _wait_for(self, work: Any, /) -> Any: ...


class _Method(Protocol[P, R_co]):
    """What a type checker sees of a row: a method that is async, unless its session blocks."""

    @overload
    def __get__(self, session: None, owner: type, /) -> Callable[..., Any]: ...
    @overload
    def __get__(self, session: _Blocking, owner: type, /) -> Callable[P, R_co]: ...
    @overload
    def __get__(
        self, session: "SessionMethods", owner: type, /
    ) -> Callable[P, Coroutine[Any, Any, R_co]]: ...


def _command(
    wire_name: str | None,
    role: Role,
    rule: Callable[Concatenate[Transaction, P], object],
    once: Once,
    *,
    end_users: bool = False,
    reads: tuple[str, str] | None = None,
) -> Callable[[Callable[Concatenate[Any, P], Awaitable[R]]], _Method[P, R]]:
    """Declares a command. Its rule takes the transaction, and then the method's parameters."""

    def decide(tx: Transaction, command: CallerCommand) -> object:
        return cast(Any, rule)(tx, **asdict(command))

    return lambda row: _add(row, wire_name, role, decide, once, end_users, reads=reads)


def _query(
    wire_name: str, role: Role, *, end_users: bool = False, reach: Reach = "session"
) -> Callable[[Callable[Concatenate[Any, P], Awaitable[R]]], _Method[P, R]]:
    """Declares a query. One for end users also needs a filter in `api.end_users`."""
    return lambda row: _add(row, wire_name, role, None, end_users=end_users, reach=reach)


def _add(row: Callable[..., Any], *columns: Any, **options: Any) -> Any:
    """Enters a row in the table, and gives the method that sends its command."""
    name, signature = row.__name__.lstrip("_"), inspect.signature(row)
    _, *parameters = signature.parameters.values()
    fields: list[Any] = [
        (p.name, p.annotation) if p.default is p.empty else (p.name, p.annotation, p.default)
        for p in parameters
    ]
    kind: Any = defstruct(name.title().replace("_", ""), fields, bases=(CallerCommand,))
    spec = MethodSpec(name, kind, signature.return_annotation, *columns, **options)
    if spec.once == "by_request_id" and spec.returns not in (None, bool):
        raise TypeError(f"{name} acts once by_request_id, so it must return None or a bool.")
    row.__qualname__ = f"Session.{name}"
    TABLE[kind] = spec._replace(doc=inspect.getdoc(row) or "")

    @wraps(row)
    async def method(self: "SessionMethods", /, *args: object, **kwargs: object) -> object:
        row(self, *args, **kwargs).close()  # Python's own TypeError, if the arguments do not fit.
        return await self._submit(kind(*args, **kwargs))

    return method


class SessionMethods:
    """The table, as the base class of `tenure.Session` and `tenure.sync.Session`.

    The first paragraph of a docstring is the method's summary in the protocol's schema. `Session`
    offers a row whose name has a leading underscore under a handier signature.
    """

    def _submit(self, command: CallerCommand) -> Awaitable[Any]:
        raise NotImplementedError

    # ---- Inputs ----

    @_command(
        "session.withdraw",
        "client",
        admission.withdraw,
        "by_request_id",
        end_users=True,
        reads=_INPUT,
    )
    async def withdraw(self, input_id: str) -> None:
        """Drops a waiting input. It is `CONFLICT` if the agent has it already."""

    @_query("session.result", "reader", end_users=True)
    async def result(self, input_id: str) -> Result:
        """Waits for the input's outcome."""

    # ---- Control ----

    @_command("session.interrupt", "client", lifecycle.interrupt, "by_request_id", end_users=True)
    async def interrupt(self, *, turn: int | None = None) -> bool:
        """Cancels the current turn, and says whether there was one.

        Waiting inputs stay. With `turn`, it is `CONFLICT` unless that is the latest turn's number.
        """

    @_command("session.pause", "client", lifecycle.pause, "by_request_id")
    async def pause(self) -> None:
        """Holds the turn at its next recorded call, and starts no other."""

    @_command("session.resumeRun", "client", lifecycle.resume, "by_request_id")
    async def resume(self) -> None:
        """Ends a pause."""

    @_command("session.retry", "client", admission.retry, "by_rule", end_users=True, reads=_INPUT)
    async def retry(self, *, turn: int | None = None) -> Receipt:
        """Runs the failed turn again. What it had finished is not done a second time."""

    @_command("session.fail", "operator", versions.fail, "by_request_id")
    async def fail(self, reason: Reason | None = None, *, turn: int | None = None) -> None:
        """Ends a held turn as failed, and runs none of its code. It can still be retried."""

    @_command("session.topUp", "operator", lifecycle.top_up, "by_request_id")
    async def _top_up(self, amounts: Amounts) -> None:
        """Adds to the session's budget."""

    @_command("session.update", "client", lifecycle.update, "by_request_id", end_users=True)
    async def update(self, *, title: Title | None = None, metadata: Metadata = None) -> None:
        """Sets the title, or replaces the metadata, which only staff may do.

        An empty title removes it. A running turn goes on seeing the metadata that it began with.
        """

    @_command("session.close", "client", lifecycle.close, "by_request_id")
    async def close(self) -> None:
        """Drops waiting inputs, and completes the session once its turn has ended.

        The turn may start nothing new.
        """

    @_command("session.archive", "client", lifecycle.archive, "by_rule")
    async def archive(self) -> None:
        """Hides a completed session from listings."""

    # A deleted session remembers no request, so a repeat could delete a new session of that id.
    @_command("session.delete", "operator", lifecycle.delete, "never_resent")
    async def delete(self) -> Deletion:
        """Erases the session and its sub-agents for good. Its forks stay."""

    @_command(None, "operator", lifecycle.cascade, "never_resent")
    async def _cascade(self) -> None:
        """Erases a session as part of the deletion of its parent or its tenant."""

    # ---- Schedules, which callers reach by their names, through `api.schedules` ----

    @_command(None, "client", schedules.set_schedule, "by_rule")
    async def _set_schedule(
        self,
        name: str,
        content: TickContent,
        cron: str | None,
        every: float | None,
        tz: str,
        policy: TickPolicy | None,
        missed: Missed,
    ) -> None:
        """Adds a schedule to the session, or replaces the one of that name."""

    @_command(None, "client", schedules.move, "by_rule")
    async def _move_schedule(self, to: str, new: Json) -> Json:
        """Hands a schedule to another session, with `new` as the fields of `set_schedule`."""

    @_command(None, "client", schedules.take_over, "by_rule")
    async def _take_over(self, moved: Json) -> None:
        """Delivers a schedule that is moving here. The request's id is that of its message."""

    @_command(None, "client", schedules.check_room, "by_rule")
    async def _check_room(self, name: str, content: TickContent) -> None:
        """Raises unless the session could take such a schedule."""

    @_command(None, "client", schedules.unschedule, "by_rule")
    async def _unschedule(self, name: str, expected: Json = None) -> bool:
        """Removes a schedule of the session, and says whether it had one of that name."""

    # ---- Decisions ----

    @_command(
        "approval.respond", "client", questions.respond, "by_rule", end_users=True, reads=_QUESTION
    )
    async def _respond(
        self,
        id: str,
        decision: Literal["approve", "deny"],
        reason: Reason | None = None,
        arguments: Json = None,
    ) -> Answered:
        """Answers an approval. `arguments` changes a request that is `editable`."""

    @_command(
        "question.answer", "client", questions.answer, "by_rule", end_users=True, reads=_QUESTION
    )
    async def answer(self, id: str, value: GivenValue) -> Answered:
        """Answers a question. A value that does not fit is refused, and the question stays open."""

    @_command("effect.resolve", "operator", questions.resolve, "by_rule", reads=_QUESTION)
    async def resolve(
        self,
        id: str,
        verdict: Literal["done", "retry", "fail"],
        result: TypedValue = None,
        *,
        reason: Reason | None = None,
    ) -> Answered:
        """Settles an uncertain effect: it took place, it may run again, or it is to fail."""

    @_query("session.answerTo", "reader")
    async def answer_to(self, id: str) -> Answered | None:
        """How an approval, a question or a confirmation was closed. It is None while it is open."""

    # ---- Watching ----

    @_query("session.snapshot", "reader", end_users=True)
    async def snapshot(self) -> Snapshot:
        """The session as of its last event, archived or not."""

    @_query("session.history", "reader", end_users=True)
    async def _history(
        self,
        last: int | None = None,
        before: int | None = None,
        calls: bool = False,
        file_ids: bool = False,
    ) -> list[PastTurn]:
        """The `last` finished turns before turn `before`, oldest first, and at most 1,000."""

    @_query("session.forks", "reader", reach="tenant")
    async def forks(self) -> list[str]:
        """The ids of the session's forks, its sub-agents' forks, and the forks of those.

        It reads all of the tenant's sessions.
        """

    @_query("session.stack", "operator")
    async def stack(self) -> list[str]:
        """Where the agent's code is just now, as the lines of a traceback."""


def _creating(kind: type[CallerCommand], returns: object, *columns: Any, **options: Any) -> None:
    """Declares a command that can make a session.

    It carries more than its caller passes: the handle's options, or the history to start from. So
    it has a class of its own, and `Session` and the protocol write its method out.
    """
    name = kind.__name__.lower()
    TABLE[kind] = MethodSpec(name, kind, returns, *columns, **options)._replace(creates=True)


_creating(Create, None, "session.create", "client", lifecycle.create, "by_rule")
_creating(
    Send,
    Receipt,
    "session.sendMessage",
    "client",
    admission.send,
    "by_rule",
    end_users=True,
    reads=_INPUT,
)
_creating(
    Signal,
    None,
    "session.signal",
    "client",
    signals.admit,
    "by_rule",
    end_users=True,  # But only the signals that their grant names.
    reads=(SIGNALS, "id"),
)
_creating(Fork, None, "session.fork", "client", lifecycle.fork, "by_request_id", reach="tenant")
# The host works this one out from the log, so `Session` and the protocol write it out too.
TABLE[Rewind] = MethodSpec(
    "rewind", Rewind, None, "session.rewind", "client", lifecycle.rewind, "by_request_id", True
)

COMMANDS: dict[str, Callable[..., CallerCommand]] = {
    spec.name: spec.command for spec in TABLE.values()
}
"""The commands' classes, by the name of their row."""


def name_of(command: object) -> str | None:
    """The name of a command's row, or None if it is not a caller's command."""
    spec = TABLE.get(type(command))
    return spec.name if spec else None
