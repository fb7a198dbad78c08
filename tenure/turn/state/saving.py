"""The patch from the saved state to the agent's view, at the end of a turn."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import compress, count, repeat
from operator import is_not
from typing import Any

from pydantic_core import to_json

from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Json
from tenure.kernel.patch import diff, patched
from tenure.turn.state.nodes import ABSENT, _Node
from tenure.values.data import to_data, too_large

STATE_BYTES_MAX = 128 * 1024 * 1024
_SMALL_EDITS, _WEIGH_EVERY = 64 * 1024, 256


def patch_of(root: _Node, turn: int) -> list[Json]:
    """The patch to save. Only what changed is checked, as the rest was checked before."""
    try:
        edits = list(_patch(root.saved, root, []))
    except RecursionError:
        raise contains_itself() from None
    size = 0
    for edit in edits:
        if edit[0] != "remove":
            edit[-1] = state_data(edit[-1], depth=len(edit[1]))
            size += len(to_json(edit[-1]))
        if size > STATE_BYTES_MAX:
            raise too_large("turn.state", STATE_BYTES_MAX)
    weigh = edits and (turn % _WEIGH_EVERY == 0 or size > _SMALL_EDITS)
    if weigh and len(to_json(patched(root.saved, edits))) > STATE_BYTES_MAX:
        raise too_large("turn.state", STATE_BYTES_MAX)
    return edits


def contains_itself() -> InvalidArgument:
    message = "turn.state cannot be stored: it contains itself."
    return InvalidArgument(message, "Store a copy instead.")


def state_data(value: object, depth: int = 0) -> Json:
    """A copy of a part of the state as JSON. One part may take all of the state's room."""
    return to_data(value, "turn.state", limit=STATE_BYTES_MAX, depth=depth)


def _patch(saved: Json, value: Any, path: list[Json]) -> Iterator[Json]:
    """The edits from a saved value to a current one. It skips parts that were not touched."""
    if isinstance(value, _Node) and value.saved is saved:
        now = value.items(value.view)
        if value.kind is dict:
            return _dict_patch(value, now, path)
        if len(now) >= len(saved) and not value.shifted:
            return _list_patch(value, now, path)
    return ([verb, [*path, *at], *rest] for verb, at, *rest in diff(saved, _exported(value)))


def _dict_patch(node: _Node, now: dict[str, Any], path: list[Json]) -> Iterator[Json]:
    saved, added = node.saved, {}
    for key in compress(now, map(is_not, now.values(), map(saved.get, now, repeat(ABSENT)))):
        if key in saved:
            yield from _patch(saved[key], node.get(node.view, key), [*path, key])
        else:
            added[key] = _exported(node.get(node.view, key))
    if len(now) - len(added) < len(saved):
        yield from (["remove", [*path, key]] for key in sorted(saved.keys() - now.keys()))
    if added:
        yield ["add", path, added]


def _list_patch(node: _Node, now: list[Any], path: list[Json]) -> Iterator[Json]:
    saved = node.saved
    for index in compress(count(), map(is_not, saved, now)):
        yield from _patch(saved[index], node.get(node.view, index), [*path, index])
    if added := [_exported(node.get(node.view, i)) for i in range(len(saved), len(now))]:
        yield ["splice", path, len(saved), 0, added]


def _exported(value: Any) -> Json:
    return value.export(draft=False) if isinstance(value, _Node) else value
