"""`access`, which gives an agent's own effect what the broker has admitted it to."""

from __future__ import annotations

from contextvars import ContextVar

from tenure.extensions.author import Access
from tenure.kernel.errors import Conflict

admitted: ContextVar[Access | None] = ContextVar("tenure_access", default=None)


def access() -> Access:
    """The `url` and `credential` of the resource that the running effect was admitted to."""
    if (granted := admitted.get()) is None:
        raise Conflict(
            "There is access only inside an effect that was admitted to a resource.",
            "Give turn.effect an action=tenure.Action(resource=...).",
        )
    return granted
