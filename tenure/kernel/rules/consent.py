"""Who may grant a consent, which is an approval that the access policy asks for."""

from __future__ import annotations

from collections.abc import Collection
from fnmatch import fnmatchcase

from tenure.kernel.errors import PermissionDenied
from tenure.kernel.events import LOCAL
from tenure.kernel.model import TurnState


def senders(turn: TurnState | None, *others: str) -> list[str]:
    """The subjects behind a turn's inputs, and `others`, without the owner."""
    inputs = turn.inputs if turn else []
    return sorted({*others}.union(*(input.admitted.senders for input in inputs)) - {LOCAL})


def check_approver(subject: str, askers: Collection[str], approvers: Collection[list[str]]) -> None:
    """Raises unless `subject` may grant it. Each rule's patterns in `approvers` must be met."""
    for patterns in approvers:
        if not any(fnmatchcase(subject, pattern) for pattern in patterns):
            raise PermissionDenied(
                f"The policy does not name {subject} among the approvers of this consent.",
                f"Answer as one of: {', '.join(patterns)}.",
            )
    if subject != LOCAL and subject in askers:
        raise PermissionDenied(
            f"{subject} asked for this consent, and so cannot grant it.",
            "Have another of the policy's approvers answer, or deny it."
            if approvers
            else "Answer with a token of another name, or as the home's owner.",
        )
