"""The earlier turns that a model is sent, and the cuts that keep them within its context window.

A *cut* is a step whose result is `{"from": the first turn that is kept, "summary": text or None}`.
The latest one holds for all later turns, unless its turn failed: one input that is too long by
itself must not cost the conversation its past.
"""

from __future__ import annotations

import inspect
import pickle
import re
from asyncio import to_thread
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import replace
from weakref import ref

from pydantic_core import to_json

from tenure.integrations import cache
from tenure.integrations.changes.seals import Seals
from tenure.integrations.content import caption_of
from tenure.integrations.options import Options
from tenure.integrations.outages import is_too_long
from tenure.integrations.stops import plain_calls, with_plain_results
from tenure.integrations.transcript import (
    Dialect,
    extended,
    is_tool,
    recall,
    rewind_notice,
    rewind_text,
    shown,
    without_orphans,
)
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

    def __init__(self, turn: Turn, dialect: Dialect, last: int | None) -> None:
        self._turn, self._dialect, self._last = turn, dialect, last
        self._notice = rewind_notice(turn.number, plain_calls(turn.kept_effects), dialect)
        self._turns: list[tuple[int, bytes]] = []
        """Each with its number. They are unpickled only to be cut."""
        self._first = 1
        self.summary: str | None = None
        self.preface: list[Json] = []
        """The message, if any, that stands for the turns that are left out."""
        self.messages: list[Json] = []
        """Later turns share each of these, so none may be changed."""
        self.seals = Seals()
        self._entry: cache.Entry | None = None

    @classmethod
    async def read(
        cls, turn: Turn, dialect: Dialect, options: Options
    ) -> tuple[History, list[PastTurn]]:
        """The history, and the turns since the last success, whose state was never saved."""
        self, spec = cls(turn, dialect, options.last_turns), turn._attempt.spec
        turns, are_all = await self._read_new(options)
        unsaved = _since_success(turns, are_all) if spec.rewound == spec.undone else None
        return self, await _read_unsaved(turn) if unsaved is None else unsaved

    async def _read_new(self, options: Options) -> tuple[list[PastTurn], bool]:
        """Goes on from the cache. It gives the turns that it read, and whether those are all."""
        attempt = self._turn._attempt
        known = cache.get(attempt)
        bookmark = known.bookmark if known else {}
        turns, bookmark = await history.read_since(attempt, bookmark, self._last)
        if known := None if bookmark["whole"] else known:
            self._turns, self._first, self.summary = list(known.turns), known.first, known.summary
        added, left = self._add(turns), self._keep_last()
        preface, old, weight, goes_on = self._new_preface(), list[Json](), 0, False
        if known and known.made_for() is options:
            (old_preface, old), weight = known.read(), known.weight
            self.seals, known.seals = known.seals or self.seals, None
            goes_on = not left and (known.first, known.preface) == (self._first, self._preface_text)
        if goes_on:
            preface = old_preface
            messages = extended(old[:], added, self._dialect, self.first_turn, preface)
        else:
            kept = left or (self._unpickled() if known else added)
            messages = _shared_with(old, self._recall(preface, kept))
        self._set_messages(preface, messages)
        if self._turns:
            if messages[: len(old)] != old:
                old, weight = [], 0
            weight += cache.weight_of(messages[len(old) :])
            state = tuple(self._turns), self._first, self.summary, self._preface_text
            self._entry = cache.Entry(bookmark, *state, ref(options), (preface, messages), weight)
            cache.put(attempt, self._entry)
        return turns, bookmark["whole"] and (self._last is None or len(turns) < self._last)

    def pass_on_seals(self) -> None:
        """Lets the next turn use the framework's messages that this one has loaded."""
        if self._entry:
            self._entry.keep(self.seals)

    def _add(self, turns: list[PastTurn]) -> list[PastTurn]:
        """Takes in the next turns with their latest cut, and gives those that it leaves."""
        turns = with_plain_results(turns)
        if cut := _latest_cut(turns):
            self._drop(cut)
        turns = [turn for turn in turns if turn.number >= self._first]
        self._turns += ((turn.number, pickle.dumps(turn)) for turn in turns)
        # An integration reads the turns that did not succeed, and the messages must share nothing.
        return [turn if turn.outcome == "succeeded" else deepcopy(turn) for turn in turns]

    def _keep_last(self) -> list[PastTurn]:
        """Drops any turns beyond `last_turns`, with their cuts. If it did, it gives the rest."""
        if self._last is None or len(self._turns) <= self._last:
            return []
        del self._turns[: -self._last]
        if not _latest_cut(turns := self._unpickled()):
            self._first, self.summary = 1, None
        return turns

    def _unpickled(self) -> list[PastTurn]:
        return [pickle.loads(turn) for _, turn in self._turns]

    @property
    def tokens(self) -> int:
        return _tokens(self.messages)

    @property
    def has_turns(self) -> bool:
        return bool(self._turns)

    @property
    def first_turn(self) -> int:
        """The number of the turn that the messages begin with, which may be the running one."""
        return self._turns[0][0] if self._turns else self._turn.number

    def apply(self, cut: Payload) -> None:
        self._drop(cut)
        preface = self._new_preface()
        self._set_messages(preface, self._recall(preface, self._unpickled()))

    def _recall(self, preface: list[Json], turns: list[PastTurn]) -> list[Json]:
        return extended(preface[:], turns, self._dialect, self.first_turn, preface)

    def _drop(self, cut: Payload) -> None:
        self._first, self.summary = max(self._first, cut["from"]), cut["summary"]
        self._turns = [each for each in self._turns if each[0] >= self._first]

    def _set_messages(self, preface: list[Json], messages: list[Json]) -> None:
        self.preface = preface
        self.messages = without_orphans(messages, preface, self._dialect) + self._notice

    def _new_preface(self) -> list[Json]:
        return [self._dialect.user(text, "summary")] if (text := self._preface_text) else []

    @property
    def _preface_text(self) -> str:
        texts = []
        if self.summary:
            texts.append(f"A summary of the earlier part of this conversation:\n\n{self.summary}")
        if len(self._turns) < self._count_asked_for():
            texts.append(GONE)
        return "\n\n".join(texts)

    def _count_asked_for(self) -> int:
        """How many turns would be sent, had none been pruned."""
        rewound = self._turn._attempt.spec.rewound
        gone = sum(max(0, last - max(after, self._first - 1)) for after, last in rewound)
        count = self._turn.number - self._first - gone
        return count if self._last is None else min(count, self._last)

    def oldest(self, tokens_to_keep: int) -> list[PastTurn]:
        """The fewest turns, and at least one, to leave out so that the rest are that short."""
        turns = self._unpickled()

        def fits(count: int) -> bool:
            return _tokens(recall(turns[count:], self._dialect)) <= tokens_to_keep

        return turns[: bisect_left(range(len(turns)), True, lo=1, key=fits)]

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
            yield rewind_text(turn.kept_effects, self._dialect)
        if not (messages := recall([replace(turn, kept_effects=[])], self._dialect)):
            return
        yield f"User: {caption_of(turn.inputs)}"
        for call in filter(is_tool, turn.calls):
            value = shown(call, self._dialect) if call.status == "done" else None
            outcome = text_of([call.error or value])[:_RESULT_MAX]
            yield f"Tool {call.name} ({call.status}): {outcome}"
        said = [text for message in messages for text in self._dialect.texts(message) if text]
        if said or turn.output is not None:
            yield f"Assistant: {text_of([*said] or [turn.output])}"


