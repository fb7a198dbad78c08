"""Compares a run with the *clean* run, which has no crash or replay, and says why they differ.

An agent that is handed the same results in the same order must decide the same. Two runs are not
always handed the same: calls that run side by side can end in another order, and a step can return
the time or a new id. From there on, a difference is a bug only if a lost write accounts for it.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from itertools import chain, takewhile

from tenure.kernel.events import Json
from tenure.testing.crashes.history import RunHistory, _CallResult, _Decision, _TurnHistory, as_text
from tenure.testing.crashes.lost_writes import ADVICE, _LostWrite
from tenure.testing.crashes.reachable import _Opaque, differ
from tenure.values.data import parts_of

SHOWN_MAX = 3

_STATE = "the final `turn.state`"
_IN_CLEAN_RUN = "with no crash and no replay"
_REPLAYS_AGAIN = (
    "A replay runs the agent's own code again, so what that code depends on must come from a step, "
    "an effect, `turn.state`, `turn.now()`, `turn.random()` or `turn.uuid()`."
)


def problem_with(run: RunHistory, clean: RunHistory, unstable: Container[str] = ()) -> str | None:
    """What is wrong with the run. The decisions whose titles are `unstable` are not compared."""
    for read in run.tracer.stale_reads:
        reached = clean.tracer.reached.get(read.call)
        if reached and differ(reached.value(read.path), read.lost.stale):
            return f"{read.lost}, but {read.reader} read it without that change. {ADVICE}"
    lost = [each for replay in run.tracer.lost for each in replay]
    for what, ours, theirs in _counterparts(run, clean):
        if cause := next((each for each in lost if _accounts_for(each, ours, theirs)), None):
            return f"{_contrast(what, ours, theirs)} That is because {cause}. {ADVICE}"
    steady = (text for title, text in _other_decisions(run, clean) if title not in unstable)
    if difference := next(chain(steady, _other_ending(run, clean)), None):
        suspects = "; ".join(list(dict.fromkeys(map(str, lost)))[:SHOWN_MAX])
        why = f"The likely cause is that {suspects}. {ADVICE}" if lost else _REPLAYS_AGAIN
        return f"{difference} {why}"
    return None


def unstable_between(one: RunHistory, other: RunHistory) -> set[str]:
    """The titles of the decisions that differ between two clean runs, as a timestamp does."""
    titles = {each.title for each in (*_unmatched(one, other), *_unmatched(other, one))}
    states_differ = any(ours.state != theirs.state for ours, theirs in _turns(one, other))
    return titles | {_STATE} if states_differ else titles


def raced(run: RunHistory, clean: RunHistory) -> bool:
    """Whether calls that were open side by side ended in another order."""
    return any(_raced(*turns) for turns in _turns(run, clean))


def _other_decisions(run: RunHistory, clean: RunHistory) -> Iterator[tuple[str, str]]:
    """The decisions that differ: each one's title, and a sentence that says how."""
    added = _unmatched(run, clean)
    for ours, theirs in _turns(run, clean):
        agreed = _agreed(ours, theirs)
        for decided, other in _paired(ours, theirs):
            if decided in added and max(decided.after, other.after) <= agreed:
                yield decided.title, _contrast(decided.title, decided.data, other.data)
    if raced(run, clean) or any(_varied(run, clean)):
        return
    for each in _unmatched(clean, run):
        yield each.title, f"it left out {each!s:.500}, which it has {_IN_CLEAN_RUN}."
    for each in added:
        yield each.title, f"it added {each!s:.500}, which it does not have {_IN_CLEAN_RUN}."
    for ours, theirs in _turns(run, clean):
        if ours.state != theirs.state:
            yield _STATE, _contrast(_STATE, ours.state, theirs.state)


def _other_ending(run: RunHistory, clean: RunHistory) -> Iterator[str]:
    trial, expected = run.trial, clean.trial
    if trial.result.outcome != "succeeded":
        yield f"the turn {trial.result.outcome}: {trial.result.error}"
    if raced(run, clean):
        return
    varied = next(_varied(run, clean), None)
    hint = f" Before that, {varied.title} gave another result." if varied else ""
    if trial.result != expected.result:
        yield f"it ended with {trial.result}, not {expected.result}.{hint}"
    if trial.effects != expected.effects:
        yield f"it ran {dict(trial.effects)}, not {dict(expected.effects)}.{hint}"


def _unmatched(run: RunHistory, other: RunHistory) -> list[_Decision]:
    """The decisions that `run` made more often than `other` did."""
    extra = run.trial.decisions - other.trial.decisions
    decided = (each for turn in run.turns.values() for each in turn.decided)
    return [each for each in decided if str(each) in extra]


def _paired(ours: _TurnHistory, theirs: _TurnHistory) -> Iterator[tuple[_Decision, _Decision]]:
    by_place = {each.place: each for each in theirs.decided}
    return ((each, by_place[each.place]) for each in ours.decided if each.place in by_place)


def _turns(run: RunHistory, clean: RunHistory) -> Iterator[tuple[_TurnHistory, _TurnHistory]]:
    theirs = clean.turns
    return ((turn, theirs[place]) for place, turn in run.turns.items() if place in theirs)


def _counterparts(run: RunHistory, clean: RunHistory) -> Iterator[tuple[str, Json, Json]]:
    for ours, theirs in _turns(run, clean):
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
    pairs = zip(ours.results, theirs.results, strict=False)
    alike = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    return alike if ours.content == theirs.content else -1


def _varied(run: RunHistory, clean: RunHistory) -> Iterator[_CallResult]:
    """The results that differ, for as long as the two runs make the same calls."""
    for ours, theirs in _turns(run, clean):
        for one, other in zip(ours.results, theirs.results, strict=False):
            if one.place != other.place:
                break
            if one.value != other.value:
                yield one


def _raced(ours: _TurnHistory, theirs: _TurnHistory) -> bool:
    """Whether the two turns got the same results in another order.

    Tasks made from a set change places between runs, so calls are matched by place, data and
    result.
    """
    begun = [turn.begun | {each.value for each in turn.results} for turn in (ours, theirs)]
    pairs = list(zip(ours.results, theirs.results, strict=False))

    def swapped(by: Callable[[_CallResult], str]) -> bool:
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
    return f"{what} had {as_text(ours):.500}, but {_IN_CLEAN_RUN} it has {as_text(theirs):.500}."
