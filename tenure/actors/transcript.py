"""A transcript: the text that a turn emits.

It is for live listeners, and is stored only on request.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tenure.values.data import append_text

_LATEST_MAX = 32


class Delta(str):
    """A piece of a turn's text, to be added after taking back the last `discard` characters.

    `discard` is 0 unless a step runs again and says something else this time.
    """

    discard: int
    input_ids: tuple[str, ...]

    def __new__(cls, text: str, discard: int = 0, input_ids: tuple[str, ...] = ()) -> Delta:
        delta = str.__new__(cls, text)
        delta.discard, delta.input_ids = discard, input_ids
        return delta

    @property
    def text(self) -> str:
        return str.__str__(self)

    def apply(self, so_far: str) -> str:
        """The whole text after this delta."""
        return so_far[: max(0, len(so_far) - self.discard)] + self


@dataclass(frozen=True)
class Phase:
    """What a turn says it is doing. `progress` runs from 0 to 1."""

    name: str
    progress: float | None = None
    input_ids: tuple[str, ...] = ()
    reasoning: str = ""
    """In the phase `reasoning`, all that the running step has emitted of it so far."""


class TextChunk(NamedTuple):
    """A turn's text for another host: its first `offset` characters, and then `text`."""

    turn: str
    input_ids: tuple[str, ...]
    offset: int
    text: str


class _Pieces:
    """Text, with the calls that each piece of it was emitted inside of. A piece takes 8 bytes."""

    def __init__(self) -> None:
        self.chunks: list[str] = []
        self.paths: dict[tuple[str, ...], int] = {}
        self._numbers, self._lengths = array("I"), array("I")

    def add(self, calls: tuple[str, ...], text: str) -> None:
        append_text(self.chunks, text)
        number = self.paths.setdefault(calls, len(self.paths))
        if not self._numbers or self._numbers[-1] != number:
            self._numbers.append(number)
            self._lengths.append(0)
        self._lengths[-1] += len(text)

    def __iter__(self) -> Iterator[tuple[tuple[str, ...], str]]:
        text, paths, at = "".join(self.chunks), list(self.paths), 0
        for number, length in zip(self._numbers, self._lengths, strict=True):
            yield paths[number], text[at : at + length]
            at += length


class Transcript:
    """A turn's text across its attempts.

    A replay says again what listeners already have. That part is `_ahead` of the replay, and is
    taken back only if the replay turns out to say something else.
    """

    def __init__(
        self, turn: str, input_ids: tuple[str, ...], tell: Callable[[Delta], None]
    ) -> None:
        self.turn, self.input_ids, self._tell = turn, input_ids, tell
        self.phase: Phase | None = None
        self.attempt = 0
        """The latest attempt that has written to it. Earlier ones are ignored."""
        self.parked = False
        """The turn is out of memory, so this is kept only for those who are listening."""
        self.mirrored = False
        """The turn runs on another host, and this is a copy."""
        self.kept = False
        """It is to be stored if the turn is cancelled."""
        self._told = 0
        """The length of the text that listeners have."""
        self._size = 0
        """The length of the text that this attempt has emitted."""
        self._pieces = _Pieces()
        self._by_call: dict[str, list[str]] = {}
        self._latest: list[str] = []
        """The latest chunks, all from inside `_latest_calls`, which those two have yet to get."""
        self._latest_calls: tuple[str, ...] = ()
        self._ahead, self._caught_up = "", 0

    def so_far(self) -> str:
        self._settle()
        return "".join(self._pieces.chunks) + self._ahead[self._caught_up :]

    def chunk_of(self, delta: Delta) -> TextChunk:
        """The delta that listeners have just had, in the form that other hosts take."""
        return TextChunk(self.turn, self.input_ids, self._told - len(delta), delta.text)

    def emit(self, calls: tuple[str, ...], text: str) -> None:
        """`calls` are those that the text was emitted inside of."""
        if calls != self._latest_calls or len(self._latest) >= _LATEST_MAX:
            self._settle()
            self._latest_calls = calls
        self._latest.append(text)
        self._size += len(text)
        if self._ahead:
            if rest := text[self._catch_up(text) :]:
                self._diverge(rest)
        elif text:
            self._told += len(text)
            self._tell(Delta(text, 0, self.input_ids))

    def _settle(self) -> None:
        if self._latest:
            text, self._latest = "".join(self._latest), []
            self._pieces.add(self._latest_calls, text)
            for call in self._latest_calls:
                append_text(self._by_call.setdefault(call, []), text)

    def _catch_up(self, text: str) -> int:
        """Passes as much of the text as listeners have already, and says how much that is."""
        expected = self._ahead[self._caught_up : self._caught_up + len(text)]
        agreed = next((at for at, old in enumerate(expected) if old != text[at]), len(expected))
        self._caught_up += agreed
        return agreed

    def replay(self) -> None:
        """The agent starts from the top, so all the text so far is ahead of it."""
        self.parked = False
        self._ahead, self._caught_up = self.so_far(), 0
        self._pieces, self._size = _Pieces(), 0

    def retract(self, call: str) -> None:
        """The call is about to run, so what it said in any earlier run no longer stands."""
        self._settle()
        before = self._pieces
        if self._by_call.pop(call, None) is None or all(call not in c for c in before.paths):
            return
        self.replay()
        for each in {each for calls in before.paths if call not in calls for each in calls}:
            self._by_call.pop(each, None)
        for calls, text in before:
            if call not in calls:
                self.emit(calls, text)

    def reuse(self, calls: tuple[str, ...], otherwise: str) -> None:
        """The last of `calls` is answered from the record, so what it once said stands."""
        self._settle()
        said = "".join(self._by_call.pop(calls[-1], ())) or otherwise
        if said:
            self.emit(calls, said)

    def mirror(self, chunk: TextChunk) -> None:
        self.mirrored, self.input_ids = True, chunk.input_ids
        kept = ""
        if chunk.offset != self._size:
            kept = self.so_far()[: chunk.offset]
            self.replay()
        self.emit((), kept + chunk.text)

    def finish(self) -> None:
        """Takes back what an earlier attempt said and the last one did not."""
        if self._caught_up < len(self._ahead):
            self._diverge("")

    def _diverge(self, text: str) -> None:
        discard = len(self._ahead) - self._caught_up
        self._ahead, self._caught_up = "", 0
        self._told += len(text) - discard
        self._tell(Delta(text, discard, self.input_ids))
