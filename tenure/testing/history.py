"""What the agent was handed in one run and what it decided, in terms that all runs share."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import ceil
from typing import NamedTuple

from tenure.journal.reading import Reader
from tenure.kernel import events as e
from tenure.kernel.events import Event, Json, Payload, SessionKey
from tenure.kernel.model import EFFECT, TIMER
from tenure.testing.watch import Watch, _Asked

_ANSWERS = (e.APPROVAL_GRANTED, e.APPROVAL_DENIED, e.APPROVAL_DENIED_HEADLESS, e.APPROVAL_EXPIRED)
_RESULTS = (e.ITEM_COMPLETED, e.ITEM_FAILED, *_ANSWERS)


class _Handed(NamedTuple):
    """A call's result."""

    title: str
    place: str
    call: str
    """Its kind, name and data, whichever task made it."""
    value: str
    expired: bool = False


class _Decided(NamedTuple):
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
    handed: list[_Handed] = field(default_factory=list)
    decided: list[_Decided] = field(default_factory=list)
    begun: set[str] = field(default_factory=set)
    """The `place` and the `call` of everything that it waited for, finished or not."""
    state: Json = None


class History:
    def __init__(self, reader: Reader, watch: Watch) -> None:
        self._watch = watch
        keys = sorted(reader.every_key(), key=lambda key: -len(key.id))
        self._children = {key.id: place for key in keys if (place := watch.place_of(key.id))}
        self.turns = {watch.place_of(key.id): self._read(reader, key) for key in keys}
        """By the place of the call that started each. The first agent's has the empty place."""

    def decisions(self) -> Counter[str]:
        return Counter(str(each) for turn in self.turns.values() for each in turn.decided)

    def _read(self, reader: Reader, key: SessionKey) -> _TurnHistory:
        turn = _TurnHistory(state=self._portable(reader.load(key).session.data))
        calls = {id: call for id, call in self._watch.asked.items() if call.session == key.id}
        decided: dict[tuple[str, str], _Decided] = {}
        for event in _events(reader, key):
            payload = event.payload
            if event.type == e.INPUT_ADMITTED:
                turn.content = as_text(self._portable(payload.get("content")))
            elif event.type == e.ITEM_STARTED and payload["kind"] == TIMER:
                place = f"{payload['task']}/timeout of {ceil(payload['seconds'])} s"
                calls[payload["call"]] = _Asked(key.id, place, TIMER, TIMER, place)
            id = payload.get("call") or payload.get("body", {}).get("call")
            if (call := calls.get(id)) is None:
                continue
            title = "a timeout's firing" if call.kind == TIMER else f"{call.kind} {call.name!r}"
            if (data := _decision(event, call)) is not None:
                decision = _Decided(title, call.place, self._portable(data), len(turn.handed))
                decided.setdefault((id, str(decision)), decision)
            if event.type in _RESULTS:
                value = as_text(self._portable(_outcome(event)))
                expired = event.type == e.APPROVAL_EXPIRED
                turn.handed.append(_Handed(title, call.place, self._describe(call), value, expired))
        turn.decided = list(decided.values())
        turn.begun = {
            each for call in calls.values() for each in (call.place, self._describe(call))
        }
        return turn

    def _describe(self, call: _Asked) -> str:
        return as_text(self._portable([call.kind, call.name, call.identity]))

    def _portable(self, value: Json) -> Json:
        """A child's session has another id in each run."""
        text = json.dumps(value)
        for id, place in self._children.items():
            text = text.replace(id, json.dumps(place)[1:-1])
        return json.loads(text)


def as_text(value: Json) -> str:
    return json.dumps(value, sort_keys=True, ensure_ascii=False)


def _events(reader: Reader, key: SessionKey) -> Iterator[Event]:
    after = 0
    while page := reader.events(key, after):
        yield from page
        after = page[-1].seq


def _decision(event: Event, call: _Asked) -> Payload | None:
    payload = event.payload
    if event.type in (e.APPROVAL_REQUESTED, e.APPROVAL_DENIED_HEADLESS):
        return {"preview": payload["preview"]}
    if event.type == e.ITEM_STARTED and call.kind == EFFECT and "arguments" in payload:
        return {name: payload[name] for name in ("key", "arguments") if name in payload}
    if event.type == e.LETTER_POSTED and payload["kind"] == "start":
        content = payload["body"]["content"]
        return ({} if call.identity == content else call.identity) | {"content": content}
    return {} if event.type == e.ITEM_COMPLETED and call.kind == TIMER else None


def _outcome(event: Event) -> Payload:
    payload = event.payload
    if event.type in _ANSWERS:
        return {"approved": payload["value"]["approved"]}
    return {
        name: payload[name] for name in ("value", "error", "reason", "state") if name in payload
    }
