"""`Action` and `access`, by which an agent's own effect asks the broker for admission."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass

from tenure.extensions.author import Access
from tenure.kernel.errors import Conflict

admitted: ContextVar[Access | None] = ContextVar("tenure_access", default=None)


@dataclass(frozen=True)
class Action:
    """What an effect needs admission to, given as `turn.effect(..., action=)`.

    The policy knows the effect as `effect:NAME`. `requires` names guarantees that the resource must
    have. `precondition` is called just before the effect, and must return True.
    """

    resource: str | None = None
    requires: Sequence[str] = ()
    precondition: Callable[[], object] | None = None


def access() -> Access:
    """The `url` and `credential` of the resource that the running effect was admitted to."""
    if (granted := admitted.get()) is None:
        raise Conflict(
            "There is access only inside an effect that was admitted to a resource.",
            "Give turn.effect an action=tenure.Action(resource=...).",
        )
    return granted
