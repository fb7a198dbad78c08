"""The registry of the protocol's methods.

A method is one typed function. Its checks, its client and its schema all come from that.
"""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from functools import cache, cached_property
from itertools import compress
from operator import is_not
from typing import Any, Concatenate, Generic, NewType, NotRequired, ParamSpec, TypeVar, cast

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config
from pydantic.alias_generators import to_camel
from typing_extensions import TypedDict

from tenure.kernel.command_table import TABLE, Reach, Role
from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Json, Payload
from tenure.protocol.grants import Grant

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
    """A method of the protocol. `serve` takes the `RpcCall`, and then the method's parameters."""

    def __init__(
        self,
        name: str,
        role: Role,
        reach: Reach | None,
        serve: Callable[Concatenate[Any, P], Awaitable[R]],
        *,
        end_users: bool = False,
        resend: bool = True,
    ) -> None:
        self.name, self.role, self.serve = name, role, serve
        self.end_users = end_users
        """Whether callers who are not staff may use it with no grant that names it."""
        self.resend = resend
        """Whether a client may send it again when its answer is lost."""
        self.summary = " ".join((inspect.getdoc(serve) or "").partition("\n\n")[0].split())
        signature = inspect.signature(serve, eval_str=True)
        _, *self.parameters = signature.parameters.values()
        self.result: _Shape[R] = _Shape(signature.return_annotation)
        self.names = [camel(parameter.name) for parameter in self.parameters]
        self._defaults = [parameter.default for parameter in self.parameters]
        self.reach: Reach = reach or ("session" if "sessionId" in self.names else "tenant")

    @cached_property
    def params(self) -> TypeAdapter[Payload]:
        fields = {
            p.name: p.annotation if p.default is p.empty else NotRequired[p.annotation]
            for p in self.parameters
        }
        return TypeAdapter(with_config(_TAKEN)(cast(Any, TypedDict)(self.name, fields)))

    def authorize(self, grant: Grant, session_id: object) -> None:
        grant.require(self.name, self.role, self.reach, session_id, end_users=self.end_users)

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
        given = map(is_not, args, self._defaults)
        params = dict(compress(zip(self.names, args, strict=False), given))
        return params | {camel(key): value for key, value in kwargs.items()} if kwargs else params


def method(
    name: str, role: Role, reach: Reach | None = None, **options: bool
) -> Callable[[Callable[Concatenate[Any, P], Awaitable[R]]], Method[P, R]]:
    """Declares a method for `role` and above. Its reach is the session it names, or the tenant."""

    def declare(serve: Callable[Concatenate[Any, P], Awaitable[R]]) -> Method[P, R]:
        declared = Method(name, role, reach, serve, **options)
        METHODS[name] = declared
        return declared

    return declare


def method_for(
    command: type,
) -> Callable[[Callable[Concatenate[Any, P], Awaitable[R]]], Method[P, R]]:
    """Declares the method of a row of the command table, with the row's name and access."""
    spec = TABLE[command]
    assert spec.wire_name
    resend = spec.once != "never_resent"
    return method(spec.wire_name, spec.role, spec.reach, end_users=spec.end_users, resend=resend)
