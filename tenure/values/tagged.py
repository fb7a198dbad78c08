"""Records a value as plain JSON, with a list of tags beside it that says what each part was.

    {"value": {"due": "2030-01-02"}, "types": [{"at": ["due"], "type": "date"}]}

A tag names a codec as `type`, or a loaded class as `class`, or holds a mapping's `keys`. Inner
parts come first, so a tag's path leads through plain JSON at the time that it is applied.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, is_dataclass
from enum import Enum
from functools import cache, partial, reduce
from operator import getitem
from typing import Any

from pydantic_core import to_json

from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Json, Payload
from tenure.values import classes, objects, schemas
from tenure.values.data import (
    BYTES_MAX,
    DEPTH_MAX,
    SCALARS,
    NotData,
    Path,
    StandIn,
    clean_text,
    copy_of,
    encoded_by,
    in_order,
    is_model,
    to_data,
    walk,
)
from tenure.values.registry import BY_NAME, REGISTERED, STANDARD, Codec


def encode(
    value: object,
    what: str,
    annotated: Sequence[type] = (),
    codecs: Sequence[Codec] = (),
    text: Callable[[str], str] = clean_text,
    limit: int = BYTES_MAX,
) -> Payload:
    """The value with its tags, in at most `limit` bytes. `what` names it in an error.

    `annotated` holds the classes that the return annotation leads to. `codecs` cover subclasses
    too, and go before the standard ones. Every string is passed through `text`.
    """
    try:
        tagged = _Encoder(annotated, codecs, text, limit).tagged(value)
    except NotData as cause:
        raise InvalidArgument(
            f"{what} cannot be stored: {cause}.",
            "Use JSON values, pydantic models or dataclasses, or give the class to "
            "tenure.register_type. Keep large data outside.",
        ) from cause.__cause__
    types = to_data(tagged["types"], what, limit=limit)
    room = limit - len(to_json(types))
    return {"value": to_data(tagged["value"], what, limit=room), "types": types}


@dataclass
class _Encoder:
    """The walk through one value, which counts its size and notices a cycle."""

    _annotated: Sequence[type]
    _codecs: Sequence[Codec]
    _text: Callable[[str], str]
    _limit: int
    _size: int = 0
    _above: list[int] = field(default_factory=list)

    def tagged(self, value: object) -> Payload:
        tags: list[Payload] = []
        return {"value": self._part(value, (), tags), "types": tags}

    def _part(self, value: Any, at: Path, tags: list[Payload]) -> Json:
        self._size += 2 + len(at)
        if self._size > self._limit:
            raise NotData("it has too many values")
        if isinstance(value, StandIn):
            value = value.as_plain()
        if type(value) in SCALARS:
            return self._counted(self._text(value) if type(value) is str else walk(value, "json"))
        if id(value) in self._above:
            raise NotData("it contains itself")
        if len(self._above) >= DEPTH_MAX:
            raise NotData(f"it is nested more than {DEPTH_MAX} deep")
        self._above.append(id(value))
        try:
            if type(value) is list:
                return [self._part(item, (*at, n), tags) for n, item in enumerate(value)]
            if type(value) is dict:
                return self._mapping(value, at, tags)
            simpler, tag = self._simpler(value)
            data = self._part(simpler, at, tags)
        finally:
            self._above.pop()
        if tag:
            tags.append({"at": list(at), **tag})
        return data

    def _counted(self, scalar: Json) -> Json:
        if type(scalar) is str:
            self._size += len(scalar)
        elif type(scalar) is int:
            self._size += scalar.bit_length() // 4
        if self._size > self._limit:
            raise NotData(f"it is larger than the limit of {self._limit:,} bytes")
        return scalar

    def _mapping(self, value: dict[Any, Any], at: Path, tags: list[Payload]) -> Json:
        keys = {self._key(key): key for key in value}
        if len(keys) < len(value):
            raise NotData("two of its keys are the same as text")
        data = {text: self._part(value[key], (*at, text), tags) for text, key in keys.items()}
        if others := {text: key for text, key in keys.items() if type(key) is not str}:
            tags.append({"at": list(at), "keys": self.tagged(others)})
        return data

    def _key(self, key: object) -> str:
        data = clean_text(key) if type(key) is str else self._part(key, (), [])
        return data if isinstance(data, str) else to_json(data).decode()

    def _simpler(self, value: Any) -> tuple[object, Payload | None]:
        """The value one step closer to JSON, and the tag that undoes the step."""
        kind = type(value)
        given = (codec for codec in self._codecs if isinstance(value, codec.kind))
        if codec := REGISTERED.get(kind) or next(given, None) or STANDARD.get(kind):
            return _by_codec(codec, value)
        if hasattr(kind, "get_secret_value"):
            raise NotData("it holds a secret, and secrets are never recorded")
        kind, tag = classes.unparametrised(kind), None
        if classes.can_be_found(kind, self._annotated):
            tag = {"class": classes.name_of(kind)}
        if isinstance(value, Enum):
            return value.value, tag
        if tag and isinstance(value, tuple) and hasattr(kind, "_fields"):
            return list(value), tag
        if objects.has_fields(value):
            if not tag:
                return walk(value, "typed") if is_model(value) else objects.fields_of(value), None
            with suppress(NotData):
                return schemas.dump_whole(kind, value), tag
            fields, attributes = self._taken_apart(kind, value)
            return fields, tag | {"attributes": attributes}
        if isinstance(value, (Mapping, list, *SCALARS, *STANDARD)):
            return _as_base_class(value)
        if tag:
            return schemas.dump_whole(kind, value), tag
        raise NotData(f"JSON cannot hold a {kind.__name__}")

    def _taken_apart(self, kind: Any, value: Any) -> tuple[Payload, Payload]:
        """An object's fields and attributes. Any left out must be ones its class remakes."""
        fields, attributes = objects.fields_of(value), objects.attributes_of(value)
        declared = kind.model_fields if is_model(value) else {}
        excluded = [name for name in fields if name in declared and declared[name].exclude]
        left_out = {name: fields.pop(name) for name in excluded}
        kept: Payload = {}
        for name, item in attributes.items():
            try:
                kept[name] = self.tagged(item)
            except NotData:
                left_out[name] = item
        if left_out:
            try:
                anew = objects.assemble(kind, fields, {})
            except Exception as error:
                raise NotData(f"its {kind.__name__} cannot be made again") from error
            for name, item in left_out.items():
                if not hasattr(anew, name) or not objects.is_same(item, getattr(anew, name)):
                    why = "is marked exclude=True" if name in excluded else "is not data"
                    raise NotData(f"{kind.__name__}.{name} {why}, and would be lost")
        return fields, kept


