"""The dicts and lists of `turn.state`, as user code holds them.

Each method acts on the version that its caller may see, whichever version it was called on. They
hold real items too, because C code such as pydantic's reads a dict without calling its methods.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from functools import wraps
from itertools import count
from typing import Any, Self, SupportsIndex

from tenure.turn.state.access import _Access
from tenure.turn.state.nodes import ABSENT, StateVersion


def _atomic(method: Callable[..., Any]) -> Any:
    """Gives the method its caller's `_Access` in place of `self`, and keeps other threads out."""

    @wraps(method)
    def locked(self: _Container, /, *args: Any, **kwargs: Any) -> Any:
        tree = self._node.tree
        with tree.lock:
            return method(tree.access(self._node), *args, **kwargs)

    return locked


def _on_copy(function: Callable[..., Any], *, keeps_items: bool = True) -> Any:
    """A method that reads the whole container, by calling `function` on a plain copy of it."""

    def method(self: _Container, /, *args: Any) -> Any:
        return function(self._copy(keeps_items), *args)

    return method


class _Container(StateVersion):
    """What the state's dicts and lists share."""

    __slots__ = ()

    @_atomic
    def _copy(access: _Access, keeps_items: bool = True) -> Any:
        return access.copy() if keeps_items else access.peek()

    @_atomic
    def __len__(access: _Access) -> int:
        return access.size()

    @_atomic
    def clear(access: _Access) -> None:
        access.clear()

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return self._node.kind, (self._copy(),)

    copy = _on_copy(lambda items: items)
    __eq__ = _on_copy(operator.eq, keeps_items=False)
    __ne__ = _on_copy(operator.ne, keeps_items=False)
    __repr__ = _on_copy(repr, keeps_items=False)


class _StateDict(_Container, dict[str, Any]):
    """A dict in `turn.state`."""

    __slots__ = ("_node",)

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Code that copies with `type(value)(...)`, as `dataclasses.asdict` does, gets a dict."""
        return dict(*args, **kwargs)

    @_atomic
    def __getitem__(access: _Access, key: str) -> Any:
        if (value := access.get(key)) is ABSENT:
            raise KeyError(key)
        return value

    @_atomic
    def get(access: _Access, key: str, default: Any = None) -> Any:
        return access.get(key, default)

    @_atomic
    def __contains__(access: _Access, key: str) -> bool:
        return access.has(key)

    @_atomic
    def keys(access: _Access) -> Any:
        return access.keys()

    @_atomic
    def __setitem__(access: _Access, key: str, value: Any) -> None:
        access.set(key, value)

    @_atomic
    def setdefault(access: _Access, key: str, default: Any = None) -> Any:
        return access.setdefault(key, default)

    @_atomic
    def __delitem__(access: _Access, key: str) -> None:
        access.remove(key)

    @_atomic
    def pop(access: _Access, key: str, default: Any = ABSENT) -> Any:
        value = access.get(key, default)
        if default is ABSENT or access.has(key):
            access.remove(key)
        return value

    def popitem(self) -> tuple[str, Any]:
        with self._node.tree.lock:
            for key in reversed(self):
                return key, self.pop(key)
        raise KeyError("popitem(): dictionary is empty")

    def update(self, /, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def __ior__(self, other: Any) -> Self:  # type: ignore[override,misc]
        self.update(other)
        return self

    def __iter__(self) -> Any:
        return iter(self.keys())

    def __reversed__(self) -> Any:
        return reversed(self.keys())

    items = _on_copy(dict.items)
    values = _on_copy(dict.values)
    __or__ = _on_copy(operator.or_)
    __ror__ = _on_copy(lambda items, other: other | items)


class _StateList(_Container, list[Any]):
    """A list in `turn.state`."""

    __slots__ = ("_node",)

    def __new__(cls, *args: Any) -> Any:
        """Code that copies with `type(value)(...)`, as `dataclasses.asdict` does, gets a list."""
        return list(*args)

    @_atomic
    def __getitem__(access: _Access, index: SupportsIndex | slice) -> Any:
        at = access.locate(index)
        return [access.get(each) for each in at] if isinstance(at, range) else access.get(at)

    @_atomic
    def _item(access: _Access, index: int) -> Any:
        return access.get(index) if index < access.size() else ABSENT

    def __iter__(self) -> Iterator[Any]:
        return self._items(count())

    def __reversed__(self) -> Iterator[Any]:
        return self._items(reversed(range(len(self))))

    def _items(self, indexes: Iterable[int]) -> Iterator[Any]:
        for index in indexes:
            if (item := self._item(index)) is ABSENT:
                return
            yield item

    @_atomic
    def append(access: _Access, value: Any) -> None:
        access.append([value])

    def extend(self, values: Iterable[Any]) -> None:
        self._extend(list(values))

    @_atomic
    def _extend(access: _Access, values: list[Any]) -> None:
        access.append(values)

    @_atomic
    def insert(access: _Access, index: SupportsIndex, value: Any) -> None:
        access.splice(access.locate(slice(index, None)).start, 0, [value])

    @_atomic
    def __setitem__(access: _Access, index: SupportsIndex | slice, value: Any) -> None:
        at = access.locate(index)
        if not isinstance(at, range):
            access.splice(at, 1, [value])
        elif at.step == 1:
            access.splice(at.start, len(at), list(value))
        else:
            access.rearrange(lambda items: operator.setitem(items, index, value))

    @_atomic
    def __delitem__(access: _Access, index: SupportsIndex | slice) -> None:
        at = access.locate(index)
        if not isinstance(at, range):
            access.splice(at, 1, [])
        elif at.step == 1:
            access.splice(at.start, len(at), [])
        else:
            access.rearrange(lambda items: operator.delitem(items, index))

    @_atomic
    def pop(access: _Access, index: SupportsIndex = -1) -> Any:
        value = access.get(at := access.locate(index))
        access.splice(at, 1, [])
        return value

    @_atomic
    def remove(access: _Access, value: Any) -> None:
        access.splice(access.peek().index(value), 1, [])

    @_atomic
    def sort(access: _Access, **options: Any) -> None:
        access.rearrange(lambda items: items.sort(**options))

    @_atomic
    def reverse(access: _Access) -> None:
        access.rearrange(list.reverse)

    def __iadd__(self, values: Iterable[Any]) -> Self:  # type: ignore[misc]
        self.extend(values)
        return self

    def __imul__(self, times: SupportsIndex) -> Self:  # type: ignore[misc]
        self[:] = self * times
        return self

    __add__ = _on_copy(operator.add)
    __radd__ = _on_copy(lambda items, other: other + items)
    __mul__ = __rmul__ = _on_copy(operator.mul)
    __contains__ = _on_copy(operator.contains, keeps_items=False)
    index = _on_copy(list.index, keeps_items=False)
    count = _on_copy(list.count, keeps_items=False)
    __lt__ = _on_copy(operator.lt, keeps_items=False)
    __le__ = _on_copy(operator.le, keeps_items=False)
    __gt__ = _on_copy(operator.gt, keeps_items=False)
    __ge__ = _on_copy(operator.ge, keeps_items=False)
