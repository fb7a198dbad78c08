"""An attempt's view of its turn's record, and its guard against leaving the recorded path."""

from __future__ import annotations

from typing import Any

from pydantic_core import to_json

from tenure.kernel.errors import ChildFailed, EffectFailed
from tenure.kernel.events import Payload
from tenure.kernel.model import APPROVAL, CHILD, CLEARED, COMPLETED, EFFECT, SLEEP, STARTED, Call
from tenure.values import exceptions
from tenure.values.returns import Returns

CALLS_MAX = 1_000_000


class Record:
    def __init__(self, calls: dict[str, Call]) -> None:
        self.calls = calls
        self.unclaimed: dict[str, Call] = {}
        """Effects that an earlier attempt started, and that this one has not asked for yet."""
        self.unasked: dict[str, Call] = {}
        """Likewise, open approvals."""
        self.unslept: dict[tuple[str, ...], list[float]] = {}
        """Likewise, the lengths of sleeps, by the calls that they are inside of."""
        self.held_back: Payload = {}
        self._inside: dict[str, list[str]] = {}
        for call in calls.values():
            if call.kind in (EFFECT, CHILD) and (call.status != CLEARED or call.kind == CHILD):
                self.unclaimed[call.id] = call
                for ancestor in call.about.get("inside", ()):
                    self._inside.setdefault(ancestor, []).append(call.id)
            elif call.kind == APPROVAL and call.status == STARTED:
                self.unasked[call.id] = call
            elif call.kind == SLEEP:
                inside = tuple(call.about.get("inside", ()))
                self.unslept.setdefault(inside, []).append(call.about["seconds"])

    def claim(self, id: str) -> None:
        self.unclaimed.pop(id, None)

    def claim_inside(self, id: str) -> None:
        """A call that is answered from the record answers for the effects that it made."""
        for nested in self._inside.pop(id, ()):
            self.claim(nested)

    def divergence(self) -> str:
        recorded = "; ".join(_shown(call.about) for call in list(self.unclaimed.values())[:5])
        return (
            f"The replay left the recorded path. It asked for {_shown(self.held_back)}, but never "
            f"for {recorded}, which is on record. The new one has not run. Put what varies in a "
            "step, give the effect a key, or restore the earlier code; then retry the turn."
        )


def read(call: Call, returns: Returns, cause: BaseException | None = None) -> Any:
    """Returns or raises what a finished call has on record. `cause` is the first run's own."""
    outcome = call.outcome
    if call.status == COMPLETED:
        return returns.read(outcome["value"], f"The recorded result of {call.name!r}")
    if "error" in outcome:
        error = exceptions.rebuild(outcome["error"])
        raise error from cause
    raise (ChildFailed if call.kind == CHILD else EffectFailed)(outcome["reason"])


def _shown(about: Payload) -> str:
    arguments = to_json(about.get("arguments", about.get("content"))).decode()
    key = f" (key {about['key']!r})" if "key" in about else ""
    return f"{about['kind']} {about['name']!r}{key} with {arguments[:500]}"
