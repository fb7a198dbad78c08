"""The edits that turn one list of messages into another, and that hold without its oldest ones.

    {"keep": [start, stop]}                   these messages stay; a start of None is the beginning
    {"add": [message, ...]}                   these are new
    {"add": [...], "for": [start, stop]}      these take the place of others, one by one if they
                                              are as many, and are left out when those are

If they are as many, `"was"` has the `fingerprint` of each message that they take the place of.
Positions count from the end, so they hold when older turns are cut, pruned or left unread.
"""

from __future__ import annotations

from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import compress
from operator import is_not
from typing import NamedTuple

from tenure.kernel.events import Json, Payload
from tenure.kernel.identity import digest

KEEP_ALL = {"keep": [None, 0]}


class _Block(NamedTuple):
    """`old[start:stop]` has become `new`."""

    is_kept: bool
    start: int
    stop: int
    new: list[Json]


def begins_with(new: list[Json], old: list[Json]) -> bool:
    """Whether one list begins with another. As in JSON, 1, 1.0 and True all differ."""
    if new[: len(old)] != old:
        return False
    are_copies = list(map(is_not, old, new))
    return digest([*compress(old, are_copies)]) == digest([*compress(new, are_copies)])


def edits_between(old: list[Json], new: list[Json], *, has_input: bool = False) -> list[Payload]:
    """Most only add, but a hook may edit, trim or summarize. `has_input`: the last one is new."""
    size = len(old)
    if begins_with(new, old):
        return [KEEP_ALL, {"add": new[size:]}] if len(new) > size else [KEEP_ALL]
    edits: list[Payload] = []
    for is_kept, start, stop, messages in _blocks(old, new, has_input):
        if is_kept:
            edits.append({"keep": [size - start if start else None, size - stop]})
        elif messages and (start == size or stop == 0):
            edits.append({"add": messages})
        elif messages:
            if start == 0 and len(messages) == stop:  # An edit drops nothing that it has not seen.
                edits.append({"keep": [None, size]})
            edits.append({"add": messages, "for": [size - start, size - stop]})
    return edits


def _blocks(old: list[Json], new: list[Json], has_input: bool) -> Iterator[_Block]:
    matcher = SequenceMatcher(None, list(map(digest, old)), list(map(digest, new)))
    for verb, start, stop, new_start, new_stop in matcher.get_opcodes():
        messages, count = new[new_start:new_stop], stop - start
        if verb == "replace" and stop == len(old):  # Edited messages may run on into new ones.
            edited = count if count + has_input <= len(messages) else 0
            yield _Block(False, start, stop, messages[:edited])
            yield _Block(False, stop, stop, messages[edited:])
        else:
            yield _Block(verb == "equal", start, stop, messages)


def edited(old: list[Json], edits: list[Payload]) -> list[Json]:
    """The messages after the edits. It may change `old`, as copying would take quadratic time."""
    new: list[Json] = []
    if edits and edits[0] == KEEP_ALL:
        new, edits = old, edits[1:]
    for edit in edits:
        if "keep" in edit:
            start, stop = edit["keep"]
            new += old[-start if start else None : -stop or None]
        elif "for" in edit:
            start, stop = edit["for"]
            new += _remaining(edit["add"], start - stop, start - len(old))
        else:
            new += edit["add"]
    return new


def _remaining(messages: list[Json], replaced: int, missing: int) -> list[Json]:
    """What is left of messages that have replaced others, if the first of those are missing."""
    if missing <= 0:
        return messages
    if len(messages) == replaced:
        return messages[missing:]
    return messages if missing < replaced else []


def without_oldest(old: list[Json], new: list[Json], count: int) -> list[Json]:
    """`new`, less the first `count` messages of `old` and whatever has become of them."""
    if new[: len(old)] == old:
        return new[count:]
    return [
        message
        for _, start, stop, messages in _blocks(old, new, has_input=True)
        for message in _remaining(messages, stop - start, count - start if stop else 0)
    ]


def fingerprint(message: Json) -> str:
    """A message's digest, less its times, which differ at each reading if Tenure made it up."""
    return digest(_without_times(message))


def _without_times(part: Json) -> Json:
    if isinstance(part, dict):
        return {key: _without_times(each) for key, each in part.items() if key != "timestamp"}
    return list(map(_without_times, part)) if isinstance(part, list) else part


def keeps_start(edits: list[Payload]) -> bool:
    return any(edit["keep"][0] is None for edit in edits if "keep" in edit)


def is_new(edit: Payload) -> bool:
    """Whether it brings messages that are more than old ones in another form."""
    start, stop = edit.get("for", (0, 0))
    return "add" in edit and len(edit["add"]) != start - stop
