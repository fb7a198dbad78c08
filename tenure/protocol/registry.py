"""A method is one typed function. Its checks, its client and its schema all come from that."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from functools import cache, cached_property
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    NewType,
    NotRequired,
    ParamSpec,
    TypeVar,
    cast,
    get_type_hints,
)

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config
from pydantic.alias_generators import to_camel
from typing_extensions import TypedDict

from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Json, Payload
from tenure.protocol.grants import Reach, Role

if TYPE_CHECKING:
    from tenure.protocol.server.request import RpcCall

P = ParamSpec("P")
R = TypeVar("R")

METHODS: dict[str, Method[..., Any]] = {}

camel = cache(to_camel)

# A newer host may add to what it sends. A misspelt parameter, though, must not pass unseen.
_SENT = ConfigDict(alias_generator=to_camel, serialize_by_alias=True, ser_json_inf_nan="null")
_TAKEN = ConfigDict(alias_generator=to_camel, extra="forbid", strict=True)


class _Shape(Generic[R]):
    """A type, and its JSON with camelCase fields. Users' own keys are never changed."""

    def __init__(self, kind: Any) -> None:
        self._kind = kind

    @cached_property
    def adapter(self) -> TypeAdapter[R]:
        # pydantic takes no configuration for a bare dataclass, but passes it down to one.
        return TypeAdapter(NewType("Sent", self._kind), config=_SENT)  # type: ignore[arg-type]

    def dump(self, value: R) -> bytes:
        return self.adapter.serializer.to_json(value)

    def load(self, data: Json) -> R:
        value: R = self.adapter.validator.validate_python(data)
        return value


class NotificationType(_Shape[R]):
    """Something that the host sends for a subscription."""

    def __init__(self, name: str, kind: type[R], summary: str) -> None:
        super().__init__(kind)
        self.name, self.summary = name, summary


class Method(Generic[P, R]):
    def __init__(
        self,
        name: str,
        role: Role,
        reach: Reach | None,
        serve: Callable[Concatenate[RpcCall, P], Awaitable[R]],
    ) -> None:
        self.name, self.role, self.serve = name, role, serve
        self.summary = inspect.getdoc(serve) or ""
        _, *self.parameters = inspect.signature(serve).parameters.values()
        self.names = [camel(parameter.name) for parameter in self.parameters]
        self.reach: Reach = reach or ("session" if "sessionId" in self.names else "tenant")

    @cached_property
    def result(self) -> _Shape[R]:
        return _Shape(get_type_hints(self.serve)["return"])

    @cached_property
    def params(self) -> TypeAdapter[Payload]:
        hints = get_type_hints(self.serve, include_extras=True)
        fields = {
            p.name: hints[p.name] if p.default is p.empty else NotRequired[hints[p.name]]
            for p in self.parameters
        }
        return TypeAdapter(with_config(_TAKEN)(cast(Any, TypedDict)(self.name, fields)))

    def arguments(self, params: Json) -> Payload:
        """The function's keyword arguments, from what a client sent."""
        try:
            arguments: Payload = self.params.validator.validate_python(params)
        except ValidationError as error:
            problem = error.errors(include_input=False)[0]
            where = ".".join(map(str, problem["loc"])) or "params"
            raise InvalidArgument(
                f"{self.name} cannot take {where!r:.80}: {problem['msg']}.",
                f"Its parameters are: {', '.join(self.names) or 'none'}.",
            ) from None
        return arguments

    def request(self, *args: P.args, **kwargs: P.kwargs) -> Payload:
        """What a client sends for these arguments. Defaults are left out, for older hosts."""
        params = {
            name: value
            for name, parameter, value in zip(self.names, self.parameters, args, strict=False)
            if value is not parameter.default
        }
        return params | {camel(key): value for key, value in kwargs.items()} if kwargs else params


def method(
    name: str, role: Role, reach: Reach | None = None
) -> Callable[[Callable[Concatenate[RpcCall, P], Awaitable[R]]], Method[P, R]]:
    """Declares a method for `role` and above. Its reach is the session it names, or the tenant."""

    def declare(serve: Callable[Concatenate[RpcCall, P], Awaitable[R]]) -> Method[P, R]:
        declared = Method(name, role, reach, serve)
        METHODS[name] = declared
        return declared

    return declare
