"""Checks the rules of replay from outside: by the recorder's notes, and by how turns ended."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import combinations

from tenure.kernel.events import Payload
from tenure.testing.programs.history import Endings, Refusals, _ProgramHistory
from tenure.testing.recorder import Violation, grouped

_CLOCK_SLACK = 0.005
"""uvloop counts whole milliseconds, and may fire a timer that much early."""
_REFUSALS = {"leaves the path": "The replay left the recorded path", "needs keys": "its own key="}
"""For each `may_fail`, words of the error with which Tenure refuses such a program."""
_BY_CHAOS = re.compile("times in a row|is DRAINING and takes no signal")


def check(notes: list[Payload], endings: Endings, *, chaos: bool = False) -> list[Violation]:
    """Every rule that a program's runs broke. A session's notes must be in the order of time.

    Times are checked if the notes have them, as `at`. In a `chaos` run the faults have no limit,
    so a turn may reach the limit on crashes, and its clean-up may run out of time. Its session may
    also be closed, and then refuses the signal that a program sends to itself.
    """
    by_program = grouped((note for note in notes if "program" in note), "program")
    retries = Counter(note["action"] for note in notes if note.get("verdict") == "retry")
    refusals = _allowed_refusals([note for note in notes if note["saw"] == "began"])
    histories = {
        name: _ProgramHistory(seen, endings, retries, refusals, chaos)
        for name, seen in by_program.items()
    }
    return [
        Violation(rule, history.notes[0]["session"], f"In {program}: {detail}")
        for program, history in histories.items()
        for rule, breaches in _RULES.items()
        for detail in dict.fromkeys(breaches(history))
    ]


def _allowed_refusals(runs: list[Payload]) -> Refusals:
    """A refusal ends the whole turn, and so every program in it, whichever of them is the cause."""
    return {
        (run["session"], run["turn"], run["may_fail"])
        for same in grouped(runs, "program").values()
        for run in same
        if run["may_fail"] == "needs keys" or len({each["version"] for each in same}) > 1
    }


def _one_path(history: _ProgramHistory) -> Iterator[str]:
    runs = {
        history.number(run): grouped([note for note in notes if note.get("lane")], "lane")
        for run, notes in history.committed.items()
    }
    for earlier, later in combinations(runs, 2):
        if history.gains_a_question(earlier, later):
            continue  # It stands for another of its name, which is then asked or answered anew.
        for lane, notes in runs[earlier].items():
            for one, other in zip(notes, runs[later].get(lane, ()), strict=False):
                if (one["place"], one["value"]) != (other["place"], other["value"]):
                    yield (
                        f"Where run {earlier} saw {one['value']} at {one['place']}, "
                        f"run {later} saw {other['value']} at {other['place']}."
                    )
                    return


def _own_results(history: _ProgramHistory) -> Iterator[str]:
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


def _own_action_ids(history: _ProgramHistory) -> Iterator[str]:
    effects = [note for note in history.saw["entered"] if note["action"]]
    for places in _places_by(effects, lambda note: note["action"]):
        yield f"The effects at {places} share an action id."
    for place, notes in grouped(effects, "place").items():
        if notes[0]["idempotent"] and len({note["action"] for note in notes}) > 1:
            yield f"The idempotent effect at {place} was tried again under a new action id."


def _effects_once(history: _ProgramHistory) -> Iterator[str]:
    landed = grouped(history.saw["landed"], "place")
    for place, landings in landed.items():
        actions, runs = ({note[field] for note in landings} for field in ("action", "run"))
        times = len(actions if landings[0]["idempotent"] else landings)
        # A person who finds no trace of an effect cannot know that an old run will yet land it.
        misled = min(sum(history.retries[action] for action in actions), len(runs) - 1)
        if times > 1 + misled:
            yield f"The effect at {place} took place {times} times."
    effects = {note["place"] for note in history.saw["asked"] if note["kind"] == "effect"}
    for note in history.saw["got"]:
        place = note["place"]
        if place in effects and not note["failed"] and place not in landed:
            yield f"The effect at {place} was called done, and never took place."


def _denials(history: _ProgramHistory) -> Iterator[str]:
    """No denied effect lands. Only `drift` can drop a question, so others need no check."""
    denied: set[str] = set()
    denied_before: dict[str, set[str]] = {}
    for note in history.notes:
        if note["saw"] == "got" and note["value"][1:] == [False]:
            denied.add(note["place"].removesuffix(".question"))
        elif note["saw"] == "began":
            denied_before[note["run"]] = set(denied)
        elif note["saw"] == "landed" and note["place"] in denied_before[note["run"]]:
            yield f"The effect at {note['place']} took place after a person had denied it."


def _time(history: _ProgramHistory) -> Iterator[str]:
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


def _answers_in_time(history: _ProgramHistory) -> Iterator[str]:
    """An answer in time beats a deadline. `around` is the one approval inside that deadline."""
    answered = grouped([note for note in history.saw["answered"] if note["place"]], "place")
    bound = (note for notes in history.committed.values() for note in notes)
    fired = {note["place"] for note in bound if note.get("value") == "timed out"}
    for place, (first, *_) in grouped(history.saw["asked"], "place").items():
        if place in fired and "at" in first and first.get("around") in answered:
            spare = first["at"] + first["seconds"] - answered[first["around"]][0]["at"]
            if spare > _CLOCK_SLACK:
                yield f"The deadline at {place} beat an answer that had {spare:.3f} s to spare."


def _withdrawn(history: _ProgramHistory) -> Iterator[str]:
    """A question that was given up on takes no answer, unless it was asked a second time.

    A step's next try asks a second time, though a crash may put that try in another run.
    """
    asks = Counter((note["place"], note["run"]) for note in history.saw["asked"])
    asked_again = {place for (place, _), times in asks.items() if times > 1}
    asked_again.update(place for note in history.saw["may retry"] for place in note["inside"])
    still_open = {
        note["place"]: history.showing_of(note)
        for note in history.saw["answered"]
        if note["place"] not in asked_again
    }
    for at, note in enumerate(() if history.saw["raised"] else history.notes):
        if note["saw"] == "gave up" and note["place"] in still_open:
            before = still_open[note["place"]]
            if any(p.run == note["run"] and at < p.asked < p.seen < before for p in history.proofs):
                yield f"The approval at {note['place']} took an answer after the agent gave up."


def _state(history: _ProgramHistory) -> Iterator[str]:
    """Each tally is in the state once. One whose call failed or was abandoned may be missing."""
    for note in history.saw["finished"] + history.saw["saved"]:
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


def _clean_up(history: _ProgramHistory) -> Iterator[str]:
    order = [note["place"] for note in history.saw["landed"]]
    last = history.endings[-1] if history.endings else {"outcome": "failed"}
    incomplete = last.get("cleanup") == "incomplete"
    if incomplete and not history.chaos:
        yield "The turn ended with its clean-up incomplete."
    for hold in [place for place in order if place.endswith(".hold")]:
        release = hold.replace(".hold", ".release")
        if release not in order and last["outcome"] != "failed" and not incomplete:
            yield f"What {hold} took was never released."
        if release in order and order.index(release) < order.index(hold) and not history.chaos:
            yield f"The effect at {release} took place before that at {hold}."


def _outcomes(history: _ProgramHistory) -> Iterator[str]:
    session, planned = history.saw["began"][0]["session"], 0
    for ending in history.endings:
        turn, error = ending["turn"], str(ending.get("error"))
        if ending["outcome"] != "failed" or (history.chaos and _BY_CHAOS.search(error)):
            continue
        refusal = next((why for why, words in _REFUSALS.items() if words in error), None)
        if history.notes_in(turn, "raised"):
            planned += 1
        elif refusal:
            if (session, turn, refusal) not in history.refusals:
                yield f"Turn {turn} was refused: {error}"
        elif not history.notes_in(turn, "finished"):
            yield f"Turn {turn} failed: {error}"
    if planned > 1 and not history.chaos:
        yield f"The retry failed as the turn had: {history.endings[-1].get('error')}"
    if history.succeeded and not history.saw["finished"]:
        yield "The turn succeeded, and the program never finished."


def _places_by(notes: list[Payload], key: Callable[[Payload], object]) -> Iterator[str]:
    """Each set of two or more places whose notes have the same key."""
    places: dict[object, set[str]] = defaultdict(set)
    for note in notes:
        places[key(note)].add(note["place"])
    return (" and ".join(sorted(shared)) for shared in places.values() if len(shared) > 1)


_RULES: dict[str, Callable[[_ProgramHistory], Iterator[str]]] = {
    "one path": _one_path,
    "timers last": _time,
    "answers beat deadlines": _answers_in_time,
    "questions are withdrawn": _withdrawn,
    "own results": _own_results,
    "own action ids": _own_action_ids,
    "effects once": _effects_once,
    "state": _state,
    "denials hold": _denials,
    "clean-up": _clean_up,
    "outcome": _outcomes,
}
