"""Holds a run against the one with no crash and no replay, and says why they differ.

An agent that is handed the same results in the same order must decide the same. Two runs are not
always handed the same: calls that run side by side can end in another order, and a step can return
the time or a new id. From there on, a difference is a fault only if a lost write accounts for it.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from itertools import chain, takewhile
from typing import NamedTuple

from tenure.kernel.events import Json
from tenure.testing.history import History, _Decided, _Handed, _TurnHistory, as_text
from tenure.testing.lost_writes import WAY_OUT, _LostWrite
from tenure.testing.reach import _Opaque, differ
from tenure.testing.trial import Trial
from tenure.testing.watch import Watch
from tenure.values.data import parts_of

SHOWN_MAX = 3

_STATE = "the final `turn.state`"
_IN_PEACE = "with no crash and no replay"
_REPLAYS_AGAIN = (
    "A replay runs the agent's own code again, so what that code depends on must come from a step, "
    "an effect, `turn.state`, `turn.now()`, `turn.random()` or `turn.uuid()`."
)


class Observed(NamedTuple):
    trial: Trial
    history: History
    watch: Watch


def fault(run: Observed, peaceful: Observed, unsteady: Container[str] = ()) -> str | None:
    """What is wrong with the run. The decisions whose titles are `unsteady` are not compared."""
    for read in run.watch.stale_reads:
        reached = peaceful.watch.reached.get(read.call)
        if reached and differ(reached.value(read.path), read.lost.stale):
            return f"{read.lost}, but {read.reader} read it without that change. {WAY_OUT}"
    lost = [each for replay in run.watch.lost for each in replay]
    for what, ours, theirs in _counterparts(run, peaceful):
        if cause := next((each for each in lost if _accounts_for(each, ours, theirs)), None):
            return f"{_contrast(what, ours, theirs)} That is because {cause}. {WAY_OUT}"
    steady = (text for title, text in _other_decisions(run, peaceful) if title not in unsteady)
    if difference := next(chain(steady, _other_ending(run, peaceful)), None):
        suspects = "; ".join(list(dict.fromkeys(map(str, lost)))[:SHOWN_MAX])
        why = f"The likely cause is that {suspects}. {WAY_OUT}" if lost else _REPLAYS_AGAIN
        return f"{difference} {why}"
    return None


def unsteady_between(one: Observed, other: Observed) -> set[str]:
    """The titles of the decisions that differ between two runs in peace, as a timestamp does."""
    titles = {each.title for each in (*_unmatched(one, other), *_unmatched(other, one))}
    states_differ = any(ours.state != theirs.state for ours, theirs in _turns(one, other))
    return titles | {_STATE} if states_differ else titles


def raced(run: Observed, peaceful: Observed) -> bool:
    """Whether calls that were open side by side ended in another order."""
    return any(_raced(*turns) for turns in _turns(run, peaceful))


def _other_decisions(run: Observed, peaceful: Observed) -> Iterator[tuple[str, str]]:
    """Each by its title, with a sentence that says how it differs."""
    added = _unmatched(run, peaceful)
    for ours, theirs in _turns(run, peaceful):
        agreed = _agreed(ours, theirs)
        for decided, other in _paired(ours, theirs):
            if decided in added and max(decided.after, other.after) <= agreed:
                yield decided.title, _contrast(decided.title, decided.data, other.data)
    if raced(run, peaceful) or any(_varied(run, peaceful)):
        return
    for each in _unmatched(peaceful, run):
        yield each.title, f"it left out {each!s:.500}, which it has {_IN_PEACE}."
    for each in added:
        yield each.title, f"it added {each!s:.500}, which it does not have {_IN_PEACE}."
    for ours, theirs in _turns(run, peaceful):
        if ours.state != theirs.state:
            yield _STATE, _contrast(_STATE, ours.state, theirs.state)


def _other_ending(run: Observed, peaceful: Observed) -> Iterator[str]:
    trial, expected = run.trial, peaceful.trial
    if trial.result.outcome != "succeeded":
        yield f"the turn {trial.result.outcome}: {trial.result.error}"
    if raced(run, peaceful):
        return
    varied = next(_varied(run, peaceful), None)
    hint = f" Before that, {varied.title} gave another result." if varied else ""
    if trial.result != expected.result:
        yield f"it ended with {trial.result}, not {expected.result}.{hint}"
    if trial.effects != expected.effects:
        yield f"it ran {dict(trial.effects)}, not {dict(expected.effects)}.{hint}"


def _unmatched(run: Observed, other: Observed) -> list[_Decided]:
    """The decisions that `run` made more often than `other` did."""
    extra = run.trial.decisions - other.trial.decisions
    decided = (each for turn in run.history.turns.values() for each in turn.decided)
    return [each for each in decided if str(each) in extra]


def _paired(ours: _TurnHistory, theirs: _TurnHistory) -> Iterator[tuple[_Decided, _Decided]]:
    by_place = {each.place: each for each in theirs.decided}
    return ((each, by_place[each.place]) for each in ours.decided if each.place in by_place)


def _turns(run: Observed, peaceful: Observed) -> Iterator[tuple[_TurnHistory, _TurnHistory]]:
    theirs = peaceful.history.turns
    return ((turn, theirs[place]) for place, turn in run.history.turns.items() if place in theirs)


def _counterparts(run: Observed, peaceful: Observed) -> Iterator[tuple[str, Json, Json]]:
    for ours, theirs in _turns(run, peaceful):
        for decided, other in _paired(ours, theirs):
            if str(other) not in run.trial.decisions:
                yield decided.title, decided.data, other.data
        yield _STATE, ours.state, theirs.state


def _accounts_for(lost: _LostWrite, ours: Json, theirs: Json) -> bool:
    """Whether one run has the stale value just where the other has the one that was written."""
    if isinstance(lost.written, _Opaque) or isinstance(lost.stale, _Opaque):
        return False
    parts, stale, written = dict(parts_of(theirs)), str(lost.stale), str(lost.written)
    return any(
        path in parts
        and value != parts[path]
        and str(parts[path]).replace(written, stale) == str(value)
        for path, value in parts_of(ours)
    )


def _agreed(ours: _TurnHistory, theirs: _TurnHistory) -> int:
    """How many results the two were handed alike. It is -1 if even their inputs differ."""
    pairs = zip(ours.handed, theirs.handed, strict=False)
    alike = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    return alike if ours.content == theirs.content else -1


def _varied(run: Observed, peaceful: Observed) -> Iterator[_Handed]:
    """The results that differ, for as long as the two runs make the same calls."""
    for ours, theirs in _turns(run, peaceful):
        for one, other in zip(ours.handed, theirs.handed, strict=False):
            if one.place != other.place:
                break
            if one.value != other.value:
                yield one


def _raced(ours: _TurnHistory, theirs: _TurnHistory) -> bool:
    """Tasks that are made from a set change places between runs, so calls are matched in three
    ways: by place, by data and by result."""
    begun = [turn.begun | {each.value for each in turn.handed} for turn in (ours, theirs)]
    pairs = list(zip(ours.handed, theirs.handed, strict=False))

    def swapped(by: Callable[[_Handed], str]) -> bool:
        for one, other in pairs:
            if by(one) != by(other):
                return by(other) in begun[0] and by(one) in begun[1]
        return False

    return (
        swapped(lambda each: each.place)
        or swapped(lambda each: each.call)
        or swapped(lambda each: each.value)
        or any(one.place == other.place and one.expired != other.expired for one, other in pairs)
    )


def _contrast(what: str, ours: Json, theirs: Json) -> str:
    return f"{what} had {as_text(ours):.500}, but {_IN_PEACE} it has {as_text(theirs):.500}."
