"""Brings a client's copy of a reply up to date, by as few changes as will do.

What a client has up to its last call or question stands. Only the *tail*, which is the text and
reasoning after that, can be replaced. That happens when a step runs again and says something else.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

from tenure.integrations.content import as_text
from tenure.integrations.front_ends.thread import Entry, Part, reasoning_after


class Change(NamedTuple):
    """One change to a reply.

    - `add` appends a part. Text and reasoning begin empty.
    - `extend` adds `text` to a part.
    - `end` gives a call its result or its error.
    - `retract` removes a part of the tail. The whole tail goes, from its end.
    """

    verb: Literal["add", "extend", "end", "retract"]
    part: Part
    text: str = ""


class ClientReply:
    """The parts that a client has of one entry's reply, and of the earlier ones in its turn."""

    def __init__(self, entry: Entry, parts: list[Part], before: Iterable[Part] = ()) -> None:
        self.entry, self.parts = entry, parts
        self._before = list(before) or [part for each in entry.earlier for part in each.parts]
        self.awaited: set[str] = set()
        """The calls in earlier replies whose results this one is to show, by their parts' ids."""

    def advance(self, live: str = "", reasoning: Part | None = None) -> Iterator[Change]:
        """The changes up to now, given the turn's `live` text and the running step's reasoning."""
        for part in (part for each in self.entry.earlier for part in each.parts):
            if part.is_over and part.id in self.awaited - {each.id for each in self.parts}:
                self.parts.append(part)
                yield from (Change("add", part), Change("end", part))
        entry, shown = self.entry, {part.id: part for part in self.parts}
        text, ends = self._text(live)
        thoughts: list[Part] = []
        for part, end in zip(entry.parts, ends, strict=True):
            if part.kind == "reasoning":
                thoughts.append(part)
            elif part.kind != "text":
                if part.id not in shown:
                    is_awaited = part is entry.parts[-1] and not (part.is_over or entry.is_over)
                    before = text if is_awaited else text[: max(end, part.after)]
                    yield from self._set_tail(thoughts, before.rstrip("\n"))
                    shown[part.id] = replace(part, is_over=False)
                    self.parts.append(shown[part.id])
                    yield Change("add", part)
                if part.is_over and not shown[part.id].is_over:
                    shown[part.id].is_over = True
                    shown[part.id].result, shown[part.id].error = part.result, part.error
                    yield Change("end", part)
                thoughts = []
        if reasoning and reasoning.id == reasoning_after(entry, "").id and not entry.is_over:
            thoughts.append(reasoning)
        if entry.successor:
            text = text[: ends[-1]] if ends else ""
        yield from self._set_tail(thoughts, text if entry.result else text.rstrip("\n"))

    def add(self, parts: Iterable[Part]) -> Iterator[Change]:
        """Appends those of these parts that the client lacks."""
        for part in parts:
            if all(part.id != each.id for each in (*self._before, *self.parts)):
                self.parts.append(part)
                yield Change("add", part)

    def _text(self, live: str) -> tuple[str, list[int]]:
        """The turn's text as far as it is known, and how far it had come at each part.

        The log fills in what the live text lacks, as after a restart.
        """
        entry = self.entry
        output = as_text(entry.result.output) if entry.result else ""
        text = entry.said or ("" if live == output else live)
        at, ends = 0, []
        for part in (part for each in (*entry.earlier, entry) for part in each.parts):
            if part.kind == "text":
                found, piece = text.find(part.text, at), part.text
                if found >= 0:
                    at = found + len(piece)
                elif piece.startswith(text[at:].lstrip("\n")):
                    text = f"{text[:at]}\n\n{piece}" if at else piece
                    at = len(text)
            ends.append(at)
        if output not in text:
            text = _ending_with(text, output)
        return text, ends[len(ends) - len(entry.parts) :]

    def _set_tail(self, thoughts: list[Part], text: str) -> Iterator[Change]:
        start = len(self.parts)
        while start and self.parts[start - 1].is_prose:
            start -= 1
        settled, tail = [*self._before, *self.parts[:start]], self.parts[start:]
        own, has = _after(settled, text), "".join(p.text for p in tail if p.kind == "text")
        thought = {part.id: part for part in self.parts if part.kind == "reasoning"}
        if own.startswith(has):
            more: str | None = own[len(has) :]
        else:  # Unless the client is only ahead, of a replay or of the log, it has the wrong text.
            more = "" if "".join(own.split()) in "".join(has.split()) else None
        # Reasoning and text come by different ways, so the text may have overtaken it.
        is_late = all(part.kind == "text" for part in tail) and any(
            each.id not in thought for each in thoughts
        )
        if more is None or is_late or any(_differ(thought.get(t.id), t, tail) for t in thoughts):
            while len(self.parts) > start:
                thought.pop((gone := self.parts.pop()).id, None)
                yield Change("retract", gone)
            more = own
        for each in thoughts:
            if each.id not in thought:
                thought[each.id] = Part("reasoning", each.id)
                self.parts.append(thought[each.id])
                yield Change("add", thought[each.id])
            if each.text.startswith((part := thought[each.id]).text):
                yield from _extend(part, each.text[len(part.text) :])
        if more and self.parts and self.parts[-1].kind == "text":
            yield from _extend(self.parts[-1], more)
        elif more.strip():
            self.parts.append(part := Part("text", self._new_id()))
            yield Change("add", part)
            yield from _extend(part, more)

    def _new_id(self) -> str:
        id, taken = self.entry.reply_id, {part.id for part in self.parts}
        ids = (f"{id}:{number}" if number else id for number in range(len(taken) + 1))
        return next(each for each in ids if each not in taken)


def _extend(part: Part, text: str) -> Iterator[Change]:
    if text:
        part.text += text
        yield Change("extend", part, text)


def _differ(has: Part | None, wanted: Part, tail: list[Part]) -> bool:
    if has is None or has not in tail:
        return False
    return not (wanted.text.startswith(has.text) or has.text.startswith(wanted.text))


def _ending_with(text: str, output: str) -> str:
    """The text with the turn's output, which may itself begin with that text."""
    has_all = "".join(output.split()).startswith("".join(text.split()))
    return output if has_all else f"{text}\n\n{output}"


def _after(settled: list[Part], text: str) -> str:
    """What the text has beyond the parts that stand. It may lack some of those."""
    at = 0
    for piece in (part.text.strip("\n") for part in settled if part.kind == "text"):
        if (found := text.find(piece, at)) >= 0:
            at = found + len(piece)
        elif piece.startswith(text[at:].lstrip("\n")):  # A replay is still catching up.
            return ""
    return text[at:].lstrip("\n") if settled else text