def _latest_cut(turns: list[PastTurn]) -> Json:
    cuts = (
        call.value
        for past in reversed(turns)
        if past.outcome != "failed"
        for call in reversed(past.calls)
        if (call.kind, call.name, call.key, call.status) == (STEP, CUT, None, "done")
    )
    return next(cuts, None)


def _shared_with(old: list[Json], messages: list[Json]) -> list[Json]:
    """The messages, each as the old one that is just like it, if any, so that it loads no more."""
    if not old:
        return messages
    alike = defaultdict[bytes, list[Json]](list)
    for message in old:
        alike[to_json(message)].append(message)
    return [same.pop() if (same := alike[to_json(each)]) else each for each in messages]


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


async def _read_unsaved(turn: Turn) -> list[PastTurn]:
    """The turns since the last success, with those that were rewound with their state kept."""
    attempt, count = turn._attempt, 1
    while True:
        turns = await history.read(attempt, count, True, attempt.spec.undone)
        if (unsaved := _since_success(turns, len(turns) < count)) is not None:
            return unsaved
        count *= 4


def _since_success(turns: list[PastTurn], are_all: bool) -> list[PastTurn] | None:
    """The turns after the last that succeeded, or None if that may be an earlier one."""
    saved = [at for at, each in enumerate(turns) if each.outcome == "succeeded"]
    return turns[saved[-1] + 1 :] if saved else turns if are_all else None


def _tokens(messages: list[Json]) -> int:
    """An estimate of the messages' tokens. A file counts the same whatever its size."""
    text, files = _FILE_DATA.subn(b"", to_json(messages)) if messages else (b"", 0)
    return (len(text) + files * _FILE_BYTES) // _BYTES_PER_TOKEN
