"""Changes to `turn.state`, kept as edits so that storage grows with what changed.

An edit is `["set", path, value]`, `["remove", path]`, `["add", path, {key: value}]`, which gives
an object new keys, or `["splice", path, start, count, new]`, for part of a list or a string.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import takewhile
from operator import is_

from tenure.kernel.events import Json

_SPLITS_MAX = 4


def diff(old: Json, new: Json) -> list[Json]:
    """The edits that make `new` of `old`."""
    return list(_edits(old, new, []))


def patched(value: Json, edits: list[Json]) -> Json:
    """The value after the edits. The original is shared where it can be, and never changed."""
    holder = [value]
    copies = {id(holder): holder}
    for verb, path, *operands in edits:
        parent: Json = holder
        steps = [0, *path]
        last = steps.pop()
        for step in steps:
            if id(parent[step]) not in copies:
                parent[step] = parent[step].copy()
                copies[id(parent[step])] = parent[step]
            parent = parent[step]
        if verb == "set":
            parent[last] = operands[0]
        elif verb == "add":
            parent[last] = parent[last] | operands[0]
        elif verb == "remove":
            del parent[last]
        else:
            start, count, new = operands
            parent[last] = parent[last][:start] + new + parent[last][start + count :]
    return holder[0]


def _same(old: Json, new: Json) -> bool:
    """Equality that tells 1 from 1.0 and True, which `==` does not."""
    if old is new:
        return True
    if type(old) is not type(new) or old != new:
        return False
    if type(old) is dict:
        return all(_same(value, new[key]) for key, value in old.items())
    return type(old) is not list or all(map(_same, old, new))


def _edits(old: Json, new: Json, path: list[Json]) -> Iterator[Json]:
    if type(old) is type(new) is dict:
        yield from (["remove", [*path, key]] for key in old if key not in new)
        for key, value in old.items():
            if key in new and not _same(value, new[key]):
                yield from _edits(value, new[key], [*path, key])
        if added := {key: value for key, value in new.items() if key not in old}:
            yield ["add", path, added]
    elif type(old) is type(new) is list:
        yield from _list_edits(old, new, path, 0, _SPLITS_MAX)
    elif type(old) is type(new) is str and len(old) > 32 and new.startswith(old):
        yield ["splice", path, len(old), 0, new[len(old) :]]
    elif not _same(old, new):
        yield ["set", path, new]


def _list_edits(
    old: list[Json], new: list[Json], path: list[Json], at: int, splits: int
) -> Iterator[Json]:
    """Edits for the part of a list that starts `at` an index."""
    tail, shorter = 0, min(len(old), len(new))
    start = sum(takewhile(bool, map(is_, old, new)))
    while start < shorter and _same(old[start], new[start]):
        start += 1
    while tail < shorter - start and _same(old[-1 - tail], new[-1 - tail]):
        tail += 1
    old, new, at = old[start : len(old) - tail], new[start : len(new) - tail], at + start
    # Items that only moved, as in a sliding window, line up again around the middle one.
    middle = len(old) // 2
    if splits and old and (found := [i for i, item in enumerate(new) if _same(old[middle], item)]):
        moved = min(found, key=lambda index: abs(index - middle))
        yield from _list_edits(old[middle:], new[moved:], path, at + middle, splits - 1)
        yield from _list_edits(old[:middle], new[:moved], path, at, splits - 1)
        return
    paired = min(len(old), len(new))
    for index in range(paired):
        yield from _edits(old[index], new[index], [*path, at + index])
    if len(old) != len(new):
        yield ["splice", path, at + paired, len(old) - paired, new[paired:]]
