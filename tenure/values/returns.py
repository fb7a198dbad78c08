"""Records a function's result so that it comes back whole, as its annotated type."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from types import FunctionType
from typing import TYPE_CHECKING, Any

from pydantic_core import ValidationError, to_json

from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Json, Payload
from tenure.values import hints, objects, tagged
from tenure.values.classes import unparametrised
from tenure.values.data import clean_text, copy_of, to_data
from tenure.values.schemas import adapter_for

if TYPE_CHECKING:
    from pydantic import TypeAdapter

_PLAIN = (str, int, float, bool)


class Returns:
    """A function's return type, which writes the function's results and reads them back."""

    def __init__(self, annotation: Any) -> None:
        self._annotation = annotation

    def outcome(self, value: object, what: str) -> Payload:
        """The result as a call's outcome, of which `restore` makes the whole value again.

        `value` is plain JSON. Beside it stand `types`, if the annotation alone would not bring it
        back, and `unset`, if it has models with fields that were left at their defaults.
        """
        if type(value) is self._annotation in _PLAIN or not self._adapter:
            try:
                return {"value": to_data(value, what, "plain")}
            except InvalidArgument:
                return self._tagged(value, what)
        data = back = objects.ABSENT
        with suppress(InvalidArgument):
            data = to_data(value, what, "typed")
            back = self.read(data, what)
        if not objects.is_same(value, back):
            try:
                checked = self._adapter.validate_python((value,), by_name=True, by_alias=True)[0]
            except Exception:  # It may still fit as JSON, as a model fits `dict`.
                return {"value": self.record(value, what)}
            value = _converted(value, checked)
            if not objects.is_same(value, back):
                return self._tagged(value, what)
        return {"value": data} | (_unset(value) if self._classes else {})

    def restore(self, outcome: Payload, what: str) -> Any:
        """A new copy of the result that a call's outcome holds."""
        if "types" in outcome:
            value = tagged.decode(outcome, what, self._classes)
        else:
            value = self.read(outcome["value"], what)
        if "unset" in outcome:
            objects.mark_unset(value, outcome["unset"])
        return value

    def record(self, value: object, what: str) -> Json:
        """The value as JSON alone, from which `read` gets all its fields and keys back."""
        data = to_data(value, what, "typed" if self._adapter else "rich")
        if not _survives(value, self.read(data, what)):
            annotation = inspect.formatannotation(self._annotation)
            raise InvalidArgument(
                f"{what} would change if read back as {annotation}.",
                "Annotate the function with the very types that it returns, such as bytes, "
                "dict[int, str] or the subclass.",
            )
        return data

    def read(self, data: Json, what: str) -> Any:
        """JSON, such as a person's answer, as the annotated type."""
        if type(data) is self._annotation in _PLAIN:
            return data
        if not self._adapter:
            return copy_of(data)
        try:
            return self._adapter.validate_json(to_json([data]), by_name=True, by_alias=True)[0]
        except Exception as error:  # A validator or an abstract class may raise anything.
            problems = _problems(error)
            raise InvalidArgument(
                f"{what} does not fit {inspect.formatannotation(self._annotation)} ({problems}).",
                "Mend the value, or the function's return annotation.",
            ) from None

    def read_given(self, data: Json, what: str) -> Any:
        """As `read`, for a value from outside. The error is fit to show to whoever gave it."""
        if type(data) is self._annotation in _PLAIN or not self._adapter:
            return copy_of(data)
        try:
            return self._adapter.validate_json(to_json([data]), by_name=True, by_alias=True)[0]
        except ValidationError as error:
            raise InvalidArgument(f"{what} does not fit ({_problems(error)}).") from None

    @cached_property
    def schema(self) -> Payload:
        """The JSON Schema of a fitting value. The type's own keywords are at the top."""
        if self._annotation is str or not self._adapter:
            return {"type": "string"} if self._annotation is str else {}
        from pydantic import PydanticUserError

        try:
            whole = self._adapter.json_schema()
        except PydanticUserError:
            raise _not_a_json_type(self._annotation) from None
        root, definitions = dict(whole["prefixItems"][0]), whole.get("$defs", {})
        if reference := root.pop("$ref", None):
            name = reference.rpartition("/")[2]
            root = definitions[name] | root
            if to_json(reference) not in to_json(definitions):
                del definitions[name]
        return root | ({"$defs": definitions} if definitions else {})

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

    def _tagged(self, value: object, what: str) -> Payload:
        outcome = tagged.encode(value, what, self._classes)
        tagged.decode(outcome, what, self._classes)  # A decoder's fault must not reach the log.
        return outcome | _unset(value)

    @cached_property
    def _adapter(self) -> TypeAdapter[Any] | None:
        if self._annotation is Any:
            return None
        return adapter_for(hints.with_decoders(self._annotation))

    @cached_property
    def _classes(self) -> list[type]:
        return hints.classes_in(self._annotation)


