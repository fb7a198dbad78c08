"""Checks Tenure's invariants against a store and a recorder's notes, after any faults."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, pairwise
from typing import Any

from tenure.api.service import DEFAULT_TENANT
from tenure.journal import codec, loading
from tenure.journal.reading import Reader
from tenure.journal.verify import verify
from tenure.kernel import events as e
from tenure.kernel.events import Event, Payload, SessionKey
from tenure.kernel.model import EFFECT, RECEIVE
from tenure.kernel.rules.effects import NEVER_STARTED
from tenure.testing import programs
from tenure.testing.recorder import Violation, grouped
from tenure.testing.scripted import PING


class _SessionHistory:
    """One session's events and notes, each indexed by type."""

    def __init__(self, log: list[Event], notes: list[Payload]) -> None:
        self.log, self.saw = log, grouped(notes, "saw")
        self.logged: dict[str, list[Event]] = defaultdict(list)
        for event in log:
            self.logged[event.type].append(event)
        self.admitted = {each["input_id"]: each for each in self.payloads(e.InputAdmitted)}
        self.outcomes: dict[str, list[str]] = defaultdict(list)
        for dropped in self.payloads(e.InputDropped):
            self.outcomes[dropped["input_id"]].append("dropped")
        for ending in self.payloads(e.TurnEnded):
            for input_id in ending["input_ids"]:
                self.outcomes[input_id].append(ending["outcome"])
        begun = self.payloads(e.ItemStarted, e.ItemUncertain)
        self.intents = {each["call"]: each for each in begun if "action_id" in each}

    @property
    def turn_is_open(self) -> bool:
        return len(self.logged[e.TurnStarted.TYPE]) > len(self.logged[e.TurnEnded.TYPE])

    def payloads(self, *kinds: Any) -> list[Payload]:
        """The payloads of the events of these classes, class by class."""
        return [event.payload for kind in kinds for event in self.logged[kind.TYPE]]

    def verdicts(self, verdict: str) -> Counter[str]:
        """By action id, how many different requests a person answered so."""
        said = {(n["id"], n["action"]) for n in self.saw["verdict"] if n["verdict"] == verdict}
        return Counter(action for _, action in said)


def check(reader: Reader, notes: Iterable[Payload], *, ended: bool = True) -> list[Violation]:
    """Every broken invariant. Nothing may write to the store meanwhile.

    With `ended`, the faults have stopped and there has been time for all work to end.
    """
    by_session: dict[SessionKey, list[Payload]] = {key: [] for key in reader.every_key()}
    for note in notes:
        by_session.setdefault(SessionKey(DEFAULT_TENANT, note["session"]), []).append(note)
    violations: list[Violation] = []
    endings: dict[tuple[str, int], Payload] = {}
    for key, seen in by_session.items():
        history = _SessionHistory(log_of(reader, key), seen)
        broken = _check_session(reader, key, history, ended)
        violations += [Violation(invariant, key.id, detail) for invariant, detail in broken]
        endings |= {(key.id, each["turn"]): each for each in history.payloads(e.TurnEnded)}
    return violations + [
        each._replace(invariant=f"replay: {each.invariant}")
        for each in programs.check([*chain(*by_session.values())], endings, chaos=True)
    ]


def log_of(reader: Reader, key: SessionKey) -> list[Event]:
    """All of a session's events, even if there is a gap among them."""
    store, blobs = reader.store, reader.blobs
    stored = loading.stored_events(store, key, 0, store.head(key).last_seq)
    return [codec.read(key, each, blobs) for each in stored]


def _check_session(
    reader: Reader, key: SessionKey, history: _SessionHistory, ended: bool
) -> Iterator[tuple[str, str]]:
    store, blobs = reader.store, reader.blobs
    for invariant, breaches in _INVARIANTS.items():
        yield from ((invariant, detail) for detail in breaches(history))
    try:
        problems = [problem.detail for problem in verify(store, blobs, key) or ()]
    except Exception as error:
        problems = [f"The log cannot be replayed: {error!r}"]
    yield from (("derived tables equal a replay", detail) for detail in problems)
    if ended:
        for input_id in [id for id in history.admitted if id not in history.outcomes]:
            yield "all work ends", f"Input {input_id!r} has no outcome."
        if (summary := store.summary(key)) and (summary.active or summary.wake_at is not None):
            yield "all work ends", f"It is {summary.state}, and still has work or a timer."


