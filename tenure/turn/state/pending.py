"""The edits of calls that are not yet applied, and who wrote what while calls overlapped."""

from __future__ import annotations

from collections import Counter
from itertools import islice

from tenure.turn.state.nodes import _Edit, _Node, _Part, _Try, conflict


def add(edit: _Edit, owner: _Try) -> None:
    """Changes the draft, and keeps the edit, as part of the one before it where it can."""
    node = edit.node
    node.tree.lend(node)
    node.change(edit, draft=True)
    place = node, edit.key if node.kind is dict else _Part.WHOLE
    last = owner.mergeable.pop(place, None)
    times = node.writes.get(place[1], {})
    if last and next(reversed(times), None) is owner and _merge(last, edit):
        owner.mergeable[place] = last
    else:
        edit.owner, node.pending[edit] = owner, None
        edit.made_at = next(node.tree.clock)
        owner.edits.append(edit)
        owner.creators.add(edit)
        owner.mergeable[place] = edit
        if edit.verb == "default":
            node.defaults.setdefault(edit.key, edit)
        elif edit.verb in ("set", "remove"):
            node.defaults.pop(edit.key, None)
    stamp(edit, owner)


def stamp(edit: _Edit, author: _Try | None) -> None:
    """Notes who made an edit and when."""
    node = edit.node
    if not node.tree.running:
        return
    parts: list[object] = [_Part.WHOLE]
    if edit.verb == "splice":
        start, count = edit.key
        parts += range(start, start + count) if count == len(edit.value) else [_Part.POSITIONS]
    elif edit.verb in ("set", "remove"):
        parts += [edit.key, (_Part.VALUE, edit.key)]
    elif edit.verb != "append":
        parts.append(edit.key)
    now = next(node.tree.clock)
    for part in parts:
        times = node.writes.setdefault(part, {})
        times.pop(author, None)
        times[author] = now
        if author:
            author.writes.add((node, part))


def last_write(author: _Try, node: _Node, part: object) -> int:
    return node.writes.get(part, {}).get(author, 0)


def is_unsure(author: _Try | None, time: int) -> bool:
    """Whether a write is that of a running call, which cannot have meant it for a nested one."""
    return author is not None and author.running and time > author.called_at


def refuse_overlap(caller: _Try, node: _Node, part: object, read_at: int = 0) -> None:
    """Raises if other code wrote there since `read_at`, or has written and may yet be undone."""
    for author, time in node.writes.get(part, {}).items():
        if author is not caller and (is_unsure(author, time) or 0 < read_at < time):
            raise conflict(node, part[1] if isinstance(part, tuple) else part)


def move_last(owner: _Try) -> None:
    """Puts a finished try's edits where they will be applied: after those that finished before."""
    for node, count in Counter(edit.node for edit in owner.edits).items():
        if any(edit.owner is not owner for edit in islice(reversed(node.pending), count)):
            node.invalidate()
    for edit in owner.edits:
        edit.node.pending[edit] = edit.node.pending.pop(edit)


def hand_over(inner: _Try, outer: _Try) -> None:
    """Makes the edits of a nested call those of the call around it."""
    for edit in inner.edits:
        edit.owner = outer
    outer.edits += inner.edits
    outer.creators |= inner.creators
    outer.extra_records += inner.extra_records
    outer.mergeable.clear()
    _forget(inner, outer)


def drop(owner: _Try, *, applied: bool) -> None:
    """Ends the pending edits of a try. A draft stays right if they were its first, and applied."""
    for node, count in Counter(edit.node for edit in owner.edits).items():
        if not applied or any(edit.owner is not owner for edit in islice(node.pending, count)):
            node.invalidate()
    if not applied:
        _take_back_writes(owner)
    for edit in owner.edits:
        del edit.node.pending[edit]
    for edit in owner.edits:
        if edit.verb == "default" and edit.node.defaults.get(edit.key) is edit:
            del edit.node.defaults[edit.key]
            others = (e for e in edit.node.pending if (e.verb, e.key) == ("default", edit.key))
            if not applied and (other := next(others, None)):
                edit.node.defaults[edit.key] = other
    _forget(owner, None)


def _take_back_writes(owner: _Try) -> None:
    """Forgets a try's writes. To a call that may have read one, that is a write itself."""
    for node, part in owner.writes:
        del node.writes[part][owner]
    owner.writes.clear()
    for edit in owner.edits:
        if any(other.read_at > edit.made_at for other in edit.node.tree.running - {owner}):
            stamp(edit, None)


def _forget(owner: _Try, heir: _Try | None) -> None:
    for node, part in owner.writes:
        times = node.writes[part]
        times[heir] = max(times.pop(owner), times.get(heir, 0))
    if heir:
        heir.writes |= owner.writes
    owner.edits, owner.extra_records = [], []
    for notes in owner.reads, owner.writes, owner.creators, owner.mergeable:
        notes.clear()


def _merge(last: _Edit, edit: _Edit) -> bool:
    """Merges an edit of scalars into the last, which keeps a loop's edits small."""
    values = edit.value if edit.verb == "append" else [edit.value, last.value]
    if last.verb != edit.verb or any(isinstance(value, _Node) for value in values):
        return False
    if edit.verb == "append" and edit.key is last.key is None:
        last.value += edit.value
    elif edit.verb == "set" or (edit.verb == "increase" and edit.expects == last.value):
        last.value = edit.value
    else:
        return False
    return True
