"""Records what is seen from outside the runtime: receipts, answers, and code that really ran.

The checker holds these notes against the log. A note is a small JSON mapping with `saw`, `session`
and, by what was seen:

| `saw`     | Fields                                   | Meaning                               |
|-----------|------------------------------------------|---------------------------------------|
| `receipt` | `input`, `accepted`                      | A caller got a receipt.               |
| `result`  | `input`, `outcome`                       | A caller got a result.                |
| `verdict` | `id`, `action`, `verdict`                | A person is about to settle an effect.|
| `turn`    | `turn`, `attempt`, `inputs`, `beside`    | The agent function was entered.       |
| `ran`     | `action`, `name`                         | An effect's function was entered.     |
| `landed`  | `action`, `what`, `idempotent`           | An effect changed the world.          |
| `late`    | `what`                                   | An effect began after its agent ended.|
| `limited` | `began`, `ended`, `pid`                  | An effect ran under the shared limit. |
| `wrong`   | `detail`                                 | An agent or caller was misinformed.   |
| `commit`  | `epoch`, `owner`                         | The store took an append.             |

Random programs add notes of their own, which `tenure.testing.programs.run` lists.
"""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from tenure.actors.wiring import Observer
from tenure.api.session import Session
from tenure.kernel.events import Json, Payload, SessionKey
from tenure.kernel.identity import digest
from tenure.kernel.model import EFFECT
from tenure.kernel.results import Pending
from tenure.kernel.transaction import AttemptSpec
from tenure.turn.frames import action_id


class Violation(NamedTuple):
    """A broken invariant, which a checker has found in the notes or the log."""

    invariant: str
    session: str
    detail: str

    def __str__(self) -> str:
        return f"{self.invariant}: session {self.session!r}: {self.detail}"


def grouped(notes: Iterable[Payload], field: str) -> dict[str, list[Payload]]:
    """The notes by their value of `field`. Any other value has an empty list."""
    groups = defaultdict(list)
    for note in notes:
        groups[note[field]].append(note)
    return groups


class Recorder:
    """Keeps a test's notes in memory."""

    def __init__(self) -> None:
        self.notes: list[Payload] = []

    def note(self, saw: str, session: str, **fields: Json) -> None:
        self.notes.append({"saw": saw, "session": session, **fields})

    def notes_for(self, session: str) -> Iterable[Payload]:
        return [note for note in self.notes if note["session"] == session]

    def seen(self, saw: str, session: str = "", **fields: Json) -> list[Payload]:
        """A session's notes of one kind that have these fields. Those of hosts have no session."""
        notes = (note for note in self.notes_for(session) if note["saw"] == saw)
        return [note for note in notes if fields.items() <= note.items()]

    async def resolve(
        self, session: Session, question: Pending, verdict: Any, result: Json
    ) -> None:
        """Settles an uncertain effect as a person would, and notes that first."""
        self.note("verdict", session.id, id=question.id, action=question.action_id, verdict=verdict)
        await session.resolve(question.id, verdict, result)

    def observer(
        self, cancel_timeout: float, now: Callable[[], float] = time.monotonic
    ) -> Observer:
        """Notes every turn and effect that its host runs."""
        running: dict[SessionKey, dict[asyncio.Task[Any], tuple[int, float]]] = {}

        @contextmanager
        def turn(spec: AttemptSpec) -> Iterator[None]:
            task, others = asyncio.current_task(), running.setdefault(spec.key, {})
            assert task
            # Code that ignores its cancellation may be left behind, but only after the deadline.
            beside = [
                attempt
                for other, (attempt, began) in others.items()
                if not other.cancelling() or now() - began < cancel_timeout
            ]
            fields = {"turn": spec.turn, "attempt": spec.attempt, "inputs": spec.input_ids}
            self.note("turn", spec.key.id, **fields, beside=beside)
            others[task] = spec.attempt, now()
            try:
                yield
            finally:
                del others[task]
                if not others:
                    del running[spec.key]

        def observing(kind: str, name: str, spec: AttemptSpec) -> Any:
            if kind == EFFECT:
                self.note("ran", spec.key.id, action=action_id(), name=name)
            return turn(spec) if kind == "turn" else nullcontext()

        return Observer(around_code=observing)


class FileRecorder(Recorder):
    """Keeps notes on disk for processes that may be killed: a file a session, a write a note."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._of_hosts: list[Payload] = []
        self._read_to = 0

    def note(self, saw: str, session: str, **fields: Json) -> None:
        # Each note starts its own line, so that one that a kill cut short spoils no other.
        line = b"\n" + to_json({"saw": saw, "session": session, **fields})
        with open(self.folder / digest(session), "ab", buffering=0) as file:
            file.write(line)

    def notes_for(self, session: str) -> Iterable[Payload]:
        path = self.folder / digest(session)
        if session or not path.exists():
            return _read(path)
        with open(path, "rb") as file:  # The hosts' notes are many, and are looked at often.
            file.seek(self._read_to)
            whole, _, last = file.read().rpartition(b"\n")
        self._read_to += len(whole)
        self._of_hosts += _parsed(whole.splitlines())
        return [*self._of_hosts, *_parsed([last])]

    def all_notes(self) -> Iterator[Payload]:
        for path in self.folder.iterdir():
            yield from _read(path)


def _read(path: Path) -> Iterator[Payload]:
    """Reads a line at a time, lest one session's many notes count as the host's memory."""
    if path.exists():
        with open(path, "rb") as lines:
            yield from _parsed(lines)


def _parsed(lines: Iterable[bytes]) -> Iterator[Payload]:
    for line in lines:
        with suppress(ValueError):
            yield from_json(line)
