"""What a test is told of one run of its agent."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from tenure.kernel.events import Event, Json
from tenure.kernel.results import Result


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
