"""`tenure run` in a pipe: every line is answered once, and each session's in order.

A thread reads ahead by a bounded window. Each session with lines in that window has a lane, where
one task sends them as fast as there is room and another prints their results.
"""

from __future__ import annotations

import asyncio
import os
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

from tenure.api.runtime import Runtime
from tenure.api.session import Session
from tenure.cli.blockers import find_blocker, unblock_commands
from tenure.cli.output import echo
from tenure.cli.run.formats import InputLine, JsonLines, TextLines
from tenure.cli.run.line_ids import LineIds
from tenure.cli.run.questions import answered_since, open_questions
from tenure.integrations.chat import is_for_next_message
from tenure.kernel.errors import DependencyUnavailable, InvalidArgument, NotFound, TenureError
from tenure.kernel.results import Admission, Outcome, Receipt, Result, Snapshot
from tenure.kernel.states import PAUSED
from tenure.values.data import BYTES_MAX, to_data

LINE_MAX = 2 * BYTES_MAX
WINDOW_LINES = 4096
WINDOW_CHARACTERS = 32 * 1024 * 1024

_FIRST_POLL, _LONGEST_POLL = 0.2, 3.0
_POLLS_A_SECOND = 100
"""Over all lanes. Results are late when the host is busy, and polling must not add to that."""


class _Window:
    """Counts the lines that are read and not yet answered. The reading thread waits on it."""

    def __init__(self) -> None:
        self._lines = self._characters = 0
        self._changed = threading.Condition()

    def enter(self, size: int) -> None:
        with self._changed:
            self._lines += 1
            self._characters += size

    def leave(self, size: int) -> None:
        with self._changed:
            self._lines -= 1
            self._characters -= size
            self._changed.notify()

    def wait_for_room(self) -> None:
        with self._changed:
            self._changed.wait_for(
                lambda: self._lines < WINDOW_LINES and self._characters < WINDOW_CHARACTERS
            )


