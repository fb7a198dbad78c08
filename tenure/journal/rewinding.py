"""Reads what a session was after one of its turns, for a fork or a rewind to start from.

That moment is the start of the next turn in the history. What an earlier rewind kept before then
is part of it, so that going back to it loses no guard against repeating a kept effect.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import replace

from pydantic_core import from_json, to_json

from tenure.journal import codec, loading
from tenure.journal.history import STATUS_AFTER, HistoryReader, call_after, range_of
from tenure.kernel import events as e
from tenure.kernel.commands import Create, Fork, Rewind
from tenure.kernel.errors import Conflict, NotFound
from tenure.kernel.events import Event, Payload, SessionKey
from tenure.kernel.evolve import turn_row_id
from tenure.kernel.model import ACTING, CHILD, SEND, SIGNAL, TURNS, SessionState
from tenure.kernel.patch import diff
from tenure.kernel.results import PastCall, PastTurn
from tenure.kernel.rules.lifecycle import check_rewindable, unknown_session
from tenure.ports.blobs import Blobs
from tenure.ports.store import Head, SessionStore

KEPT_VALUE_MAX = 4096
"""A kept effect's result is left out if it has more bytes than this."""

_NAMES_SHOWN = 10
_KINDS = {CHILD: "sub-agent ", SEND: "the input ", SIGNAL: "the signal "}
_KEEP = 'Pass effects="keep" to rewind the history and leave the state as it is.'


def fork(store: SessionStore, blobs: Blobs, key: SessionKey, after_turn: int | None) -> Fork:
    """What a fork starts with: the state and the history, and no call that it could replay."""
    now = session = _load(store, blobs, key)
    latest = now.turns - (now.turn is not None)
    if after_turn and (after_turn > latest or range_of(now.rewound, after_turn)):
        raise _no_such_turn(now, after_turn)
    if after_turn == 0:
        session, latest = SessionState(key), 0
    elif after_turn and (following := _following(now, after_turn)) <= latest:
        if not (then := _before(store, blobs, key, following)):
            raise Conflict(
                f"Session {key.id!r} does not keep the state that it had after turn {after_turn}.",
                "Fork from a later turn, or from the session that ran that turn.",
            )
        session, latest = then, following - 1
    turns = _to_inherit(HistoryReader(store, blobs, key), session, latest)
    return Fork(
        key.id,
        Create(now.agent, now.created.metadata, now.created.budget),
        session.data,
        list(map(_inherited, turns)),
        now.title,
        session.rewound,
        session.kept_effects,
    )


def _to_inherit(reader: HistoryReader, session: SessionState, latest: int) -> Iterator[PastTurn]:
    """The turns up to the `latest`, with those whose state was kept, as it may be in their calls.

    A failed turn has its own calls if its retry is not in the fork's history.
    """
    gone_back_to = {after for after, _ in session.rewound}
    for turn in reader.turns(None, latest + 1, True, [*session.undone, [latest, latest + 1]]):
        lost_retry = turn.retried and turn.number in gone_back_to
        own = reader.turns(1, turn.number + 1, True, session.rewound) if lost_retry else []
        yield replace(turn, calls=own[0].calls) if own else turn


def rewind(
    store: SessionStore,
    blobs: Blobs,
    key: SessionKey,
    after_turn: int,
    keep: bool,
    request: str | None,
    staff: bool,
) -> Rewind | None:
    """The command that rewinds the session as it is now, or None if there is nothing to do."""
    now = _load(store, blobs, key)
    if request in now.requests:
        return None
    check_rewindable(now)
    if after_turn > now.turns:
        raise _no_such_turn(now, after_turn)
    first = _following(now, after_turn)
    if first > now.turns:
        return None
    after_turn = passed[0] if (passed := range_of(now.rewound, first - 1)) else first - 1
    later = _LaterTurns(store, blobs, key, first)
    event = e.SessionRewound(after_turn, now.turns, kept_effects=later.kept_before)
    if not later.effects and (data := _state_before(store, blobs, now, later)) is not None:
        event.state, event.undone_after = diff(now.data, data), first - 1
    elif keep:
        event.kept_effects = [*later.kept_before, *map(_brief, later.effects)]
    elif later.effects:
        names = f": {_names(later.effects)}" if staff else ""
        raise Conflict(f"The turns after turn {after_turn} ran effects{names}.", _KEEP)
    else:
        raise Conflict(
            f"Session {key.id!r} does not keep the state that it had after turn {after_turn}, "
            "since those turns were pruned or came with a fork.",
            _KEEP,
        )
    return Rewind(now.created.nonce, event.to_json(), now.rewound[-1:])


