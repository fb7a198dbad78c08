"""Reads a recorded value back as the type that its function says it returns."""

from __future__ import annotations

import dataclasses
import inspect
import sys
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from functools import cached_property, lru_cache, partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, get_args, get_origin, get_type_hints

from pydantic_core import ValidationError, to_json

from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Json, Payload
from tenure.values.data import clean_text, copy_of, is_model, to_data

if TYPE_CHECKING:
    from pydantic import TypeAdapter

_PLAIN = (str, int, float, bool)


class Returns:
    """A function's return type. With no usable annotation, values come back as plain JSON."""

    def __init__(self, annotation: Any) -> None:
        self._annotation = annotation

    def outcome(self, value: object, what: str) -> Payload:
        """The value as a call's outcome, which `restore` is known to accept."""
        return {"value": self.record(value, what)}

    def restore(self, outcome: Payload, what: str) -> Any:
        """The value that a call's outcome holds."""
        return self.read(outcome["value"], what)

    def record(self, value: object, what: str) -> Json:
        """The value as JSON, which `read` is known to accept."""
        if self._annotation is Any or type(value) is self._annotation in _PLAIN:
            return to_data(value, what, "rich")
        data = to_data(value, what, "typed" if self._adapter else "rich")
        if not _survives(value, self.read(data, what)):
            annotation = inspect.formatannotation(self._annotation)
            raise InvalidArgument(
                f"{what} would change if read back as {annotation}.",
                "Annotate bytes as bytes alone, give a union of models a discriminator, and set "
                "fields only through the constructor.",
            )
        return data

    def read(self, data: Json, what: str) -> Any:
        if self._annotation is Any or type(data) is self._annotation in _PLAIN or not self._adapter:
            return copy_of(data)
        try:
            return self._adapter.validate_json(to_json([data]), by_name=True, by_alias=True)[0]
        except ValidationError as error:
            problems = "; ".join(
                f"{'.'.join(map(str, each['loc'][1:])) or 'value'}: {each['msg']}"
                for each in error.errors()[:3]
            )
            raise InvalidArgument(
                f"{what} does not fit {inspect.formatannotation(self._annotation)} ({problems}).",
                "Mend the value, or the function's return annotation.",
            ) from None

    @cached_property
    def shape(self) -> Payload | None:
        """The JSON types and required keys of a fitting value, if the annotation limits them."""
        if not self._adapter:
            return None
        from pydantic import PydanticUserError

        try:
            schema = self._adapter.json_schema()
        except PydanticUserError:
            return None
        root = schema["prefixItems"][0]
        options = [
            schema["$defs"][each["$ref"].rpartition("/")[2]] if "$ref" in each else each
            for each in root.get("anyOf", [root])
        ]
        if not all(isinstance(each.get("type"), str) for each in options):
            return None
        objects = [set(each.get("required", ())) for each in options if each["type"] == "object"]
        return {
            "types": sorted({each["type"].replace("integer", "number") for each in options}),
            "required": sorted(set.intersection(*objects)) if objects else [],
        }

    @cached_property
    def _adapter(self) -> TypeAdapter[Any] | None:
        if self._annotation is Any:
            return None
        from pydantic import PydanticUserError, TypeAdapter

        try:
            # Inside a tuple, since a dataclass or a model at the top would refuse the config.
            wrapped: Any = tuple.__class_getitem__((self._annotation,))
            adapter: TypeAdapter[Any] = TypeAdapter(wrapped, config={"val_json_bytes": "base64"})
        except PydanticUserError:
            return None
        return adapter if adapter.pydantic_complete else None


ANYTHING = Returns(Any)


def _survives(value: Any, back: Any) -> bool:
    """Whether `back` says what `value` did. Its form may change, as a tuple's does."""
    if isinstance(value, bytes | bytearray) or isinstance(back, bytes | bytearray):
        return bool(value == back)
    if (names := _fields(back)) is not None and _fields(value) is not None:
        kept = (_survives(getattr(value, name, None), getattr(back, name, None)) for name in names)
        return isinstance(value, _unparametrised(type(back))) and all(kept)
    if isinstance(value, Mapping) and isinstance(back, Mapping):
        return all(_survives(value[key], item) for key, item in back.items() if key in value)
    if isinstance(value, list | tuple) and isinstance(back, list | tuple):
        return all(map(_survives, value, back))
    if type(value) is type(back) in _PLAIN:
        return bool(value == back or (type(value) is str and clean_text(value) == back))
    return True


def _fields(value: object) -> list[str] | None:
    if is_model(value):
        return [name for name, field in type(value).model_fields.items() if not field.exclude]
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value)]
    return None


def _unparametrised(kind: type) -> type:
    """`Page` for `Page[int]`, which pydantic makes a class of its own."""
    return getattr(kind, "__pydantic_generic_metadata__", {}).get("origin") or kind


def returns_of(fn: Callable[..., object]) -> Returns:
    while isinstance(fn, partial):
        fn = fn.func
    if isinstance(fn, type):
        return _returns(fn, "")
    if not inspect.isroutine(fn) and not hasattr(fn, "__wrapped__"):
        fn = type(fn).__call__
    annotation = getattr(fn, "__annotations__", {}).get("return")
    if annotation is None:
        return ANYTHING
    try:
        return _returns(annotation, fn.__module__)
    except TypeError:  # An annotation that cannot be hashed.
        return _returns.__wrapped__(annotation, fn.__module__)


@lru_cache(maxsize=4096)
def _returns(annotation: Any, module: str) -> Returns:
    names = vars(sys.modules[module]) if module in sys.modules else {}
    holder = SimpleNamespace(__annotations__={"return": annotation})
    try:
        resolved = get_type_hints(holder, names, include_extras=True)["return"]
    except (NameError, AttributeError, SyntaxError, TypeError):
        return ANYTHING
    if get_origin(resolved) in (Awaitable, Coroutine):
        resolved = get_args(resolved)[-1]
    return ANYTHING if resolved is type(None) else Returns(resolved)
