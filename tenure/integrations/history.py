"""The earlier turns that a model is sent, and the cuts that keep them within its context window.

A *cut* is a step whose result is `{"from": the first turn that is kept, "summary": text or None}`.
The latest one holds for all later turns, unless its turn failed: one input that is too long by
itself must not cost the conversation its past.
"""

from __future__ import annotations

import inspect
import re
from asyncio import to_thread
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace

from pydantic_core import to_json

from tenure.integrations.content import caption_of
from tenure.integrations.outages import is_too_long
from tenure.integrations.stops import plain_calls, with_plain_results
from tenure.integrations.transcript import Dialect, is_tool, recall, rewind_notice, rewind_text
from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Json, Payload
from tenure.kernel.model import STEP
from tenure.kernel.results import PastTurn, text_of
from tenure.turn.calls import history
from tenure.turn.jobs import is_async
from tenure.turn.turn import Turn

CUT = "history cut"
"""The name of the step that makes a cut."""

GONE = (
    "Some earlier turns of this conversation are no longer kept, so you cannot see them. "
    "Do not guess what was said or done in them."
)
"""What the model is told of turns that it would be sent, had they not been pruned or set aside."""

_BYTES_PER_TOKEN = 4
_FILE_BYTES = 1500 * _BYTES_PER_TOKEN
_FILE_DATA = re.compile(rb"[\w+/=-]{%d,}" % _FILE_BYTES)
_RESULT_MAX = 2000
_SHORTEST_PIECE = 1000


class History:
    """The part of a conversation that is sent to the model."""

    def __init__(
        self, turn: Turn, turns: list[PastTurn], dialect: Dialect, last: int | None
    ) -> None:
        """`turns` are what is still kept of the `last` so many before `turn`."""
        self._turns, self._dialect = with_plain_results(turns), dialect
        self._turn, self._last, self._first = turn, last, 1
        self._notice = rewind_notice(turn.number, plain_calls(turn.kept_effects), dialect)
        self.summary: str | None = None
        self.messages: list[Json] = []
        cuts = (
            call.value
            for past in reversed(self._turns)
            if past.outcome != "failed"
            for call in reversed(past.calls)
            if (call.kind, call.name, call.key, call.status) == (STEP, CUT, None, "done")
        )
        self.apply(next(cuts, {"from": 0, "summary": None}))

    @property
    def tokens(self) -> int:
        return _tokens(self.messages)

    @property
    def has_turns(self) -> bool:
        return bool(self._turns)

    def apply(self, cut: Payload) -> None:
        self._turns = [turn for turn in self._turns if turn.number >= cut["from"]]
        self._first = max(self._first, cut["from"])
        self.summary = cut["summary"]
        self.messages = recall(self._turns, self._dialect, self.preface) + self._notice

    @property
    def preface(self) -> list[Json]:
        texts = []
        if self.summary:
            texts.append(f"A summary of the earlier part of this conversation:\n\n{self.summary}")
        if len(self._turns) < self._count_asked_for():
            texts.append(GONE)
        return [self._dialect.user("\n\n".join(texts), "summary")] if texts else []

    def _count_asked_for(self) -> int:
        """How many turns would be sent, had none been pruned."""
        rewound = self._turn._attempt.spec.rewound
        gone = sum(max(0, last - max(after, self._first - 1)) for after, last in rewound)
        count = self._turn.number - self._first - gone
        return count if self._last is None else min(count, self._last)

    def oldest(self, tokens_to_keep: int) -> list[PastTurn]:
        """The fewest turns, and at least one, to leave out so that the rest are that short."""

        def fits(count: int) -> bool:
            return _tokens(recall(self._turns[count:], self._dialect)) <= tokens_to_keep

        return self._turns[: bisect_left(range(len(self._turns)), True, lo=1, key=fits)]

    async def summarize(
        self, turns: list[PastTurn], summarize: Callable[[str], object] | None
    ) -> str | None:
        """A summary of these turns and of the summary so far."""
        if summarize is None:
            return self.summary
        text = "\n\n".join(line for turn in turns for line in self._lines(turn))
        return await _summary(summarize, self.summary, text) if text else self.summary

    def _lines(self, turn: PastTurn) -> Iterator[str]:
        if turn.kept_effects:
            yield rewind_text(turn.kept_effects)
        if not (messages := recall([replace(turn, kept_effects=[])], self._dialect)):
            return
        yield f"User: {caption_of(turn.inputs)}"
        for call in filter(is_tool, turn.calls):
            outcome = text_of([call.error or call.value])[:_RESULT_MAX]
            yield f"Tool {call.name} ({call.status}): {outcome}"
        said = [text for message in messages for text in self._dialect.texts(message) if text]
        if said or turn.output is not None:
            yield f"Assistant: {text_of([*said] or [turn.output])}"


async def _summary(summarize: Callable[[str], object], so_far: str | None, text: str) -> str:
    """Calls the summariser. Text that is too long for its model goes to it in halves."""
    given = f"Summary of what came before: {so_far}\n\n{text}" if so_far else text
    try:
        made = summarize(given) if is_async(summarize) else await to_thread(summarize, given)
        summary = await made if inspect.isawaitable(made) else made
    except Exception as error:
        if len(text) < _SHORTEST_PIECE or not is_too_long(error):
            raise
        half = len(text) // 2
        return await _summary(
            summarize, await _summary(summarize, so_far, text[:half]), text[half:]
        )
    if not isinstance(summary, str):
        raise InvalidArgument(
            f"summarize returned a {type(summary).__name__}.", "Return the summary as a str."
        )
    return summary


async def read_turns(turn: Turn, last: int | None) -> tuple[list[PastTurn], list[PastTurn]]:
    """The `last` turns, and all those since the last success, whose state was never saved.

    The second list has the turns that were rewound with their state kept, too.
    """
    attempt, spec = turn._attempt, turn._attempt.spec
    is_apart = spec.rewound != spec.undone
    sent = await turn.history(last, calls=True) if is_apart else None
    count = 1 if is_apart or last == 0 else last
    while True:
        turns = await history.read(attempt, count, True, spec.undone)
        saved = [at for at, each in enumerate(turns) if each.outcome == "succeeded"]
        if saved or count is None or len(turns) < count:
            if sent is None:
                sent = turns if last is None else turns[max(0, len(turns) - last) :]
            return sent, turns[saved[-1] + 1 :] if saved else turns
        count *= 4


def _tokens(messages: list[Json]) -> int:
    """An estimate of the messages' tokens. A file counts the same whatever its size."""
    text, files = _FILE_DATA.subn(b"", to_json(messages)) if messages else (b"", 0)
    return (len(text) + files * _FILE_BYTES) // _BYTES_PER_TOKEN
