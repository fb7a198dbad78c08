"""The results that an agent got in one run and its decisions, in terms that all runs share."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import dataclass, field, replace
from math import ceil
from typing import NamedTuple

from tenure.journal.reading import Reader
from tenure.kernel import events as e
from tenure.kernel.events import Event, Json, Payload, SessionKey
from tenure.kernel.model import EFFECT, TIMER
from tenure.kernel.results import Result
from tenure.testing.crashes.tracer import CallTracer, _CallInfo
from tenure.testing.invariants import log_of

_ANSWERS = (
    e.ApprovalGranted.TYPE,
    e.ApprovalDenied.TYPE,
    e.ApprovalDeniedHeadless.TYPE,
    e.ApprovalExpired.TYPE,
)
_RESULTS = (e.ItemCompleted.TYPE, e.ItemFailed.TYPE, *_ANSWERS)


@dataclass(frozen=True)
class Trial:
    """One run of the agent. `crash` says where it was crashed, and is None if it was not."""

    crash: str | None
    result: Result
    effects: Counter[str]
    """By name, the effects that ran. Runs that share an action id count as one."""
    events: list[Event]
    replayed: bool = False
    """The turn was taken out of memory at every wait."""
    answers: list[str] = field(default_factory=list)
    """The approvals in the order in which they were answered, each by its name and preview."""
    state: Json = None
    """The final `turn.state`."""
    decisions: Counter[str] = field(default_factory=Counter)
    """The approvals, effects and children with their data, and the timeouts that fired."""
    raced: bool = False
    """Calls ended in another order than in the run that this one is compared with."""


class _CallResult(NamedTuple):
    """A call's result."""

    title: str
    place: str
    call: str
    """Its kind, name and data, whichever task made it."""
    value: str
    expired: bool = False


class _Decision(NamedTuple):
    """An approval that was asked, an effect or a child that was started, or a timeout's firing."""

    title: str
    place: str
    data: Payload
    after: int
    """How many results came before it."""

    def __str__(self) -> str:
        given = " and ".join(f"{name} {as_text(value)}" for name, value in self.data.items())
        return f"{self.title} with {given}" if given else self.title


@dataclass
class _TurnHistory:
    content: str = ""
    results: list[_CallResult] = field(default_factory=list)
    decided: list[_Decision] = field(default_factory=list)
    begun: set[str] = field(default_factory=set)
    """The `place` and the `call` of everything that it waited for, finished or not."""
    state: Json = None


class RunHistory:
    """One run, read from its logs. It completes `trial` with the state and the decisions."""

    def __init__(self, reader: Reader, tracer: CallTracer, trial: Trial) -> None:
        self.tracer = tracer
        keys = sorted(reader.every_key(), key=lambda key: -len(key.id))
        self._children = {key.id: place for key in keys if (place := tracer.place_of(key.id))}
        self.turns = {tracer.place_of(key.id): self._read(reader, key) for key in keys}
        """By the place of the call that started each. The first agent's has the empty place."""
        decisions = Counter(str(each) for turn in self.turns.values() for each in turn.decided)
        self.trial = replace(trial, state=self.turns[""].state, decisions=decisions)

    def _read(self, reader: Reader, key: SessionKey) -> _TurnHistory:
        turn = _TurnHistory(state=self._portable(reader.load(key).session.data))
        calls = {id: call for id, call in self.tracer.asked.items() if call.session == key.id}
        decided: dict[tuple[str, str], _Decision] = {}
        for event in log_of(reader, key):
            payload = event.payload
            if event.type == e.InputAdmitted.TYPE:
                turn.content = as_text(self._portable(payload.get("content")))
            elif event.type == e.ItemStarted.TYPE and payload["kind"] == TIMER:
                place = f"{payload['task']}/timeout of {ceil(payload['seconds'])} s"
                calls[payload["call"]] = _CallInfo(key.id, place, TIMER, TIMER, place)
            id = payload.get("call") or payload.get("body", {}).get("call")
            if (call := calls.get(id)) is None:
                continue
            title = "a timeout's firing" if call.kind == TIMER else f"{call.kind} {call.name!r}"
            if (data := _decision(event, call)) is not None:
                decision = _Decision(title, call.place, self._portable(data), len(turn.results))
                decided.setdefault((id, str(decision)), decision)
            if event.type in _RESULTS:
                value = as_text(self._portable(_outcome(event)))
                expired = event.type == e.ApprovalExpired.TYPE
                result = _CallResult(title, call.place, self._describe(call), value, expired)
                turn.results.append(result)
        turn.decided = list(decided.values())
        turn.begun = {
            each for call in calls.values() for each in (call.place, self._describe(call))
        }
        return turn

    def _describe(self, call: _CallInfo) -> str:
        return as_text(self._portable([call.kind, call.name, call.identity]))

    def _portable(self, value: Json) -> Json:
        """Replaces each child's session id, which differs between runs, by its place."""
        text = json.dumps(value)
        for id, place in self._children.items():
            text = text.replace(id, json.dumps(place)[1:-1])
        return json.loads(text)


def as_text(value: Json) -> str:
    return json.dumps(value, sort_keys=True, ensure_ascii=False)


def _decision(event: Event, call: _CallInfo) -> Payload | None:
    payload = event.payload
    if event.type in (e.ApprovalRequested.TYPE, e.ApprovalDeniedHeadless.TYPE):
        return {"preview": payload["preview"]}
    if event.type == e.ItemStarted.TYPE and call.kind == EFFECT and "arguments" in payload:
        return {name: payload[name] for name in ("key", "arguments") if name in payload}
    if event.type == e.LetterPosted.TYPE and payload["kind"] == "start":
        content = payload["body"]["content"]
        return ({} if call.identity == content else call.identity) | {"content": content}
    return {} if event.type == e.ItemCompleted.TYPE and call.kind == TIMER else None


def _outcome(event: Event) -> Payload:
    payload = event.payload
    if event.type in _ANSWERS:
        return {"approved": payload["value"]["approved"]}
    return {
        name: payload[name] for name in ("value", "error", "reason", "state") if name in payload
    }
