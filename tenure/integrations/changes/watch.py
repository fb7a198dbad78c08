"""Tells whether data is still as a snapshot has it, for far less than a new snapshot costs."""

from __future__ import annotations

from itertools import chain, repeat
from operator import is_, methodcaller
from typing import Any

from tenure.integrations.changes.shapes import Kind, Shape, buffer_checksum, layout_of, shapes_in

_UNSET = Shape(Kind.LEAF, object(), {})


class _Watch:
    """A snapshot's contents, laid end to end so that builtins can compare them by identity."""

    def __init__(self, snapshot: Shape) -> None:
        self.snapshot = snapshot
        by_kind: dict[Kind, list[Shape]] = {kind: [] for kind in Kind}
        for _, shape in shapes_in(snapshot):
            by_kind[shape.kind].append(shape)
        self._foreign, self._has_unsure = by_kind[Kind.FOREIGN], bool(by_kind[Kind.UNSURE])
        self._mappings = [each.value for each in by_kind[Kind.MAPPING]]
        self._objects = [each.value for each in by_kind[Kind.OBJECT]]
        self._others = [each.value for each in (*by_kind[Kind.SEQUENCE], *by_kind[Kind.SET])]
        self._slotted: list[object] = []
        self._slots: list[str] = []
        dicts, in_slots = [each.items for each in by_kind[Kind.MAPPING]], []
        for shape in by_kind[Kind.OBJECT]:
            slots, _ = layout_of(shape.value.__class__)
            dicts.append({key: item for key, item in shape.items.items() if key not in slots})
            self._slotted += [shape.value] * len(slots)
            self._slots += slots
            in_slots += [shape.items.get(name, _UNSET).value for name in slots]
        groups: list[Any] = [
            *dicts,
            *([item.value for item in each.values()] for each in dicts),
            *([item.value for item in each.items.values()] for each in by_kind[Kind.SEQUENCE]),
            *(each.items for each in by_kind[Kind.SET]),
            in_slots,
        ]
        self._sizes, self._contents = list(map(len, groups)), list(chain.from_iterable(groups))

    def is_unchanged(self) -> bool:
        """Whether the data matches the snapshot. A False may be wrong, but a True never is."""
        dicts = [*self._mappings, *map(getattr, self._objects, repeat("__dict__"), repeat({}))]
        in_slots = list(map(getattr, self._slotted, self._slots, repeat(_UNSET.value)))
        groups = [*dicts, *map(methodcaller("values"), dicts), *self._others, in_slots]
        try:
            is_same = all(map(is_, chain.from_iterable(groups), self._contents))
        except RuntimeError:  # A thread is changing it.
            return False
        return (
            is_same
            and list(map(len, groups)) == self._sizes
            and not self._has_unsure  # Only a new snapshot can tell whether that has changed.
            and all(buffer_checksum(each.value) == each.checksum for each in self._foreign)
        )