ANYTHING = Returns(Any)


def returns_for(kind: Any) -> Returns:
    """For a type that the agent names itself, such as that of an answer."""
    returns = _returns_for(kind) if isinstance(kind, type) else Returns(kind)
    if kind is not Any and kind not in _PLAIN and not returns._adapter:
        raise _not_a_json_type(kind)
    return returns


_returns_for = lru_cache(maxsize=4096)(Returns)


def _not_a_json_type(kind: Any) -> InvalidArgument:
    return InvalidArgument(
        f"JSON cannot be read as {inspect.formatannotation(kind):.200}.",
        "Give a type such as str, int, a Literal, a dataclass or a pydantic model.",
    )


def returns_of(fn: Callable[..., object]) -> Returns:
    holds_nothing = type(fn) is FunctionType and not (fn.__closure__ or fn.__defaults__)
    return _returns_of(fn) if holds_nothing else _returns_of.__wrapped__(fn)


@lru_cache(maxsize=4096)
def _returns_of(fn: Callable[..., object]) -> Returns:
    annotation, module = hints.return_annotation(fn)
    if annotation is None:
        return ANYTHING
    try:
        return _returns(annotation, module)
    except TypeError:  # An annotation that cannot be hashed.
        return _returns.__wrapped__(annotation, module)


@lru_cache(maxsize=4096)
def _returns(annotation: Any, module: str) -> Returns:
    resolved = hints.resolve(annotation, module)
    return ANYTHING if resolved is Any else Returns(resolved)


def _problems(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return f"{type(error).__name__}: {error}"
    return "; ".join(
        f"{'.'.join(map(str, each['loc'][1:])) or 'value'}: {each['msg']}"
        for each in error.errors()[:3]
    )


def _unset(value: object) -> Payload:
    return {"unset": unset} if (unset := objects.unset_fields(value)) else {}


def _converted(value: Any, checked: Any) -> Any:
    """What pydantic made of `value`, with the subclasses and the keys that it dropped put back."""
    kind = type(checked)
    if checked is value or isinstance(checked, Iterator):
        return value
    if objects.has_fields(value) and isinstance(value, kind):
        return value
    if kind not in (dict, list, tuple) or not isinstance(value, kind):
        return checked
    if type(value) is not kind and value == checked:
        return value
    if kind is dict:
        kept = {k: _converted(value[k], v) if k in value else v for k, v in checked.items()}
        dropped = checked.keys() < value.keys()
        return {**value, **kept} if dropped else kept
    return kind(map(_converted, value, checked)) if len(value) == len(checked) else checked


def _survives(value: Any, back: Any) -> bool:
    """Whether `back` says what `value` did. Its form may change, as a tuple's does."""
    if isinstance(value, bytes | bytearray) or isinstance(back, bytes | bytearray):
        return bool(value == back)
    if objects.has_fields(value) and objects.has_fields(back):
        is_alike = unparametrised(type(value)) is unparametrised(type(back))
        return is_alike and _survives(objects.fields_of(value), objects.fields_of(back))
    if isinstance(value, Mapping) and isinstance(back, Mapping):
        return all(
            _survives(item, back[key]) if key in back else isinstance(key, str)
            for key, item in value.items()
        )
    if isinstance(value, list | tuple) and isinstance(back, list | tuple):
        return all(map(_survives, value, back))
    if type(value) is type(back) in _PLAIN:
        return bool(value == back or (type(value) is str and clean_text(value) == back))
    return True
