"""`tenure run` at a terminal. The prompt stays open while the agent talks above it."""

from __future__ import annotations

import asyncio
import json
import os
import signal
from contextlib import aclosing, suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.patch_stdout import patch_stdout
from rich.console import Console
from rich.text import Text

from tenure.actors.transcript import Delta, Phase
from tenure.api.runtime import Runtime
from tenure.cli.answers import answer, choices
from tenure.cli.blockers import find_blocker
from tenure.cli.describe import one_line, print_lines, question_lines
from tenure.cli.output import plain
from tenure.kernel import events as e
from tenure.kernel.errors import Conflict, DependencyUnavailable, TenureError
from tenure.kernel.events import Event, Payload
from tenure.kernel.results import Admission, Pending, Receipt
from tenure.kernel.states import COMPLETED, PAUSED

_HELP = """\
/interrupt    cancel the running turn
/steer TEXT   give the running turn a hint
/retry        run a failed turn again, without repeating what it finished
/resume       go on after a pause
/quit         leave, as Ctrl-D does; an unfinished turn goes on at the next start
Start with // to send a message that begins with a slash."""
_PROMPTS = {
    "approval": "approve? [y/n] ",
    "question": "answer> ",
    "confirmation": "[done RESULT / retry / fail] ",
}
_CHILD_POLL_SECONDS = 0.5
_RECENT_EVENTS = 16


async def chat(session_id: str, agent: str | None, agents: list[str], runtime: Runtime) -> int:
    with patch_stdout(raw=True):
        await _Chat(runtime, session_id, agent).run(agents)
    return 0


class _Interrupted(Exception):
    """Raised by the prompt for Ctrl-C, which it gets as a key and not as a signal."""


