"""`turn.state`, kept so that a replay sees at each point what the first run saw.

The agent's own code sees a view that changes only by its own writes and by `TurnState.apply`. The
functions of recorded calls see a draft, which is that view with every call's pending edits.

- `state` has the interface, joins the parts, and follows each try of a call from start to end.
- `containers` and `numbers` have the values that user code holds.
- `access` turns their reads and writes into edits, which `pending` keeps and finds conflicts in.
- `nodes` keeps both versions of each dict and list.
- `aliases` follows the plain dicts and lists that user code assigned and still holds.
- `records` writes edits as JSON and applies them again, and `saving` ends the turn.
"""

from tenure.turn.state.state import TurnState

__all__ = ["TurnState"]
