"""The host's end of the port to agent code."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from tenure.actors.hub import Hub
from tenure.actors.registry import Ask, Registry, ignore
from tenure.actors.transcript import Phase
from tenure.journal.reading import Reader
from tenure.kernel import commands as c
from tenure.kernel.events import Origin, Payload, SessionKey
from tenure.kernel.results import PastTurn
from tenure.ports.runtime import Done, Executor, Scheduler
from tenure.turn import port
from tenure.turn.port import AttemptId, Message

if TYPE_CHECKING:
    from tenure.actors.shares import Shares

_AGENT = Origin("agent")
_AWAITED = frozenset({c.RecordStep, c.Begin, c.End})
"""Commands whose task waits for their result, and so loses nothing if they are deferred."""


class _Lease(Protocol):
    """This host's lease among several."""

    @property
    def lapses(self) -> int:
        """How often it has run out. That number names the present lease."""

    @property
    def lease_until(self) -> float: ...


class TurnHost:
    """Passes an attempt's commands to its session, and its text to listeners.

    It also keeps what outlasts a session's actor or spans many: the effects that are running in
    this process, and the order in which suspended attempts are evicted from memory.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        registry: Registry,
        hub: Hub,
        readers: Executor,
        reader: Reader,
        max_waiting: int,
        lease: _Lease | None,
        shares: Shares | None = None,
    ) -> None:
        self._scheduler, self._registry, self._hub = scheduler, registry, hub
        self._readers, self._reader = readers, reader
        self._max_waiting, self._lease, self._shares = max_waiting, lease, shares
        self.has_orphans = False
        """Processes of an earlier host could not be ended, so its effects may still land."""
        self._runs: dict[SessionKey, set[str]] = {}
        self._waiting: OrderedDict[SessionKey, Callable[[], None]] = OrderedDict()

    def note_orphans(self) -> None:
        self.has_orphans = True

    # ---- For sessions ----

    def lease(self) -> int | None:
        """Names the host's present lease. A host that has its store to itself needs none."""
        return self._lease.lapses if self._lease else None

    def keep_waiting(self, key: SessionKey, evict: Callable[[], None]) -> None:
        """Counts a suspended attempt. Past `max_waiting`, the longest waiting one is evicted."""
        self._waiting[key] = evict
        if len(self._waiting) > self._max_waiting:
            self._waiting.popitem(last=False)[1]()

    def stop_waiting(self, key: SessionKey) -> None:
        self._waiting.pop(key, None)

    def live_runs(self, key: SessionKey) -> frozenset[str]:
        """The runs of the session's effects that are under way in this process."""
        return frozenset(self._runs.get(key, ()))

    # ---- For attempts ----

    def send(
        self, sender: AttemptId, messages: Sequence[Message], reply: Done | None = None
    ) -> None:
        last: Any = messages[-1]
        if type(last) in _AWAITED:
            self._scheduler.defer(self._pass_on, sender, messages, reply or ignore)
        elif isinstance(last, (port.EditText, port.SetPhase)):
            with self._hub.lock:
                self._say(sender, last)
        elif type(last) is port.CheckLease:
            self._check_lease(sender, last.lease, reply or ignore)
        elif type(last) is port.ReadHistory:
            self._readers.submit(partial(history_for, self._reader, sender, last), reply or ignore)
        elif type(last) is port.UseLimit:
            self._scheduler.soon(self._use_limit, sender, last, reply or ignore)
        elif type(last) is port.RunEnded:
            self._scheduler.soon(self._run_ended, sender.key, last.run)
        else:
            self._scheduler.soon(self._pass_on, sender, messages, reply or ignore)

    def lease_holds(self, lease: int) -> bool:
        assert self._lease
        # The time comes first: a lease that lapses and is renewed meanwhile has another number.
        in_time = self._scheduler.monotonic() <= self._lease.lease_until
        return in_time and lease == self._lease.lapses

    def _pass_on(self, sender: AttemptId, messages: Sequence[Any], reply: Done) -> None:
        key, root, _, _ = sender
        *riders, last = messages
        if type(last) is c.Begin and last.run:
            self._runs.setdefault(key, set()).add(last.run)
        for rider in riders:
            self._registry.ask(key, Ask(rider, _AGENT, root=root), ignore)
        self._registry.ask(key, Ask(last, _AGENT, root=root), reply)

    def _run_ended(self, key: SessionKey, run: str) -> None:
        self._runs.get(key, set()).discard(run)
        if not self._runs.get(key):
            self._runs.pop(key, None)
        if self._shares:
            self._shares.run_ended(key, run)

    def _use_limit(self, sender: AttemptId, message: port.UseLimit, reply: Done) -> None:
        return self._shares.use(sender, message, reply) if self._shares else reply([], None)

    def _check_lease(self, sender: AttemptId, lease: int, reply: Done) -> None:
        """Answers while the lease holds. A host that was frozen or cut off asks the store."""
        assert self._lease
        lapses = self._lease.lapses
        if self.lease_holds(lease):
            return reply(lease, None)

        def confirmed(owned: bool | None, error: BaseException | None) -> None:
            reply(lapses if owned else None, error)

        return self.send(sender, [c.CheckOwner(sender.attempt)], confirmed)

    def _say(self, sender: AttemptId, message: port.EditText | port.SetPhase) -> None:
        """Applies a message to the turn's transcript, which is made when there is first a need."""
        key, turn = sender.key, f"{sender.root}/{sender.turn}"
        transcript = self._hub.transcript(key, turn)
        if transcript is None:
            if isinstance(message, port.EditText) and not (message.text or message.verb == "keep"):
                return
            transcript = self._hub.open_transcript(key, turn, message.input_ids)
            transcript.attempt = sender.attempt
        elif transcript.attempt > sender.attempt:
            return
        if isinstance(message, port.SetPhase):
            ids = transcript.input_ids
            transcript.phase = Phase(message.name, message.progress, ids, message.reasoning)
            self._hub.publish_live(key, transcript.phase)
        elif message.verb == "emit":
            transcript.emit(message.calls, message.text)
        elif message.verb == "reuse":
            transcript.reuse(message.calls, message.text)
        elif message.verb == "retract":
            transcript.retract(message.calls[-1])
        elif message.verb == "replay":
            transcript.mirrored, transcript.attempt = False, sender.attempt
            transcript.replay()
        else:
            transcript.kept = True


def history_for(
    reader: Reader, sender: AttemptId, wanted: port.ReadHistory
) -> tuple[list[PastTurn], Payload]:
    """The finished turns that an attempt has asked for, and its next bookmark. It blocks."""
    scope, history = int(sender.root.rpartition(":")[2]), reader.history(sender.key)
    if wanted.bookmark is not None:
        return history.since(wanted.bookmark, wanted.last, sender.turn, wanted.skip, scope)
    return history.turns(wanted.last, sender.turn, wanted.calls, wanted.skip, scope), {}