def _by_codec(codec: Codec, value: Any) -> tuple[object, Payload]:
    is_set = codec.kind in (set, frozenset)
    simpler = encoded_by(codec, value)
    tag = {"type": codec.name}
    if codec.details and (details := codec.details(value)) is not None:
        tag["details"] = details
    return in_order(value) if is_set else simpler, tag


def _as_base_class(value: Any) -> tuple[object, Payload | None]:
    """Simplifies a custom mapping, or a subclass of a recordable type, to its base type."""
    kind, keys = type(value), value if isinstance(value, Mapping) else ()
    bases = [base for base in kind.__mro__ if base in STANDARD or base in (dict, list, *SCALARS)]
    for name in getattr(value, "__dict__", ()) if bases else ():
        if not name.startswith("_") and name not in keys:
            raise NotData(f"{kind.__name__}.{name} would be lost")
    if bases and bases[0] in STANDARD:
        return _by_codec(STANDARD[bases[0]], value)
    if isinstance(value, Mapping):
        if len(items := dict(value)) < len(value):
            raise NotData(f"its {kind.__name__} has one key twice")
        return items, None
    return list(value) if isinstance(value, list) else walk(value, "json"), None


def decode(
    tagged: Payload, what: str, annotated: Sequence[type] = (), codecs: Sequence[Codec] = ()
) -> Any:
    """A new value, made of what `encode` gave."""
    named = {codec.name: codec for codec in codecs} | BY_NAME
    class_of = cache(partial(classes.find, annotated=annotated))

    def rebuild(tagged: Payload) -> Any:
        root = [copy_of(tagged["value"])]
        for tag in tagged["types"]:
            path = [0, *tag["at"]]
            holder: Any = reduce(getitem, path[:-1], root)
            holder[path[-1]] = undo(tag, holder[path[-1]])
        return root[0]

    def undo(tag: Payload, data: Any) -> object:
        if "keys" in tag:
            keys = rebuild(tag["keys"])
            return {keys.get(text, text): item for text, item in data.items()}
        name = tag.get("type") or tag["class"]
        maker = named.get(name) if "type" in tag else class_of(name)
        if maker is None:
            way = "Register it" if "type" in tag else "Import or define it"
            raise InvalidArgument(
                f"{what} holds a {name}, which this process does not know.",
                f"{way} when the agent's module is loaded, and then retry the turn.",
            )
        attributes = {name: rebuild(each) for name, each in tag.get("attributes", {}).items()}
        try:
            if isinstance(maker, Codec):
                return maker.decode(data, *([tag["details"]] if "details" in tag else []))
            return _instance(maker, data, attributes if "attributes" in tag else None)
        except Exception as error:
            raise InvalidArgument(
                f"{what} cannot be read back as a {name}: that raised {type(error).__name__}.",
                "Mend the class or its decoder, so that it takes what is on record.",
            ) from error

    return rebuild(tagged)


def _instance(kind: Any, data: Any, attributes: Payload | None) -> object:
    """Makes a recorded object. It calls no class but an enum, so a record cannot run code."""
    if issubclass(kind, Enum):
        return kind(data)
    if issubclass(kind, tuple):
        return tuple.__new__(kind, data)
    if attributes is not None and (is_dataclass(kind) or hasattr(kind, "model_fields")):
        return objects.assemble(kind, data, attributes)
    return schemas.load(kind, data)
