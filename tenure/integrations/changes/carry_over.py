"""The edits that a stopped turn leaves to the data of the next.

They count only where the next turn is given what the stopped one was. A field that is different
has been loaded anew, or has outlived that turn, so it is taken as it is. If a field that no tool
changed is different, the data is about something else, and none of the edits count. A `datetime`
there says only when the turn began.

So a record has, under `"given"`, the fingerprints of the data as its turn was given it:
`{"all": those of all fields, combined, "fields": those of the fields that it may have changed}`.
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from datetime import datetime
from functools import cached_property, reduce
from operator import xor

from tenure.integrations.changes.ambiguous import _AmbiguousEdits
from tenure.integrations.changes.edits import Replayer
from tenure.integrations.changes.encoding import encode_key
from tenure.integrations.changes.shapes import Shape, fingerprint, shapes_in, snapshot
from tenure.kernel.events import Json, Payload
from tenure.kernel.identity import digest
from tenure.values.data import NotData


class _GivenData:
    """The `deps` or the run context of a turn, as the user's function gave them."""

    def __init__(self, name: str, shape: Shape) -> None:
        self._name, self._shape = name, shape

    def describe(self, edits: list[Payload], shared: Collection[int]) -> Payload:
        """The fingerprints that go in a record of these edits, for the next turn to check."""
        fields = {_field(edit) for edit in edits if edit["in"][0] == self._name}
        if not fields:
            return {}
        for field, shape in self._fields.items() if shared else ():
            if any(id(each.value) in shared for _, each in shapes_in(shape)):
                fields.add(field)
        fields |= {key for key, shape in self._fields.items() if isinstance(shape.value, datetime)}
        own = {field: self._fingerprints.get(field, 0) for field in sorted(fields)}
        return {"given": {"all": reduce(xor, self._fingerprints.values(), 0), "fields": own}}

    def resume_from(self, records: list[Payload]) -> bool:
        """Applies the edits of a stopped turn's calls. False if the data is not the same."""
        given = [record["given"] for record in records]
        then = {field: old for each in given for field, old in each["fields"].items()}
        now = {field: self._fingerprints.get(field, 0) for field in then}
        changed = [*then.values(), *now.values()]
        if reduce(xor, [given[0]["all"], *self._fingerprints.values(), *changed]):
            return False
        roots = {self._name: self._shape.value}
        replayer, ambiguous = Replayer(roots), _AmbiguousEdits()
        replayer.start = snapshot(roots)

        def apply(edits: list[Payload]) -> None:
            own = (edit for edit in edits if edit["in"][0] == self._name)
            replayer.apply([v for v in own if then.get(_field(v)) == now.get(_field(v), -1)], [])

        inner = {token for record in records for token in record.get("has", ())}
        for record in sorted(records, key=lambda record: record["edits"][-1]["tick"]):
            if "claim" in record:
                ambiguous.returned[record["key"]] = record["claim"]
            if record["token"] not in inner:
                ambiguous.read(record["edits"])
                apply([edit for edit in record["edits"] if "of" not in edit])
        apply([*ambiguous.settle_returned()[0], *ambiguous.unclaimed()])
        return True

    @cached_property
    def _fields(self) -> dict[str, Shape]:
        fields = {}
        for key, shape in self._shape.items.items():
            with suppress(NotData):
                fields[_name_of(encode_key(key))] = shape
        return fields

    @cached_property
    def _fingerprints(self) -> dict[str, int]:
        return {field: fingerprint(shape, field) for field, shape in self._fields.items()}


def _field(edit: Payload) -> str:
    return _name_of([*edit["in"], edit["key"]][1])


def _name_of(key: Json) -> str:
    return digest(key)[:16]
