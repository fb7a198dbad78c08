"""Judges programs from outside: by the witness's notes, and by how their turns ended."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import combinations
from typing import NamedTuple

from tenure.kernel.events import Json, Payload
from tenure.testing.programs.run import MAIN_LANE

Endings = Mapping[tuple[str, int], Payload]
"""The payload of each `turn.ended`, by session id and turn."""

_CLOCK_SLACK = 0.005
"""uvloop counts whole milliseconds, and may fire a timer that much early."""


class Fault(NamedTuple):
    rule: str
    program: str
    detail: str

    def __str__(self) -> str:
        return f"{self.rule}: program {self.program}: {self.detail}"


def judge(notes: Iterable[Payload], endings: Endings, *, rough: bool = False) -> list[Fault]:
    """Every rule that a program's runs broke. A session's notes must be in the order of time.

    Times are checked if the notes have them, as `at`. In a `rough` run the faults are not rationed,
    so a turn may reach the limit on crashes, and its clean-up may run out of time.
    """
    by_program: dict[str, list[Payload]] = defaultdict(list)
    verdicts: list[Payload] = []
    for note in notes:
        if "program" in note:
            by_program[note["program"]].append(note)
        elif note["saw"] == "verdict":
            verdicts.append(note)
    retries = Counter(note["action"] for note in verdicts if note["verdict"] == "retry")
    histories = {name: _History(seen, endings, retries, rough) for name, seen in by_program.items()}
    return [
        Fault(rule, program, detail)
        for program, history in histories.items()
        for rule, breaches in _RULES.items()
        for detail in dict.fromkeys(breaches(history))
    ]


class _History:
    """All the runs of one program."""

    def __init__(
        self, notes: list[Payload], endings: Endings, retries: Counter[str], rough: bool
    ) -> None:
        self.notes, self.retries, self.rough = notes, retries, rough
        self.saw: dict[str, list[Payload]] = defaultdict(list)
        for note in notes:
            self.saw[note["saw"]].append(note)
        self.runs = {note["run"]: note for note in self.saw["began"]}
        turns = dict.fromkeys((note["session"], note["turn"]) for note in self.runs.values())
        self.endings = [endings[turn] for turn in turns if turn in endings]
        self.succeeded = any(ending["outcome"] == "succeeded" for ending in self.endings)
        self.last_run = self.saw["began"][-1]["run"]
        self.landings = _grouped(self.saw["landed"], "place")

    def number(self, run: str) -> int:
        return list(self.runs).index(run) + 1

    def notes_in(self, turn: int, saw: str) -> list[Payload]:
        return [note for note in self.saw[saw] if self.runs[note["run"]]["turn"] == turn]

    def binding(self) -> dict[str, dict[str, list[Json]]]:
        """By run and by lane, what each run saw before a call that it is known to have committed.

        A crash may undo what came later. A retry may undo what came after the failure.
        """
        committed, failed = self._committed(), dict[str, int]()
        lanes: dict[str, dict[str, list[Json]]] = {run: defaultdict(list) for run in self.runs}
        for at, note in enumerate(self.notes):
            run = note.get("run", "")
            if note["saw"] == "raised":
                failed.setdefault(run, at)
            elif note.get("lane") and run not in failed and at < committed.get(run, 0):
                lanes[run][note["lane"]].append([note["place"], note["value"]])
        return lanes

    def _committed(self) -> dict[str, int]:
        """For each run, the position among the notes of the last call that it had committed."""
        asked: dict[str, dict[str, int]] = defaultdict(dict)
        entered, committed = set(), dict[str, int]()
        for at, note in enumerate(self.notes):
            saw, run, place = note["saw"], note.get("run", ""), note.get("place", "")
            proven = None
            if saw == "asked":
                asked[place].setdefault(run, at)
            elif saw == "entered":
                entered.add((place, run))
                proven = run if note["action"] else None  # An effect's intent is committed first.
            elif saw == "got" and (place, run) in entered:
                proven = run
            elif saw in ("got", "shown") and len(asked[place]) == 1:
                [proven] = asked[place]
            if proven:
                committed[proven] = max(committed.get(proven, 0), asked[place].get(proven, 0))
        if self.succeeded:
            committed[self.last_run] = len(self.notes)
        return committed


def _one_path(history: _History) -> Iterator[str]:
    for (earlier, first), (later, second) in combinations(history.binding().items(), 2):
        for lane in first.keys() & second.keys():
            for one, other in zip(first[lane], second[lane], strict=False):
                if one != other:
                    where = "" if lane == MAIN_LANE else f" inside {lane}"
                    yield (
                        f"Where run {history.number(earlier)} saw {one[1]} at {one[0]}{where}, "
                        f"run {history.number(later)} saw {other[1]} at {other[0]}."
                    )
                    return


def _own_results(history: _History) -> Iterator[str]:
    for note in history.saw["got"]:
        if note["value"][0] != note["place"]:
            yield f"The call at {note['place']} got what was meant for {note['value'][0]}."
    # The answer to an approval that looks like others names the question, and is for one place.
    answers = [note for note in history.saw["got"] if isinstance(note["value"][-1], str)]
    unnamed = [note for note in answers if note["value"][1:2] in ([True], [False])]
    for places in _places_by(unnamed, lambda note: note["value"][-1]):
        yield f"The approvals at {places} got one and the same answer."
    drawn = [note for note in history.saw["decided"] if "uuid" in str(note["value"])]
    for places in _places_by(drawn, lambda note: (note["run"], note["value"]["uuid"])):
        yield f"The draws at {places} gave one and the same uuid."


def _own_action_ids(history: _History) -> Iterator[str]:
    effects = [note for note in history.saw["entered"] if note["action"]]
    for places in _places_by(effects, lambda note: note["action"]):
        yield f"The effects at {places} share an action id."
    for place, notes in _grouped(effects, "place").items():
        if notes[0]["idempotent"] and len({note["action"] for note in notes}) > 1:
            yield f"The idempotent effect at {place} was tried again under a new action id."


def _effects_once(history: _History) -> Iterator[str]:
    for place, landings in history.landings.items():
        actions, runs = ({note[field] for note in landings} for field in ("action", "run"))
        times = len(actions if landings[0]["idempotent"] else landings)
        # A person who finds no trace of an effect cannot know that an old run will yet land it.
        misled = min(sum(history.retries[action] for action in actions), len(runs) - 1)
        if times > 1 + misled:
            yield f"The effect at {place} took place {times} times."
    effects = {note["place"] for note in history.saw["asked"] if note["kind"] == "effect"}
    for note in history.saw["got"]:
        place = note["place"]
        if place in effects and not note["failed"] and place not in history.landings:
            yield f"The effect at {place} was called done, and never took place."


def _denials(history: _History) -> Iterator[str]:
    """Any other approval stands before its effects in every version of the code."""
    denied: set[str] = set()
    denied_before: dict[str, set[str]] = {}
    for note in history.notes:
        if note["saw"] == "got" and note["value"][1:] == [False]:
            denied.add(note["place"].removesuffix(".question"))
        elif note["saw"] == "began":
            denied_before[note["run"]] = set(denied)
        elif note["saw"] == "landed" and note["place"] in denied_before[note["run"]]:
            yield f"The effect at {note['place']} took place after a person had denied it."


def _time(history: _History) -> Iterator[str]:
    due: dict[str, float] = {}
    for note in history.notes:
        if "at" not in note:
            return
        if note["saw"] == "asked" and note["seconds"]:
            due.setdefault(note["place"], note["at"] + note["seconds"])
        elif note["saw"] == "got" or note.get("value") == "timed out":
            early = due.get(note["place"], 0) - note["at"]
            if early > _CLOCK_SLACK:
                yield f"The timer at {note['place']} fired {early:.3f} s early."


def _state(history: _History) -> Iterator[str]:
    """A call that failed or was given up on may have counted or not, but never twice."""
    for note in history.saw["finished"]:
        if state := note["state"]:
            tallies = Counter(place for place in state["log"] if place != "start")
            if state["count"] != tallies.total():
                yield f"The count is {state['count']}, after the tallies {[*tallies.elements()]}."
            for place, times in tallies.items():
                if times > 1:
                    yield f"The tally at {place} was made {times} times."
            for place in note["counted"]:
                if place not in tallies:
                    yield f"The tally at {place} is lost."


def _clean_up(history: _History) -> Iterator[str]:
    order = [note["place"] for note in history.saw["landed"]]
    last = history.endings[-1] if history.endings else {"outcome": "failed"}
    incomplete = last.get("cleanup") == "incomplete"
    if incomplete and not history.rough:
        yield "The turn ended with its clean-up incomplete."
    for hold in [place for place in order if place.endswith(".hold")]:
        release = hold.replace(".hold", ".release")
        if release not in order and last["outcome"] != "failed" and not incomplete:
            yield f"What {hold} took was never released."
        if release in order and order.index(release) < order.index(hold) and not history.rough:
            yield f"The effect at {release} took place before that at {hold}."


def _outcomes(history: _History) -> Iterator[str]:
    may_fail = history.saw["began"][0]["may_fail"]
    versions = {note["version"] for note in history.runs.values()}
    planned = 0
    for ending in history.endings:
        turn, error = ending["turn"], str(ending.get("error"))
        if ending["outcome"] != "failed" or (history.rough and "times in a row" in error):
            continue
        if history.notes_in(turn, "raised"):
            planned += 1
        elif not (
            history.notes_in(turn, "finished")
            or (may_fail == "leaves the path" and len(versions) > 1)
            or (may_fail == "needs keys" and "key=" in error)
        ):
            yield f"Turn {turn} failed: {ending.get('traceback') or error}"
    if planned > 1 and not history.rough:
        yield f"The retry failed as the turn had: {history.endings[-1].get('error')}"
    if history.succeeded and not history.saw["finished"]:
        yield "The turn succeeded, and the program never finished."


def _grouped(notes: list[Payload], field: str) -> dict[str, list[Payload]]:
    groups = defaultdict(list)
    for note in notes:
        groups[note[field]].append(note)
    return dict(groups)


def _places_by(notes: list[Payload], key: Callable[[Payload], object]) -> Iterator[str]:
    """Each set of two or more places whose notes have the same key."""
    places: dict[object, set[str]] = defaultdict(set)
    for note in notes:
        places[key(note)].add(note["place"])
    return (" and ".join(sorted(shared)) for shared in places.values() if len(shared) > 1)


_RULES: dict[str, Callable[[_History], Iterator[str]]] = {
    "one path": _one_path,
    "time": _time,
    "own results": _own_results,
    "own action ids": _own_action_ids,
    "effects once": _effects_once,
    "state": _state,
    "denials hold": _denials,
    "clean-up": _clean_up,
    "outcome": _outcomes,
}