@dataclass
class _Lane:
    """The lines of one session that are on their way."""

    session: Session
    unsent: asyncio.Queue[InputLine] = field(default_factory=asyncio.Queue)
    sent: asyncio.Queue[tuple[InputLine, Receipt | TenureError | None]] = field(
        default_factory=asyncio.Queue
    )
    """With the answer to each. None stands for a line that was kept back from a blocked session."""
    unanswered: int = 0
    unreceived: int = 0
    """How many of its lines have no receipt yet, and so may be missing from a snapshot."""
    waiting: dict[str, InputLine] = field(default_factory=dict)
    """The lines that are sent or being sent, by input id, until they are answered."""
    asked_by: set[str] = field(default_factory=set)
    """The inputs of the turn whose text question was last seen with no line to answer it."""
    asking: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Keeps questions printed in the order in which they are answered."""
    progressed: asyncio.Event = field(default_factory=asyncio.Event)

    def is_next_to_answer(self, line: InputLine) -> bool:
        """Whether a question has been shown, and no earlier line may be queued to answer it."""
        if line.policy or not self.asked_by:
            return False
        return all(id in self.asked_by for id in self.waiting if id != line.input_id)


@dataclass
class PipeRunner:
    """Sends each line of `source` as an input, and writes each result to `sink`."""

    format: JsonLines | TextLines
    source: int
    sink: int
    home: Path
    agent: str | None
    agents: list[str]
    flags: str

    def __post_init__(self) -> None:
        self._ids, self._window = LineIds(self.home), _Window()
        self._lanes: dict[str, _Lane] = {}
        self._blocked: dict[str, str] = {}
        self._errors = self._duplicates = 0
        self._store_down = self._all_answered = self._all_read = False
        self._shown: dict[str, str] = {}
        """The text question that was last printed for each session."""

    async def run(self, runtime: Runtime) -> int:
        """Returns the exit status."""
        texts: asyncio.Queue[str | OSError | None] = asyncio.Queue()
        loop, self._runtime = asyncio.get_running_loop(), runtime
        threading.Thread(target=self._read, args=(loop, texts), daemon=True).start()
        try:
            async with asyncio.TaskGroup() as self._tasks:
                number = 0
                while (text := await texts.get()) is not None:
                    if isinstance(text, OSError):
                        raise text
                    self._enqueue(number := number + 1, text)
                self._ids.end_of_input()
                self._all_read = True
        except ExceptionGroup as group:
            match error := group.exceptions[0]:
                case BrokenPipeError():
                    return 128 + signal.SIGPIPE
                case OSError():
                    raise DependencyUnavailable(
                        f"Reading or writing lines failed: {error}.",
                        "Mend that, and give the same input again: it goes on where it stopped.",
                    ) from None
            raise error from None
        if self._duplicates > 1:
            _say(f"lines that were sent before, and so did not run again: {self._duplicates}.")
        self._all_answered = not self._blocked
        if self._all_answered and self._errors and self._ids.in_use:
            _say("this run has ended. Its lines with no input_id run again if you give them again.")
        return 1 if self._errors or self._blocked else 0

    def finish(self) -> None:
        """Ends the run, after which the same lines are new input."""
        if self._all_answered:
            self._ids.finish()

    # ---- Reading ----

    def _read(
        self, loop: asyncio.AbstractEventLoop, texts: asyncio.Queue[str | OSError | None]
    ) -> None:
        try:
            with open(self.source, encoding="utf-8-sig", errors="surrogateescape") as file:
                for text in _lines_of(file):
                    self._window.enter(len(text))
                    loop.call_soon_threadsafe(texts.put_nowait, text)
                    self._window.wait_for_room()
        except OSError as error:
            loop.call_soon_threadsafe(texts.put_nowait, error)
        loop.call_soon_threadsafe(texts.put_nowait, None)

    def _enqueue(self, number: int, text: str) -> None:
        try:
            line = self._parse(number, text)
        except InvalidArgument as error:
            self._report_error(number, str(error))
            line = None
        if line is None:
            return self._window.leave(len(text))
        lane = self._lanes.get(line.session)
        if lane is None:
            session = self._runtime.session(line.session, agent=self.agent)
            lane = self._lanes[line.session] = _Lane(session)
            self._tasks.create_task(self._print_results(lane))
        lane.unanswered += 1
        lane.unreceived += 1
        return lane.unsent.put_nowait(line)

    def _parse(self, number: int, text: str) -> InputLine | None:
        if len(text) > LINE_MAX:
            raise InvalidArgument(
                f"It is longer than {LINE_MAX:,} characters.", "Pass a reference to large data."
            )
        if text.isspace():
            return None
        try:
            text.encode()
        except UnicodeError:
            raise InvalidArgument("It is not UTF-8 text.", "Save the input as UTF-8.") from None
        line = self.format.read(number, text)
        if not line.input_id:
            line.content = to_data(line.content, "The content")
            line.input_id = self._ids.id_for(line)
        return line

    # ---- Sending ----

    async def _send_lines(self, lane: _Lane) -> None:
        while True:
            line = await lane.unsent.get()
            lane.waiting[line.input_id] = line
            lane.sent.put_nowait((line, await self._send(lane, line)))
            lane.unreceived -= 1

    async def _send(self, lane: _Lane, line: InputLine) -> Receipt | TenureError | None:
        """Sends a line, waiting for room in the queue. It has an id, so resending is safe."""
        while line.session not in self._blocked:
            lane.progressed.clear()
            try:
                if lane.is_next_to_answer(line):
                    receipt = await self._offer_as_answer(lane, line)
                else:
                    receipt = await _offer(lane.session, line, as_answer=False)
            except TenureError as error:
                if not error.retryable:
                    return error
                receipt = Receipt.rejecting(line.input_id, error)
            down = receipt.code == DependencyUnavailable.code
            if down and not self._store_down:
                _say(f"waiting for the store: {receipt.reason}")
            self._store_down = down
            if receipt.retry_after_ms is None:
                return receipt
            try:
                await asyncio.wait_for(lane.progressed.wait(), receipt.retry_after_ms / 1000)
            except TimeoutError:
                await self._is_blocked(lane.session, None)
        return None

    # ---- Answering ----

    async def _print_results(self, lane: _Lane) -> None:
        sender = self._tasks.create_task(self._send_lines(lane))
        while lane.unanswered:
            line, receipt = await lane.sent.get()
            await self._answer(lane.session, line, receipt)
            lane.waiting.pop(line.input_id, None)
            lane.unanswered -= 1
            lane.progressed.set()
            self._window.leave(line.size)
        del self._lanes[lane.session.id]
        self._shown.pop(lane.session.id, None)
        sender.cancel()

    async def _answer(
        self, session: Session, line: InputLine, receipt: Receipt | TenureError | None
    ) -> None:
        if isinstance(receipt, TenureError):
            self._report_error(line.number, str(receipt))
        elif receipt and receipt.status is Admission.REJECTED:
            self._report_error(line.number, reason := f"{receipt.reason} {receipt.suggestion}")
            self._print(self.format.write(line, "rejected", None, reason))
        elif receipt and (result := await self._result(session, line.input_id)):
            if receipt.duplicate and not self._duplicates:
                _say(f"line {line.number} was sent before, so it does not run again.")
            self._duplicates += receipt.duplicate
            if result.outcome is Outcome.FAILED:
                self._report_error(line.number, f"Its turn failed: {result.error}")
            elif result.outcome is not Outcome.SUCCEEDED:
                _say(f"line {line.number}: {result.outcome}: {result.error}")
            self._print(self.format.write(line, result.outcome, result.output, result.error))
        else:
            _say(f"line {line.number}: blocked, with session {session.id!r}.")
            self._print(self.format.write(line, "blocked", None, self._blocked[session.id]))

    async def _result(self, session: Session, input_id: str) -> Result | None:
        """Waits for the input's result. None if that cannot come until a person acts."""
        result = asyncio.ensure_future(session.result(input_id))
        timeout, poll, polled_at = _FIRST_POLL, session.id in self._blocked, time.monotonic()
        try:
            while not (poll and await self._is_blocked(session, input_id)):
                await asyncio.wait([result], timeout=timeout)
                if result.done():
                    return result.result()
                timeout, now = min(2 * timeout, _LONGEST_POLL), time.monotonic()
                if poll := now - polled_at >= len(self._lanes) / _POLLS_A_SECOND:
                    polled_at = now
            return None
        finally:
            result.cancel()

    async def _is_blocked(self, session: Session, input_id: str | None) -> bool:
        """Whether the session waits for a person. An input that has ended is never blocked."""
        has_all_lines = self._all_read and not self._lanes[session.id].unreceived
        try:
            snapshot = await session.snapshot()
            if input_id is not None and input_id not in (*snapshot.running, *snapshot.queue):
                return False
            blocker = await find_blocker(self._runtime, snapshot)
            if (
                blocker
                and session.id not in self._blocked
                and await self._may_answer(snapshot, blocker, has_all_lines)
            ):
                return False
        except (DependencyUnavailable, NotFound):
            return False
        if session.id not in self._blocked:
            if blocker:
                why = [f"{item.name!r}: {item.reason}" for item in blocker.pending if item.reason]
                self._block(
                    session, blocker.waiting_for, [*why, *unblock_commands(blocker, self.flags)]
                )
            elif snapshot.agent not in self.agents:
                self._block(session, f"A host that runs its agent, {snapshot.agent!r}.", [])
        return session.id in self._blocked

    async def _may_answer(self, snapshot: Snapshot, blocker: Snapshot, has_all_lines: bool) -> bool:
        """Has the session's next line answer its text question. False if no line ever will.

        With `has_all_lines`, the last line had reached the session before the snapshot was taken.
        """
        if not any(map(is_for_next_message, blocker.pending)) or blocker.state is PAUSED:
            return False
        if blocker is not snapshot and not snapshot.text_question:
            return True  # The question is on its way from the sub-agent, or the answer to it.
        lane = self._lanes[snapshot.session_id]
        for line in filter(None, map(lane.waiting.get, snapshot.queue)):
            if line.policy is None:
                await self._offer_as_answer(lane, line)
                return True
        await self._show_next_question(lane)
        return not (has_all_lines or snapshot.queue)

    async def _show_next_question(self, lane: _Lane) -> None:
        """Prints the question that a line would answer, for a writer that waits to read it."""
        async with lane.asking:
            snapshot = await lane.session.snapshot()
            self._show(lane, snapshot.text_question, await open_questions(self._runtime, snapshot))
            lane.asked_by = set(snapshot.running)

    async def _offer_as_answer(self, lane: _Lane, line: InputLine) -> Receipt:
        """The session chooses which question the line answers, so its log says which to print."""
        async with lane.asking:
            before = await lane.session.snapshot()
            known = await open_questions(self._runtime, before)
            receipt = await _offer(lane.session, line, as_answer=True)
            answered, newer = await answered_since(lane.session, before.last_seq, line.input_id)
            self._show(lane, answered, known | newer)
            return receipt

    def _show(self, lane: _Lane, id: str | None, questions: dict[str, str]) -> None:
        if id in questions and self._shown.get(lane.session.id) != id:
            self._shown[lane.session.id] = id
            _say(f"session {lane.session.id!r} asks: {questions[id]}")

    def _block(self, session: Session, waiting_for: str, advice: list[str]) -> None:
        self._blocked[session.id] = f"Waiting for: {waiting_for}"
        heading = f"session {session.id!r} is blocked. {self._blocked[session.id]}"
        _say("\n  ".join([heading, *advice, "Then give the same input again."]))

    def _report_error(self, number: int, problem: str) -> None:
        self._errors += 1
        _say(f"line {number}: {problem}")

    def _print(self, text: str) -> None:
        """Writes unbuffered, so that a kill loses no line and a slow reader slows the run."""
        data = memoryview(text.encode())
        while data:
            data = data[os.write(self.sink, data) :]


async def _offer(session: Session, line: InputLine, as_answer: bool) -> Receipt:
    return await session.send(
        line.content, input_id=line.input_id, policy=line.policy, as_answer=as_answer
    )


def _lines_of(file: TextIO) -> Iterator[str]:
    """The file's lines. One that is too long is cut, just past the limit."""
    while text := file.readline(LINE_MAX + 1):
        rest = text
        while len(rest) > LINE_MAX and not rest.endswith("\n"):
            rest = file.readline(LINE_MAX + 1)
        yield text


def _say(text: str) -> None:
    echo(f"tenure: {text}", err=True)