def _one_outcome(history: _SessionHistory) -> Iterator[str]:
    admissions = Counter(each["input_id"] for each in history.payloads(e.InputAdmitted))
    for note in history.saw["receipt"]:
        if note["accepted"] and note["input"] not in admissions:
            yield f"Input {note['input']!r} was acknowledged, and is not in the log."
    for input_id, count in admissions.items():
        if count > 1:
            yield f"Input {input_id!r} was admitted {count} times."
    for input_id, outcomes in history.outcomes.items():
        if len(outcomes) > 1:
            yield f"Input {input_id!r} ended more than once: {', '.join(outcomes)}."
    turns = defaultdict(set)
    for note in history.saw["turn"]:
        for input_id in note["inputs"]:
            turns[input_id].add(note["turn"])
    for input_id, numbers in turns.items():
        if len(numbers) > 1 or "dropped" in history.outcomes.get(input_id, ()):
            yield f"Input {input_id!r} was dropped or repeated, and ran in turns {sorted(numbers)}."


def _order(history: _SessionHistory) -> Iterator[str]:
    """A delayed input takes its place in line when it falls due."""
    places = {
        event.payload["input_id"]: event.seq
        for event in history.logged[e.InputAdmitted.TYPE] + history.logged[e.InputDue.TYPE]
    }
    promoted = (each["input_id"] for each in history.payloads(e.InputPromoted))
    queued = [id for id in promoted if history.admitted[id]["policy"] in ("queue", "reject")]
    for earlier, later in pairwise(queued):
        if places[earlier] > places[later]:
            yield f"Input {earlier!r} ran before {later!r}, which was ahead of it."


_ENDS_AN_ATTEMPT = e.TurnSuspended.TYPE, e.TurnHeld.TYPE, e.OrphanDetected.TYPE, e.TurnEnded.TYPE


def _one_turn(history: _SessionHistory) -> Iterator[str]:
    turn, attempting, attempts = None, False, {}
    for event in history.log:
        if event.type in (e.TurnStarted.TYPE, e.TurnResumed.TYPE):
            expected = None if event.type == e.TurnStarted.TYPE else event.payload["turn"]
            if attempting or turn != expected:
                yield f"Turn {event.payload['turn']} starts at seq {event.seq}, inside turn {turn}."
            turn = attempts[event.seq] = event.payload["turn"]
            attempting = True
        elif event.type in _ENDS_AN_ATTEMPT:
            turn, attempting = None if event.type == e.TurnEnded.TYPE else turn, False
    for note in history.saw["turn"]:
        if attempts.pop(note["attempt"], None) != note["turn"]:
            yield f"Turn {note['turn']} ran without a claim of its own at seq {note['attempt']}."
        if note["beside"]:
            yield f"Turn {note['turn']} ran beside the attempt from seq {note['beside'][0]}."


def _one_writer(history: _SessionHistory) -> Iterator[str]:
    for before, after in pairwise(history.saw["commit"]):
        if after["epoch"] < before["epoch"]:
            yield f"The store took a write of epoch {after['epoch']} after {before['epoch']}."
    owners: dict[int, str] = {}
    for write in history.saw["commit"]:
        if write["owner"] and owners.setdefault(write["epoch"], write["owner"]) != write["owner"]:
            yield f"The store took a write of epoch {write['epoch']} from a second owner."


def _no_repeat(history: _SessionHistory) -> Iterator[str]:
    """An effect may start again if it certainly did nothing, but may never take place twice."""
    retries = history.verdicts("retry")
    did_nothing = Counter(
        history.intents[end["call"]]["action_id"]
        for end in history.payloads(e.ItemCleared, e.ItemFailed)
        if end.get("not_done") or end.get("by") == "reconcile" or end.get("reason") == NEVER_STARTED
    )
    intents = {intent["action_id"]: intent for intent in history.intents.values()}
    for action, runs in Counter(note["action"] for note in history.saw["ran"]).items():
        intent = intents.get(action)
        if intent is None:
            yield f"Effect {action} ran with no intent on record."
        elif not intent["idempotent"] and runs > 1 + retries[action] + did_nothing[action]:
            yield f"Effect {intent['name']!r} ({action}) ran {runs} times."
    landings = defaultdict(list)
    for note in history.saw["landed"]:
        landings[note["what"], note["idempotent"]].append(note["action"])
    for (what, idempotent), actions in landings.items():
        times = len(set(actions) if idempotent else actions)
        if times > 1 + sum(retries[action] for action in set(actions)):
            yield f"Effect {what!r} ({actions[0]}) took place {times} times."


