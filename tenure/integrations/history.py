"""The earlier turns that a model is sent, and the cuts that keep them within its context window.

A *cut* is a step whose result is `{"from": the first turn that is kept, "summary": text or None}`.
The latest one holds for all later turns, unless its turn failed: one input that is too long by
itself must not cost the conversation its past.
"""

from __future__ import annotations

import pickle
import re
from bisect import bisect_left
from collections import defaultdict
from copy import deepcopy
from weakref import ref

from pydantic_core import to_json

from tenure.integrations import cache
from tenure.integrations.changes.seals import Seals
from tenure.integrations.message_edits import without_oldest
from tenure.integrations.options import Options
from tenure.integrations.rewinds import read_rewrites
from tenure.integrations.stops import plain_calls, with_plain_results
from tenure.integrations.summaries import GONE, HEADING, count_left_out
from tenure.integrations.transcript import (
    Dialect,
    Rewrites,
    extended,
    recall,
    rewind_notice,
    without_orphans,
)
from tenure.kernel.events import Json, Payload
from tenure.kernel.model import STEP
from tenure.kernel.results import PastTurn
from tenure.turn.calls import history
from tenure.turn.turn import Turn

CUT = "history cut"
"""The name of the step that makes a cut."""

_BYTES_PER_TOKEN = 4
_FILE_BYTES = 1500 * _BYTES_PER_TOKEN
_FILE_DATA = re.compile(rb"[\w+/=-]{%d,}" % _FILE_BYTES)


class History:
    """The part of a conversation that is sent to the model."""

    def __init__(self, turn: Turn, dialect: Dialect, last: int | None) -> None:
        self._turn, self.dialect, self._last = turn, dialect, last
        self._notice = rewind_notice(turn.number, plain_calls(turn.kept_effects), dialect)
        self._turns: list[tuple[int, bytes]] = []
        """Each with its number. They are unpickled only to be cut."""
        self._rewrites: dict[int, bytes] = {}
        """What rewound turns changed in place, by the number of the turn that they follow."""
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
            self._rewrites = known.rewrites
        elif turns:  # After a rewind, no bookmark holds.
            rewrites = await read_rewrites(attempt, turns[0].number)
            self._rewrites = {number: pickle.dumps(each) for number, each in rewrites.items()}
        added, left = self._add(turns), self._keep_last()
        preface, old, weight, goes_on = self._new_preface(), list[Json](), 0, False
        if known and known.made_for() is options:
            (old_preface, old), weight = known.read(), known.weight
            self.seals, known.seals = known.seals or self.seals, None
            goes_on = not left and (known.first, known.preface) == (self._first, self._preface_text)
        if goes_on:
            preface = old_preface
            messages = extended(old[:], added, {}, self.dialect, self.first_turn, preface)
        else:
            kept = left or (self._unpickled() if known else added)
            messages = _shared_with(old, self._recall(preface, kept))
        self._set_messages(preface, messages)
        if self._turns:
            if messages[: len(old)] != old:
                old, weight = [], 0
            weight += cache.weight_of(messages[len(old) :])
            held = {at: each for at, each in self._rewrites.items() if at >= self.first_turn}
            state = tuple(self._turns), held, self._first, self.summary, self._preface_text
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

    def _rewrites_after(self, turns: list[PastTurn]) -> dict[int, Rewrites]:
        numbers = (turn.number for turn in turns if turn.number in self._rewrites)
        return {number: pickle.loads(self._rewrites[number]) for number in numbers}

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
        rewrites = self._rewrites_after(turns)
        return extended(preface[:], turns, rewrites, self.dialect, self.first_turn, preface)

    def _drop(self, cut: Payload) -> None:
        self._first, self.summary = max(self._first, cut["from"]), cut["summary"]
        self._turns = [each for each in self._turns if each[0] >= self._first]

    def _set_messages(self, preface: list[Json], messages: list[Json]) -> None:
        self.preface = preface
        self.messages = without_orphans(messages, preface, self.dialect) + self._notice

    def _new_preface(self) -> list[Json]:
        return [self.dialect.user(text, "summary")] if (text := self._preface_text) else []

    @property
    def _preface_text(self) -> str:
        texts = []
        if self.summary:
            texts.append(HEADING + self.summary)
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
        rewrites = self._rewrites_after(turns)

        def fits(count: int) -> bool:
            return _tokens(recall(turns[count:], rewrites, self.dialect)) <= tokens_to_keep

        return turns[: bisect_left(range(len(turns)), True, lo=1, key=fits)]

    def left_out_with(self, turns: list[PastTurn], past: list[Json], now: list[Json]) -> list[Json]:
        """The messages that a cut of these oldest turns leaves out, with their latest edits.

        The running turn began with `past`, and has made `now` of it.
        """
        rest = self._unpickled()[len(turns) :]
        kept = recall(rest, self._rewrites_after(rest), self.dialect) + self._notice
        before, after = (
            without_oldest(past, now, count_left_out(past, each, self.dialect))
            for each in (self.messages, kept)
        )
        staying, preface = set(map(id, after)), [] if self.messages is past else self.preface
        return [*preface, *(message for message in before if id(message) not in staying)]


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