class _Chat:
    def __init__(self, runtime: Runtime, session_id: str, agent: str | None) -> None:
        self._runtime, self._session = runtime, runtime.session(session_id, agent=agent)
        self._prompt = PromptSession[str](
            self._message, erase_when_done=True, interrupt_exception=_Interrupted
        )
        self._text, self._printed = "", 0
        """The turn's text. What follows its last newline is shown above the prompt, unprinted."""
        self._status = self._draft = ""
        self._question: Pending | None = None
        self._changed = asyncio.Event()

    async def run(self, agents: list[str]) -> None:
        await self._session.create()
        snapshot = await self._session.snapshot()
        if snapshot.agent not in agents or snapshot.state is COMPLETED:
            why = "is closed" if snapshot.agent in agents else f"is for agent {snapshot.agent!r}"
            raise Conflict(f"Session {self._session.id!r} {why}.", "Name another with --session.")
        _note(f"Session {self._session.id!r}. /help lists commands; Ctrl-D leaves.")
        if snapshot.running:
            _note(f"Turn {snapshot.turns} was not finished, and goes on.")
            self._status = "working"
        else:
            await self._show_last_turn(snapshot.last_seq)
        works = self._read_input(), self._follow(snapshot.last_seq), self._find_questions()
        tasks = [asyncio.create_task(work) for work in works]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            self._end_line()

    # ---- What the person types ----

    def _message(self) -> StyleAndTextTuples:
        unfinished = plain(self._text[self._printed :]).expandtabs()
        above: StyleAndTextTuples = []
        if unfinished:
            above = [("", f"{unfinished}\n")]
        elif self._status and not self._question:
            above = [("italic ansibrightblack", f"{self._status}…\n")]
        return [*above, ("bold", _PROMPTS[self._question.kind] if self._question else "> ")]

    async def _read_input(self) -> None:
        while True:
            draft = ""
            if not self._question:
                draft, self._draft = self._draft, ""
            try:
                typed = await self._prompt.prompt_async(
                    default=draft, handle_sigint=False, set_exception_handler=False
                )
            except EOFError:
                return
            except _Interrupted:
                os.kill(os.getpid(), signal.SIGINT)
                await asyncio.Future()
            if typed.strip() in ("/quit", "/exit"):
                return
            if typed.strip():
                print_lines([Text(plain(f"{self._message()[-1][1]}{typed}"), "bold")])
                try:
                    await self._on_input(typed)
                except TenureError as error:
                    _note(str(error), "red")

    async def _on_input(self, typed: str) -> None:
        if typed.startswith("/") and not typed.startswith("//"):
            await self._command(*typed.strip().partition(" ")[::2])
        elif asked := self._question:
            await answer(self._runtime, asked, typed.removeprefix("/"))
            if self._question == asked:  # The next one may be showing already.
                self._question = None
            self._changed.set()
        else:
            _show_receipt(await self._session.send(typed.removeprefix("/")))

    async def _command(self, name: str, rest: str) -> None:
        if name == "/interrupt":
            if not await self._session.interrupt():
                _note("No turn is running.")
        elif name == "/steer" and rest:
            _show_receipt(await self._session.steer(rest))
        elif name == "/retry":
            _show_receipt(await self._session.retry())
        elif name == "/resume":
            await self._session.resume()
        else:
            _note(_HELP)

    # ---- What the session does ----

    async def _show_last_turn(self, until: int) -> None:
        """Prints the last turn's end, which a kill or this start's recovery may have hidden."""
        recent = [event async for event in self._session.events(max(0, until - _RECENT_EVENTS))]
        if ends := [each for each in recent if each.type == e.TurnEnded.TYPE and each.seq <= until]:
            _note(f"Turn {ends[-1].payload['turn']} ended with:")
            self._end_turn(ends[-1].payload)

    async def _follow(self, after: int) -> None:
        async with aclosing(self._session.watch(after)) as notifications:
            async for notification in notifications:
                if isinstance(notification, Delta):
                    self._on_delta(notification)
                elif isinstance(notification, Phase):
                    share = "" if notification.progress is None else f" {notification.progress:.0%}"
                    self._status = one_line(notification.name) + share
                else:
                    self._on_event(notification)
                self._prompt.app.invalidate()

    def _on_delta(self, delta: Delta) -> None:
        if len(self._text) - delta.discard < self._printed:
            _note("A step ran again, and its text starts over:")
            self._printed = 0
        self._text = delta.apply(self._text)
        if (end := self._text.rfind("\n", self._printed)) >= 0:
            print(plain(self._text[self._printed : end]))
            self._printed = end + 1

    def _end_line(self) -> None:
        if rest := self._text[self._printed :]:
            print(plain(rest))
        self._printed = len(self._text)

    def _on_event(self, event: Event) -> None:
        data = event.payload
        if event.type in (e.TurnStarted.TYPE, e.TurnResumed.TYPE):
            self._status = "working"
        elif event.type == e.TurnEnded.TYPE:
            self._end_turn(data)
        elif event.type == e.InputDropped.TYPE:
            _note(f"A waiting message was dropped. {data['reason']}")
        elif event.type == e.ApprovalExpired.TYPE:
            _note(f"No one answered in time, so {data['name']!r} is denied.")
        elif event.type == e.QuestionExpired.TYPE:
            _note("No one answered the question in time.")
        if data.get("kind") != "step":
            self._changed.set()

    def _end_turn(self, ended: Payload) -> None:
        self._end_line()
        text, output = self._text.strip(), ended.get("output")
        self._text, self._printed, self._status = "", 0, ""
        if ended["outcome"] == "failed":
            _note(ended.get("traceback", "").rstrip() or ended["error"], "red")
            _note("The turn failed. /retry runs it again.")
        elif ended["outcome"] != "succeeded":
            _note(ended.get("error", "The turn was cancelled."))
        elif isinstance(output, str):
            if not text.endswith(output.strip()):
                print(plain(output))
        elif output is not None:
            print(plain(json.dumps(output, ensure_ascii=False, indent=2)))
        print()

    async def _find_questions(self) -> None:
        """Keeps the open question current. It polls for a sub-agent's, which is in another log."""
        paused = None
        while True:
            self._changed.clear()
            timeout: float | None = _CHILD_POLL_SECONDS
            with suppress(DependencyUnavailable):
                snapshot = await self._session.snapshot()
                blocker = await find_blocker(self._runtime, snapshot)
                if self._changed.is_set():
                    continue
                self._show_question([*(blocker.pending if blocker else []), *snapshot.pending])
                was = paused
                paused = blocker.waiting_for if blocker and blocker.state is PAUSED else None
                if paused and paused != was:
                    _note(f"Waiting for: {paused} /resume goes on.", "yellow")
                timeout = timeout if snapshot.children else None
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), timeout)

    def _show_question(self, open_questions: list[Pending]) -> None:
        if self._question in open_questions or not (self._question or open_questions):
            return
        # What was being typed was not meant for this question, and must never answer it.
        buffer = self._prompt.default_buffer
        if self._prompt.app.is_running and not self._prompt.app.is_done:
            self._draft = self._draft if self._question else buffer.text
            buffer.reset()
        self._question = next(iter(open_questions), None)
        if self._question:
            self._end_line()
            print_lines(question_lines(self._question))
            _note(f"  {choices(self._question)}")
        self._prompt.app.invalidate()


def _show_receipt(receipt: Receipt) -> None:
    if receipt.status is Admission.REJECTED:
        _note(f"Not sent: {receipt.reason} {receipt.suggestion}", "red")
    elif receipt.status is Admission.COALESCED:
        _note("Joined with the message that is waiting.")
    elif receipt.status is Admission.QUEUED:
        _note(f"Queued at position {receipt.position}.")


def _note(text: str, style: str = "dim") -> None:
    Console().print(Text(plain(text), style))
