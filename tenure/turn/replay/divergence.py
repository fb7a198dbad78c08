"""What is said and done when a replay's code no longer fits its record."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice

from msgspec import UNSET
from pydantic_core import to_json

from tenure.kernel.events import CallSpec, Json
from tenure.kernel.model import APPROVAL, EFFECT, Call
from tenure.turn.frames import BaseCall
from tenure.turn.record import Record
from tenure.values import exceptions


def left_the_path(held: BaseCall, unclaimed: Iterable[Call]) -> str:
    outer = held.parent.call
    asked = _shown(held.spec, held.content)
    asked += f" inside {outer.kind} {outer.name!r}" if outer else ""
    what = (
        f"The replay left the recorded path. It asked for {asked}, but never for "
        f"{listed(unclaimed, held.attempt.record)}, which is on record. The new one has not run."
    )
    advice = (
        " Put what varies in a step, give the effect a key, or restore the earlier code; then "
        "retry the turn. If this was a retry, and the failed run had already acted on its failure, "
        "send a new input."
    )
    return what if held.attempt.on_trial else what + advice


def ended_early(
    call: BaseCall | None, error: BaseException | None, unasked: Iterable[Call], record: Record
) -> str:
    who = f"{call.kind.capitalize()} {call.name!r}" if call else "The agent"
    how = f"raised {exceptions.describe(error)[:1000].rstrip('.')}" if error else "returned"
    return (
        f"The replay left the recorded path. {who} {how}, and never asked for "
        f"{listed(unasked, record)}, which is on record."
    )


def cannot_clean_up(missed: Iterable[Call], record: Record) -> str:
    return (
        "The turn is cancelled, and waits for code that can run its clean-up. The replay left the "
        f"recorded path, and never asked for {listed(missed, record)}, which is on record."
    )


def listed(calls: Iterable[Call], record: Record) -> str:
    """The first few of some recorded calls, in words."""

    def inside(id: str | None) -> str:
        outer = record.calls.get(id or "")
        return f" inside {outer.kind} {outer.name!r}" if outer else ""

    return "; ".join(_recorded(call) + inside(call.parent) for call in islice(calls, 5))


def cannot_tell(call: BaseCall) -> str:
    return (
        f"Several tasks make an effect {call.name!r} that looks the same, and a replay could not "
        "tell which is which. This one has not run. Give each its own key=."
    )


def latest_askings(approvals: Iterable[str], record: Record) -> list[Call]:
    """Those that no other of them stands for, in the order in which each was first asked."""
    calls = [record.calls[id] for id in approvals]
    outdated = {id for call in calls for id in call.spec.replaces or ()}

    def first_asked(call: Call) -> int:
        return record.calls.get((call.spec.replaces or [call.id])[-1], call).seq

    return sorted((call for call in calls if call.id not in outdated), key=first_asked)


def replaced_by(call: BaseCall, candidates: list[Call]) -> Call | None:
    """The approval that a new one of its name stands for, of those that were never asked for.

    A denial passes only to the task that was denied. Another task's question is about something
    else, and its answer must not let the denied action through.
    """
    own = [each for each in candidates if each.task == call.task]
    moved = [each for each in candidates if not call.parent.has_spawned(each.task or "/")]
    others = [each for each in candidates if not is_denial(each)]
    return next(iter([*own, *moved, *others]), None)


def is_covered(effect: BaseCall, approval: Call, record: Record) -> bool:
    """Whether a new effect has a person's yes, in a turn where `approval` replaced a denial.

    The new question may have been about something else than the denied one. So each yes since then
    covers one effect of a name, until a person has been asked about one that had none.
    """
    later = [call for call in record.calls.values() if call.changed >= approval.changed]
    effects = [call for call in later if call.kind == EFFECT]
    if any(call.resolved_at or call.outcome.answer for call in effects):
        return True
    answers = (call for call in later if call.name == approval.name and call.kind == APPROVAL)
    granted = sum(call.finished and not is_denial(call) for call in answers)
    return granted > sum(call.name == effect.name for call in effects)


def may_be_denied(denial: Call) -> str:
    return (
        f"It has not run. The replay no longer asks for {_recorded(denial)}, so this could be the "
        "action that was denied. Say retry to let it run, or fail to stop it."
    )


def overlapped(effect: Call, record: Record) -> bool:
    """Whether an effect in stored format 1, which names no task, ran beside one that is like it,
    and no person has been asked about it."""
    if effect.task is not None or effect.pending or effect.resolved_at or effect.outcome.answer:
        return False
    family, _, number = effect.id.rpartition(".")
    earlier, later = (record.calls.get(f"{family}.{int(number) + step}") for step in (-1, 1))
    return any(
        first and second and second.task is None and (first.unsettled or second.seq < first.changed)
        for first, second in ((earlier, effect), (effect, later))
    )


def is_denial(call: Call) -> bool:
    return call.finished and not call.outcome.value["approved"]


def _recorded(call: Call) -> str:
    if call.kind == APPROVAL:
        verdict = "denied" if is_denial(call) else "granted" if call.finished else "open"
        return f"{_shown(call.spec)} ({verdict})"
    return _shown(call.spec)


def _shown(spec: CallSpec, content: Json = UNSET) -> str:
    given = next((each for each in (spec.arguments, content, spec.preview) if each is not UNSET), 0)
    key = "" if spec.key is UNSET else f" (key {spec.key!r})"
    data = f" with {to_json(given).decode()[:500]}" if given != 0 else ""
    return f"{spec.kind} {spec.name!r}{key}{data}"