class _LaterTurns:
    """What a session did from the start of turn `first` on, in rewound turns too."""

    def __init__(self, store: SessionStore, blobs: Blobs, key: SessionKey, first: int) -> None:
        self.first = first
        self.is_whole = self.changed_state = self.has_inherited = False
        """Whether the log has all of it, whether it changed `turn.state`, and if a fork took it."""
        self.kept_before: list[Payload] = []
        """The effects that earlier rewinds had kept, which that turn was told of."""
        self.effects: list[PastCall] = []
        """Those that took place or may have, with its sub-agents' effects."""
        calls: dict[str, PastCall] = {}
        children: dict[str, str] = {}
        for event in self._events(store, blobs, key):
            about, id = event.payload, event.payload.get("call", "")
            self.changed_state |= event.type not in STATUS_AFTER and bool(about.get("state"))
            if about.get("turn") == first:
                self.kept_before = about.get("kept_effects", [])
            if event.type == e.TurnInherited.TYPE:
                self.has_inherited = True
                own = () if about["retried"] else about["calls"]  # Its retry has them too.
                inherited = (PastCall(**call) for call in own)
                self.effects += (c for c in inherited if c.kind in ACTING and _ran(c))
            elif event.type in STATUS_AFTER and (id in calls or _opens_an_effect(event)):
                calls[id] = call_after(calls.get(id), event)
                if about.get("not_done"):
                    calls[id] = replace(calls[id], status="not_started")
                if calls[id].kind == CHILD and "session" in about:
                    children[id] = about["session"]
        for id, call in calls.items():
            if id in children:
                child = key._replace(id=children[id])
                self.effects += _effects_of_child(store, blobs, child, call)
            elif _ran(call):
                self.effects.append(call)

    def _events(self, store: SessionStore, blobs: Blobs, key: SessionKey) -> Iterator[Event]:
        row = _turn_row(store, key, self.first)
        after, begun = min([*row["heard"], row["ended"]]) - 1 if row else 0, row is None
        for stored in loading.stored_events(store, key, after, sys.maxsize):
            if stored.type in (e.SessionTruncated.TYPE, e.SessionSnapshot.TYPE):
                self.is_whole, begun = False, begun or bool(row and stored.seq > row["ended"])
            elif stored.type in (e.TurnStarted.TYPE, e.TurnInherited.TYPE):
                event = codec.read(key, stored, blobs)
                self.is_whole |= event.payload["turn"] == self.first
                if begun := event.payload["turn"] >= self.first:
                    yield event
            elif begun and stored.type in _TELLING:
                yield codec.read(key, stored, blobs)


_TELLING = frozenset({*STATUS_AFTER, e.TurnEnded.TYPE, e.SessionRewound.TYPE})


def _opens_an_effect(event: Event) -> bool:
    is_first = event.type in (e.ItemStarted.TYPE, e.ItemUncertain.TYPE)
    return is_first and event.payload.get("kind") in ACTING


def _ran(call: PastCall) -> bool:
    return call.status != "not_started"


def _effects_of_child(
    store: SessionStore, blobs: Blobs, key: SessionKey, call: PastCall
) -> list[PastCall]:
    """A sub-agent's effects. It counts as one itself if it is still at work, or its log is gone."""
    session = loading.load(store, blobs, key).session
    its = _LaterTurns(store, blobs, key, 1)
    is_known = its.is_whole and not (session.turn or session.waiting)
    return its.effects if is_known else [*its.effects, call]


def _state_before(
    store: SessionStore, blobs: Blobs, now: SessionState, later: _LaterTurns
) -> Payload | None:
    """`turn.state` as the first of the later turns found it, if the log can tell."""
    if not later.is_whole:
        return None
    if later.first == 1:
        return {}
    if not (later.changed_state or later.has_inherited):
        return dict(now.data)
    then = _before(store, blobs, now.key, later.first)
    return then.data if then else None


def _before(store: SessionStore, blobs: Blobs, key: SessionKey, number: int) -> SessionState | None:
    """The session just before a turn of its own ended, when its state is as that turn found it."""
    row = _turn_row(store, key, number)
    if not (row and row["heard"]):
        return None
    then = loading.replay(store, blobs, key, Head(), row["ended"] - 1).session
    return then if then.turn and then.turn.number == number else None


def _following(session: SessionState, number: int) -> int:
    """The next turn in the history. It may be one that has yet to start."""
    passed = range_of(session.rewound, number + 1)
    return passed[1] + 1 if passed else number + 1


def _load(store: SessionStore, blobs: Blobs, key: SessionKey) -> SessionState:
    loaded = loading.load(store, blobs, key)
    if loaded.damaged:
        raise codec.damaged(key, loaded.damaged[0], "is damaged or missing")
    if not loaded.session.exists:
        raise unknown_session(key.id)
    return loaded.session


def _turn_row(store: SessionStore, key: SessionKey, number: int) -> Payload | None:
    body = store.row(key, TURNS, turn_row_id(number))
    return None if body is None else dict(from_json(body))


def _no_such_turn(session: SessionState, number: int) -> NotFound:
    return NotFound(
        f"Session {session.key.id!r} has no finished turn {number}.",
        "Use the number of a turn in its history, or 0 for its start.",
    )


def _names(effects: list[PastCall]) -> str:
    names = [f"{_KINDS.get(call.kind, '')}{call.name!r}" for call in effects]
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - _NAMES_SHOWN} more" if len(distinct) > _NAMES_SHOWN else ""
    return ", ".join(distinct[:_NAMES_SHOWN]) + more


def _brief(call: PastCall) -> Payload:
    return vars(replace(call, value=None) if len(to_json(call.value)) > KEPT_VALUE_MAX else call)


def _inherited(past: PastTurn) -> Payload:
    calls, end = list(map(vars, past.calls)), (past.outcome.value, past.output, past.error)
    inherited = e.TurnInherited(past.number, past.inputs, *end, past.retried, calls, past.said)
    inherited.input_ids, inherited.kept_effects = past.input_ids, list(map(vars, past.kept_effects))
    return inherited.to_json()
