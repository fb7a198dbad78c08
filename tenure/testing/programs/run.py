"""One run of a program from its top, and the notes that it leaves with the recorder.

Each of these notes names its `program` and its `run`:

| `saw`      | Fields                             | Meaning                                      |
|------------|------------------------------------|----------------------------------------------|
| `began`    | `turn`, `version`, `may_fail`      | The agent function was entered.              |
| `asked`    | `place`, `kind`, `seconds`         | It makes a recorded call or sets a deadline. |
| `throttled`| `place`                            | The call is under the shared limit.          |
| `may retry`| `place`, `inside`                  | The step has retries, and these places in it.|
| `entered`  | `place`, `action`, `idempotent`    | A step's or an effect's function runs.       |
| `landed`   | `place`, `action`, `idempotent`    | An effect changed the world.                 |
| `got`      | `place`, `lane`, `value`, `failed` | A call returned or raised.                   |
| `gave up`  | `place`                            | A call was cancelled.                        |
| `decided`  | `place`, `lane`, `value`           | It saw a winner, an order, state or a draw.  |
| `raised`   | `place`                            | A failure is on its way to end the turn.     |
| `finished` | `state`, `counted`                 | The agent function returns.                  |

The person adds `verdict` for an uncertain effect, and `shown` each time that they see an approval,
with its id as `question` and how many `times` they have seen it before. `answered` has the same
fields, and means that the question was still open at that showing and has taken the answer.
Whoever reads the session's state after the turn may add `saved`, with the fields of `finished`.
"""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any, NamedTuple

from tenure import Turn
from tenure.kernel.events import Json, Payload
from tenure.testing.programs.tree import AstNode
from tenure.testing.recorder import Recorder

AGENT = "program"
"""The name that a host must give the agent, by which programs start their children."""
LIMIT = "provider"
"""The shared limit that some of the calls of a `limited` agent are under."""


def content(program: str, tree: AstNode) -> Json:
    """The input that has the agent run `tree`. No two programs may have the same name."""
    return {"program": program, "tree": json.dumps(tree)}


@dataclass
class _Run:
    turn: Turn
    recorder: Recorder
    random: Random
    """For what differs from run to run, such as how long I/O takes."""
    version: int
    program: str
    tree: AstNode
    handlers: dict[str, Callable[[_Scope, AstNode], Awaitable[None]]]
    """What to do for each kind of node."""
    limited: bool = False
    id: str = field(init=False)
    jobs: dict[str, Any] = field(default_factory=dict)
    """The object behind the call at each place, so that calling again passes the same one."""
    returned: set[str] = field(default_factory=set)
    """The places whose calls have returned."""
    finished: bool = False
    """It has told the recorder its final state, which a task that it cancelled must leave be."""

    def __post_init__(self) -> None:
        # Hosts may share a seed, and two of them may begin a run at once.
        self.id = f"{len(self.notes('began'))}.{self.random.getrandbits(24):06x}"

    def note(self, saw: str, **fields: Json) -> None:
        self.recorder.note(saw, self.turn.session_id, program=self.program, run=self.id, **fields)

    def notes(self, saw: str, **fields: Json) -> list[Payload]:
        """The notes of this kind, with these fields, from every run of the program so far."""
        return self.recorder.seen(saw, self.turn.session_id, program=self.program, **fields)

    async def jitter(self, longest: float) -> None:
        await asyncio.sleep(self.random.random() * longest)


class _Scope(NamedTuple):
    """Where in a run some code is."""

    run: _Run
    lane: str | None
    """What is seen in one lane must come in the same order on every run. `None` is not compared."""
    counted: list[str]
    """The tallies that the enclosing call or turn has made, or knows its own calls to have made."""

    async def play(self, block: Sequence[AstNode]) -> None:
        for node in block:
            await self.run.handlers[node.kind](self, node)

    def decide(self, node: AstNode, value: Json) -> None:
        self.run.note("decided", place=node.place, lane=self.lane, value=value)

    def apart(self, node: AstNode) -> _Scope:
        """A lane of its own, for code whose order against the code around it is not promised."""
        return self._replace(lane=self.lane and node.place)
