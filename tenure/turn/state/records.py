"""Edits as JSON, to be stored with a call's outcome and applied when it is handed over.

An edit is `[verb, container, key, value, expects]`, and an increase may have its fallback after
that. A container is given by its name, which is a list, and so is each container in a value.
`["new", name, contents]` makes one, and
`["new", name, patch, base]` makes one that is much like another. `["maybe", size, edits]` holds
a change that may have been the agent's own: see `aliases`.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from hashlib import blake2b
from typing import Any

from pydantic_core import to_json

from tenure.kernel.errors import Conflict
from tenure.kernel.events import Json
from tenure.kernel.patch import diff, patched
from tenure.turn.state import pending
from tenure.turn.state.nodes import ABSENT, Name, _BaseTree, _Edit, _Node, _Try, conflict
from tenure.turn.state.numbers import is_number
from tenure.turn.state.saving import state_data

_NESTING = 8
"""How much deeper a value can lie in a record than in the state."""


def record(edit: _Edit) -> list[Json]:
    """The edit as JSON, after the containers that it makes."""
    value = edit.value
    if edit.verb in ("append", "splice"):
        value = list(map(_encode, value))
    elif edit.old_text and isinstance(value, str) and value.startswith(edit.old_text):
        value = {"suffix": value[len(edit.old_text) :]}
    fields = [edit.verb, edit.node.name, edit.key, _encode(value), edit.expects]
    return [*edit.creates, fields if edit.fallback is None else [*fields, edit.fallback]]


def creation(node: _Node, base: object) -> Json:
    """The record of a new container, as a patch to the one that it replaces if that is shorter."""
    contents = _contents(node, draft=False)
    if isinstance(base, _Node) and base.kind is node.kind:
        patch = diff(old := _contents(base, draft=True), contents)
        whole = to_json(contents)
        if len(to_json(patch)) < len(whole) and to_json(patched(old, patch)) == whole:
            return ["new", node.name, patch, base.name]
    return ["new", node.name, contents]


def digest_at(edit: _Edit, draft: bool) -> str:
    """A short stand-in for what the edit overwrites."""
    node, version = edit.node, edit.node.version(draft)
    if edit.verb == "splice":
        indexes = range(list.__len__(version))[edit.key[0] : sum(edit.key)]
        old = [_encode(node.get(version, index)) for index in indexes]
    elif (old := node.get(version, edit.key)) is ABSENT:
        return "absent"
    data = old.export(draft) if isinstance(old, _Node) else old
    return blake2b(to_json(data), digest_size=8).hexdigest()


class _Transaction:
    """Applies recorded edits, all or none, to the agent's view or as pending edits of a try."""

    def __init__(self, tree: _BaseTree, into: _Try | None) -> None:
        self.tree, self.draft = tree, into is not None
        self._done: list[_Edit] = []
        self.diverged = False
        """Whether the edits did something else here than they did to the draft."""
        self._into, self._nested = into, _Try()
        self._created: list[Json] = []
        self._stand_ins = ChainMap[Name, _Node]({}, tree.stand_ins)
        self._undo: list[Callable[[], object]] = []
        self._copied: set[_Node] = set()
        self._placed: set[Name] = set()
        """Containers that an earlier call has made. A repeated default does not put one back."""

    def run(self, records: list[Json]) -> None:
        try:
            for verb, name, *operands in records:
                if verb == "new":
                    self._create(tuple(name), *operands)
                    self._created.append([verb, name, *operands])
                else:
                    self._change(verb, self._find(name), *operands)
        except Conflict:
            pending.drop(self._nested, applied=False)
            for undo in reversed(self._undo):
                undo()
            raise
        if self._into:
            pending.hand_over(self._nested, self._into)
        else:
            self.tree.stand_ins |= self._stand_ins.maps[0]

    def run_if_missing(self, size: int | None, records: list[Json]) -> None:
        """Applies a `maybe` record, if its container is still as it was before that change."""
        node = self._find(records[-1][1])
        if size is None or size == node.kind.__len__(node.view):
            self.run(records)
            self.announce()

    def announce(self) -> None:
        """Lets running calls see edits that their draft did not have."""
        for edit in () if self.draft else self._done:
            edit.node.invalidate()
            pending.stamp(edit, None)

    def _find(self, name: Json) -> _Node:
        node = self._stand_ins.get(tuple(name)) or self.tree.find(tuple(name))
        if not node or not (node.applied or self.draft):
            raise Conflict(
                "This call changed a value in turn.state that came from a call whose changes "
                "were not kept, or from code that has changed since.",
                "Run such calls one after another, or start the value with setdefault().",
            )
        return node

    def _decode(self, value: Json) -> Any:
        return self._find(value) if isinstance(value, list | tuple) else value

    def _create(self, name: Name, contents: Json, base: Json = None) -> None:
        node = self.tree.nodes.get(name)
        if node and node.applied:
            self._placed.add(name)
        if node and (node.applied or self.draft):
            return
        if base:
            try:
                contents = patched(_contents(self._find(base), self.draft), contents)
            except (LookupError, TypeError):
                raise conflict(self._find(base)) from None
        if type(contents) is dict:
            items: Any = {key: self._decode(value) for key, value in contents.items()}
        else:
            items = list(map(self._decode, contents))
        node = node or _Node(self.tree, name, type(contents), None, None)
        node.start_with(items)
        node.applied = not self.draft
        self._undo.append(partial(setattr, node, "applied", False))

    def _change(
        self, verb: Any, node: _Node, key: Json, value: Json, expects: Json, fallback: Json = None
    ) -> None:
        edit = _Edit(verb, node, key, None, expects, self._created, fallback=fallback)
        self._created, version = [], node.version(self.draft)
        if verb == "default" and isinstance(value, list | tuple) and tuple(value) in self._placed:
            return
        if (node.kind is list) != (verb in ("append", "splice")):
            raise conflict(node)
        if verb != "increase" and expects not in (None, expects and digest_at(edit, self.draft)):
            raise conflict(node, key)
        old = None if node.kind is list else node.get(version, key)
        if old is ABSENT and fallback is not None:
            self._perform(_Edit("default", node, key, fallback))
            self.diverged = True
        elif verb == "increase" and not is_number(old):
            raise conflict(node, key)
        if node.kind is list:
            edit.value = list(map(self._decode, value))
        elif isinstance(value, dict):
            edit.value, edit.old_text = old + value["suffix"], str(old)
        else:
            edit.value = self._decode(value)
        if verb == "default" and old is not ABSENT:
            self._stand_in(old, edit.value)
            winner = self.draft and not dict.__contains__(node.view, key) and node.defaults.get(key)
            if winner and winner.value is not edit.value:
                self._perform(replace(winner))  # The edits that follow now name its container.
        elif verb == "append" and self._is_there(edit):
            self.diverged = True
            return
        self._perform(edit)

    def _perform(self, edit: _Edit) -> None:
        for _, name, *_ in edit.creates:
            self.tree.nodes[tuple(name)].placed_by(edit)
        if self.draft:
            pending.add(edit, self._nested)
        else:
            self._keep_undo(edit)
            edit.node.change(edit, draft=False)
        self._done.append(edit)

    def _stand_in(self, found: object, unused: object) -> None:
        """Sends the edits of a default that was not needed to the value that is there."""
        if isinstance(unused, _Node) and isinstance(found, _Node) and found is not unused:
            self._stand_ins[unused.name], self.diverged = found, True
            if found.kind is unused.kind is dict:
                for key, child in unused.children(unused.view):
                    self._stand_in(found.get(found.version(self.draft), key), child)
            if unused.name[0] not in ("saved", "agent") and not self.draft:
                unused.applied = False

    def _is_there(self, edit: _Edit) -> bool:
        """Whether an append through a plain alias was the agent's own, which it has made again."""
        if edit.key is None:
            return False
        node, version = edit.node, edit.node.version(self.draft)
        indexes = range(list.__len__(version))[edit.key : edit.key + len(edit.value)]
        found = [node.get(version, index) for index in indexes]
        return _exported(found, self.draft) == _exported(edit.value, draft=False)

    def _keep_undo(self, edit: _Edit) -> None:
        node, key, view = edit.node, edit.key, edit.node.view
        if node.kind is list:
            start, count = key if edit.verb == "splice" else (list.__len__(view), 0)
            start = min(start, list.__len__(view))
            old = [node.get(view, index) for index in range(start, start + count)]
            undo = _Edit("splice", node, [start, len(edit.value)], old)
        elif edit.verb == "remove":
            # A key cannot be put back in its old place, so the first removal keeps the order.
            if node not in self._copied:
                self._copied.add(node)
                self._undo.append(partial(node.restore, node.items(view)))
            return
        else:
            old = node.get(view, key)
            undo = _Edit("remove" if old is ABSENT else "set", node, key, old)
        self._undo.append(partial(node.change, undo, draft=False))


def as_stored(records: list[Json]) -> list[Json]:
    """The records as they will be read back."""
    return list(state_data(records, depth=-_NESTING)) if records else []


def _encode(value: Any) -> Any:
    return value.name if isinstance(value, _Node) else value


def _contents(node: _Node, draft: bool) -> Json:
    version = node.version(draft)
    if node.kind is dict:
        return {key: _encode(node.get(version, key)) for key in dict.keys(version)}
    return [_encode(node.get(version, index)) for index in range(list.__len__(version))]


def _exported(values: list[Any], draft: bool) -> bytes:
    return to_json([value.export(draft) if isinstance(value, _Node) else value for value in values])
