"""Writes and reads values through pydantic, which is imported only when a value needs it."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from tenure.kernel.events import Json
from tenure.values.data import NotData, walk
from tenure.values.objects import has_fields, is_same

if TYPE_CHECKING:
    from pydantic import TypeAdapter


def adapter_for(annotation: Any) -> TypeAdapter[Any] | None:
    """An adapter for a tuple of one such value, if pydantic knows the type.

    It is a tuple because a dataclass or a model at the top would refuse the config.
    """
    from pydantic import PydanticUserError, TypeAdapter

    try:
        wrapped: Any = tuple.__class_getitem__((annotation,))
        adapter: TypeAdapter[Any] = TypeAdapter(wrapped, config={"val_json_bytes": "base64"})
    except (PydanticUserError, NameError):
        return None
    return adapter if adapter.pydantic_complete else None


_adapter_for_class: Any = lru_cache(maxsize=1024)(adapter_for)


def dump_whole(kind: type, value: object) -> Json:
    """The value as JSON, if `load` makes the same of that again."""
    if adapter := _adapter_for_class(kind):
        try:
            if has_fields(value):
                data = walk(value, "typed")
            else:
                data = adapter.dump_python((value,), mode="json")[0]
            if is_same(value, load(kind, data)):
                return data
        except Exception:  # The class's own validators and serializers may raise anything.
            pass
    raise NotData(f"JSON cannot hold a {kind.__name__}")


def load(kind: type, data: Json) -> Any:
    return _adapter_for_class(kind).validate_json(to_json([data]), by_name=True, by_alias=True)[0]
