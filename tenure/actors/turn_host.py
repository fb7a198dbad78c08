"""The host's end of the port to agent code."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, get_args

from tenure.actors.registry import Ask, ignore
from tenure.actors.transcript import Phase, Transcript
from tenure.kernel import commands as c
from tenure.kernel.events import Origin, SessionKey
from tenure.ports.runtime import Done
from tenure.turn import port
from tenure.turn.port import Message, Sender

if TYPE_CHECKING:
    from tenure.actors.system import System

_AGENT = Origin("agent")
_COMMANDS, _TEXT = frozenset(get_args(c.Command)), frozenset(get_args(port.Text))


class TurnHost:
    """Passes an attempt's commands to its session, and its text to listeners."""

    def __init__(self, system: System) -> None:
        self._system, self._feed = system, system.feed
        self._soon, self._ask = system.ports.scheduler.soon, system.directory.ask
        self._runs: dict[SessionKey, set[str]] = {}

    def lease(self) -> int | None:
        """Names the host's present lease. A host that has its store to itself needs none."""
        return self._system.peers.roster.lapses if self._system.peers else None

    def live_runs(self, key: SessionKey) -> frozenset[str]:
        """The runs of the session's effects that are under way in this process."""
        return frozenset(self._runs.get(key, ()))

    def send(self, sender: Sender, messages: Sequence[Message], reply: Done | None = None) -> None:
        last: Any = messages[-1]
        if type(last) in _COMMANDS:
            self._soon(self._pass_on, sender, messages, reply or ignore)
        elif type(last) in _TEXT:
            with self._feed.lock:
                self._say(sender, last)
        elif type(last) is port.CheckLease:
            self._check_lease(sender, last.lease, reply or ignore)
        elif type(last) is port.ReadHistory:
            self._read_history(sender, last, reply or ignore)
        else:
            self._soon(self._run_ended, sender.key, last.run)

    def _pass_on(self, sender: Sender, messages: Sequence[Any], reply: Done) -> None:
        key, last = sender.key, messages[-1]
        if type(last) is c.Begin and last.run:
            self._runs.setdefault(key, set()).add(last.run)
        for rider in messages[:-1]:
            self._ask(key, Ask(rider, _AGENT, root=sender.root), ignore)
        self._ask(key, Ask(last, _AGENT, root=sender.root), reply)

    def _run_ended(self, key: SessionKey, run: str) -> None:
        self._runs.get(key, set()).discard(run)
        if not self._runs.get(key):
            self._runs.pop(key, None)

    def _check_lease(self, sender: Sender, lease: int, reply: Done) -> None:
        """A host that was frozen or cut off asks the store."""
        assert self._system.peers
        roster = self._system.peers.roster
        lapses = roster.lapses
        if lease == lapses and self._system.ports.scheduler.monotonic() <= roster.lease_until:
            return reply(lease, None)

        def confirmed(owned: bool | None, error: BaseException | None) -> None:
            reply(lapses if owned else None, error)

        return self.send(sender, [c.Confirm(sender.attempt)], confirmed)

    def _read_history(self, sender: Sender, wanted: port.ReadHistory, reply: Done) -> None:
        system, scope = self._system, int(sender.root.rpartition(":")[2])
        history = partial(system.reader.history, sender.key, sender.turn)
        system.ports.readers.submit(partial(history, wanted.last, scope, wanted.calls), reply)

    def _say(self, sender: Sender, message: port.Text) -> None:
        key, turn = sender.key, f"{sender.root}/{sender.turn}"
        transcript = self._feed.transcript(key, turn)
        if transcript and transcript.attempt > sender.attempt:
            return
        match message:
            case port.ReplayText() if transcript:
                transcript.mirrored, transcript.attempt = False, sender.attempt
                transcript.replay()
            case port.RetractText(call) if transcript:
                transcript.rerun(call)
            case port.ReuseText(input_ids, calls, text) if transcript or text:
                (transcript or self._open(sender, turn, input_ids)).reuse(calls, text)
            case port.EmitText(input_ids, calls, text):
                (transcript or self._open(sender, turn, input_ids)).emit(calls, text)
            case port.KeepText(input_ids):
                (transcript or self._open(sender, turn, input_ids)).kept = True
            case port.SetPhase(input_ids, name, progress):
                transcript = transcript or self._open(sender, turn, input_ids)
                transcript.phase = Phase(name, progress, transcript.input_ids)
                self._feed.say(key, transcript.phase)

    def _open(self, sender: Sender, turn: str, input_ids: tuple[str, ...]) -> Transcript:
        transcript = self._feed.open_transcript(sender.key, turn, input_ids)
        transcript.attempt = sender.attempt
        return transcript