def _nothing_invented(history: _SessionHistory) -> Iterator[str]:
    observed = {note["action"] for note in history.saw["ran"] + history.saw["landed"]}
    said_done = history.verdicts("done")
    for event in history.logged[e.ItemCompleted.TYPE]:
        if event.payload.get("kind") == EFFECT:
            action = history.intents[event.payload["call"]]["action_id"]
            if action not in (said_done if "answer" in event.payload else observed):
                yield f"Seq {event.seq} calls effect {action} done, and no one saw or said so."
    ran = {note["turn"] for note in history.saw["turn"]}
    for ending in history.payloads(e.TurnEnded):
        if ending["outcome"] == "succeeded" and ending["turn"] not in ran:
            yield f"Turn {ending['turn']} succeeded, and its agent never ran."
    for note in history.saw["result"]:
        if note["outcome"] not in history.outcomes.get(note["input"], ()):
            yield f"A caller heard that {note['input']!r} {note['outcome']}, and the log does not."


def _signals_once(history: _SessionHistory) -> Iterator[str]:
    """Each signal is stored once, goes to one `receive`, and is spent only if that got it."""
    admitted = Counter(str(each["value"]) for each in history.payloads(e.SignalAdmitted))
    for value in sorted({note["value"] for note in history.saw["signalled"]}):
        if admitted[value] != 1:
            yield f"Signal {value!r} was acknowledged, and is in the log {admitted[value]} times."
    pairs = {(note["what"], note["value"]) for note in history.saw["received"]}
    for value, count in Counter(value for _, value in pairs).items():
        if count > 1:
            yield f"Signal {value!r} went to {count} receives."
    for what, count in Counter(what for what, _ in pairs).items():
        if count > 1:
            yield f"Receive {what!r} got {count} different signals on its replays."
    held: dict[str, Payload] = {}
    for event in history.log:
        if event.payload.get("kind") == RECEIVE and event.type == e.ItemCompleted.TYPE:
            held[event.payload["call"]] = event.payload
        elif event.type == e.ItemCleared.TYPE:
            held.pop(event.payload["call"], None)
    spent = {str(each["value"]) for each in held.values() if each["name"] == PING}
    named = {s["id"] for end in history.payloads(e.TurnEnded) for s in end.get("signals", ())}
    got = {value for _, value in pairs}
    for value in got - spent:
        yield f"Signal {value!r} was received, and is unread again."
    for each in held.values() if not history.turn_is_open else ():
        if each["name"] == PING and each["value"] not in got and each["signal"]["id"] not in named:
            yield f"Signal {each['value']!r} is spent, and no turn got it or names it."


def _messages_once(history: _SessionHistory) -> Iterator[str]:
    contents = [each["content"] for each in history.admitted.values()]
    for what in {note["what"] for note in history.saw["told"]}:
        if (count := contents.count({"id": what, "script": []})) != 1:
            yield f"The input that {what!r} sent is in the log {count} times."


def tick_faults(log: Iterable[Event]) -> Iterator[str]:
    """Each tick comes when the last one said, never early, and is one input unless it says not."""
    due: dict[str, float] = {}
    admitted, ticked = [], []
    for event in log:
        data = event.payload
        if event.type == e.ScheduleTicked.TYPE:
            if due.get(data["name"]) != data.get("missed_from", data["at"]):
                yield f"The tick at seq {event.seq} is not the one that was due."
            if not data["at"] <= event.time or not data["at"] < data["next_at"]:
                yield f"The tick at seq {event.seq} is early, or is due again."
            ticked += [data["input_id"]] if "input_id" in data else []
        if event.type in (e.ScheduleSet.TYPE, e.ScheduleTicked.TYPE):
            due[data["name"]] = data["next_at"]
        elif event.type == e.ScheduleRemoved.TYPE:
            del due[data["name"]]
        elif event.type == e.InputAdmitted.TYPE and data.get("schedule"):
            admitted.append(data["input_id"])
    if admitted != ticked:
        yield f"Its schedules ticked {len(ticked)} times, and gave {len(admitted)} inputs."


def _right_answers(history: _SessionHistory) -> Iterator[str]:
    return (note["detail"] for note in history.saw["wrong"])


def _no_gaps(history: _SessionHistory) -> Iterator[str]:
    seq = 0
    for event in history.log:
        if not loading.follows(event, seq):
            yield f"Seq {event.seq} follows {seq}."
        seq = event.seq


_INVARIANTS: dict[str, Callable[[_SessionHistory], Iterator[str]]] = {
    "one outcome for each input": _one_outcome,
    "order holds": _order,
    "one turn at a time": _one_turn,
    "one writer": _one_writer,
    "no effect is repeated": _no_repeat,
    "no completion is invented": _nothing_invented,
    "a signal is received once": _signals_once,
    "a message arrives once": _messages_once,
    "a tick is one input": lambda history: tick_faults(history.log),
    "answers are right": _right_answers,
    "seq has no gaps": _no_gaps,
}
