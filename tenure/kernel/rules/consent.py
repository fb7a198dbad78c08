"""Who may grant a consent, which is an approval that the access policy asks for."""

from __future__ import annotations

from collections.abc import Collection
from fnmatch import fnmatchcase

from tenure.kernel.errors import PermissionDenied
from tenure.kernel.events import LOCAL, Payload
from tenure.kernel.model import TurnState


def senders(turn: TurnState | None, *others: str) -> Payload:
    """The field `senders`: the subjects behind a turn's inputs, and `others`, but for the owner."""
    inputs = turn.inputs if turn else []
    found = {*others}.union(*(part.about.get("senders", ()) for part in inputs)) - {LOCAL}
    return {"senders": sorted(found)} if found else {}


def check_approver(subject: str, askers: Collection[str], approvers: Collection[list[str]]) -> None:
    """`approvers` has the patterns of each rule that names any, and every rule must be met."""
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
