"""All that an operator wants to know of one session, for `tenure show` and `tenure top`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import aclosing, suppress
from dataclasses import asdict, dataclass
from typing import Any

from rich.text import Text

from tenure.api.runtime import Runtime
from tenure.cli.blockers import find_blocker, resume_command, session_command
from tenure.cli.describe import (
    STYLES,
    brief,
    event_lines,
    indented,
    one_line,
    question_lines,
    unfinished_by_version,
)
from tenure.kernel import events as e
from tenure.kernel.errors import DependencyUnavailable, InternalError, PermissionDenied
from tenure.kernel.events import Event
from tenure.kernel.results import Pending, Snapshot

EVENTS_SHOWN = 60

_IMPLIED = frozenset(
    {e.InputPromoted.TYPE, e.RecoveryCompleted.TYPE, e.LetterPosted.TYPE, e.LetterDelivered.TYPE}
)


@dataclass(frozen=True)
class _SessionReport:
    """A session's snapshot, stack and latest events, as text or as JSON."""

    snapshot: Snapshot
    blocker: Snapshot | None
    """The session that waits for a person, which may be a sub-agent's."""
    stack: list[str]
    events: list[Event]
    unreadable: str | None
    """Why the events stop short, if one of them cannot be read."""
    app_versions: dict[str, int]
    """How many of the tenant's unfinished turns each version of the app began."""

    @property
    def pending(self) -> list[Pending]:
        below = self.blocker.pending if self.blocker and self.blocker is not self.snapshot else []
        return [*self.snapshot.pending, *below]

    def as_json(self) -> dict[str, Any]:
        more: dict[str, Any] = {
            "pending": self.pending,
            "stack": self.stack,
            "unreadable": self.unreadable,
        }
        more |= {"app_versions": self.app_versions}
        return asdict(self.snapshot) | more | {"events": list(map(envelope, self.events))}

    def lines(self, flags: str | None) -> Iterator[Text]:
        """The report as text. With `flags`, it includes the commands that unblock the session."""
        yield from self._heading(flags)
        for item in self.pending:
            yield Text()
            yield from question_lines(item, flags)
        if self.snapshot.queue:
            yield from _section(f"Queue ({len(self.snapshot.queue)})")
            yield from self._queue()
        if self.stack:
            yield from _section("Stack (innermost last)")
            yield from indented("\n".join(self.stack), 0)
        if self.events:
            earlier = self.events[0].seq - 1
            yield from _section(
                f"Timeline{f' (after {earlier} earlier events)' if earlier else ''}"
            )
            yield from self.timeline()
        if self.unreadable:
            yield Text()
            yield Text(one_line(f"The timeline is incomplete. {self.unreadable}"), "red")

    def timeline(self) -> Iterator[Text]:
        for event in filter(_is_shown, self.events):
            yield from event_lines(event)

    def _heading(self, flags: str | None) -> Iterator[Text]:
        session, blocker = self.snapshot, self.blocker
        facts = f"  agent {session.agent!r}, turn {session.turns}, epoch {session.epoch}"
        facts += f", version {session.app_version}" if session.app_version else ""
        yield Text.assemble(
            (one_line(session.session_id), "bold"),
            "  ",
            (session.state.value, STYLES.get(session.state, "")),
            (one_line(facts), "dim"),
        )
        yield Text.assemble(("Waiting for: ", "bold"), one_line(session.waiting_for))
        if blocker and blocker is not session:
            yield Text(
                one_line(f"Its sub-agent {blocker.session_id!r} waits for: {blocker.waiting_for}")
            )
        if flags is not None and (command := resume_command(blocker or session, flags)):
            yield Text(one_line(f"  $ {command}"), "cyan")
        if flags is not None and (blocker or session).held:
            command = session_command("fail", (blocker or session).session_id, flags)
            yield Text(one_line(f"  $ {command}"), "cyan")
        if self.app_versions:
            yield Text(unfinished_by_version(self.app_versions), "dim")
        for label, names in [
            ("Awaited signals", list(map(repr, session.awaited_signals))),
            ("Unread signals", [f"{n} {name!r}" for name, n in session.unread_signals.items()]),
        ]:
            if names:
                yield Text(one_line(f"{label}: {', '.join(names)}"))
        if session.budget:
            left = ", ".join(f"{amount:g} {name}" for name, amount in session.budget.items())
            yield Text(one_line(f"Budget left: {left}"))
        if session.title:
            yield Text(f"Title: {brief(session.title)}")
        if session.spent:
            yield Text(f"Spent: {brief(session.spent)}")
        if session.metadata is not None:
            yield Text(f"Metadata: {brief(session.metadata)}")

    def _queue(self) -> Iterator[Text]:
        admitted = (event.payload for event in self.events if event.type == e.InputAdmitted.TYPE)
        contents = {each["input_id"]: brief(each["content"]) for each in admitted}
        for place, id in enumerate(self.snapshot.queue, 1):
            yield Text.assemble(f"{place:>5}  ", (one_line(id), "dim"), "  ", contents.get(id, ""))


async def load_report(
    runtime: Runtime, session_id: str, last: int = EVENTS_SHOWN, *, with_versions: bool = False
) -> _SessionReport:
    session = runtime.session(session_id)
    snapshot = await session.snapshot()
    events, unreadable = [], None
    try:
        async with aclosing(session.events(max(0, snapshot.last_seq - last))) as log:
            async for event in log:
                if event.seq > snapshot.last_seq:
                    break
                events.append(event)
    except (DependencyUnavailable, InternalError) as error:  # A lost blob, or a damaged event.
        unreadable = str(error)
    blocker, stack = None, list[str]()
    with suppress(PermissionDenied):  # A token may not reach sub-agents, or the stack.
        blocker = await find_blocker(runtime, snapshot)
        stack = await session.stack()
    versions = await app_versions(runtime) if with_versions else {}
    return _SessionReport(snapshot, blocker, stack, events, unreadable, versions)


async def app_versions(runtime: Runtime) -> dict[str, int]:
    """As `Runtime.app_versions`, but empty for a token that may not ask."""
    with suppress(PermissionDenied):
        return await runtime.app_versions()
    return {}


def envelope(event: Event) -> dict[str, Any]:
    return asdict(event) | {"sensitivity": event.sensitivity}


def _is_shown(event: Event) -> bool:
    """Whether the timeline shows the event. Most changes of state are implied by others."""
    if event.type == e.StateChanged.TYPE:
        return bool({"PAUSED", "DRAINING"} & {event.payload["from"], event.payload["to"]})
    return event.type not in _IMPLIED


def _section(title: str) -> list[Text]:
    return [Text(), Text(title, "bold")]
