"""`turn.state`: a copy for the agent to change, and afterwards the edits that it made."""

from __future__ import annotations

from pydantic_core import to_json

from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Json
from tenure.kernel.patch import diff, patched
from tenure.values.data import to_data

STATE_BYTES_MAX = 128 * 1024 * 1024
_SMALL_EDITS, _WEIGH_EVERY = 64 * 1024, 256


def working_copy(data: Json) -> Json:
    """Shares the strings, so that both this and the later comparison cost nothing per byte."""
    if type(data) is dict:
        return {k: working_copy(v) if type(v) in (dict, list) else v for k, v in data.items()}
    return [working_copy(item) if type(item) in (dict, list) else item for item in data]


def edits_to(saved: Json, changed: object, turn: int) -> list[Json]:
    """Only what changed is checked, since the rest was checked when it was saved."""
    if not isinstance(changed, dict):
        raise InvalidArgument("turn.state must stay a mapping.", "Keep values under keys.")
    edits = diff(saved, dict(changed))
    for edit in edits:
        if edit[0] != "remove":
            edit[-1] = to_data(edit[-1], "turn.state", depth=len(edit[1]))
    weigh = edits and (turn % _WEIGH_EVERY == 0 or len(to_json(edits)) > _SMALL_EDITS)
    if weigh and len(to_json(patched(saved, edits))) > STATE_BYTES_MAX:
        raise InvalidArgument(
            f"turn.state is larger than the limit of {STATE_BYTES_MAX:,} bytes.",
            "Keep large data outside, and a reference to it in the state.",
        )
    return edits
