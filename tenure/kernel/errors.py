"""The errors that Tenure raises, and the exceptions that agent code raises for Tenure."""

from __future__ import annotations

from enum import StrEnum
from typing import ClassVar


class Code(StrEnum):
    """The kind of an error, as the wire and a rejected receipt name it."""

    INVALID_ARGUMENT = "INVALID_ARGUMENT"
    NOT_FOUND = "NOT_FOUND"
    CONFLICT = "CONFLICT"
    RATE_LIMITED = "RATE_LIMITED"
    UNAUTHENTICATED = "UNAUTHENTICATED"
    PERMISSION_DENIED = "PERMISSION_DENIED"
    UNSUPPORTED_CAPABILITY = "UNSUPPORTED_CAPABILITY"
    DEPENDENCY_UNAVAILABLE = "DEPENDENCY_UNAVAILABLE"
    INTERNAL_ERROR = "INTERNAL_ERROR"


class TenureError(Exception):
    """The base of Tenure's errors: `message` names the cause, and `suggestion` the way out."""

    code: ClassVar[Code] = Code.INTERNAL_ERROR
    retryable: ClassVar[bool] = False

    def __init__(self, message: str, suggestion: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.suggestion = suggestion

    def __str__(self) -> str:
        return f"{self.message} {self.suggestion}".rstrip()


class InvalidArgument(TenureError):
    code = Code.INVALID_ARGUMENT


class NotFound(TenureError):
    code = Code.NOT_FOUND


class Conflict(TenureError):
    code = Code.CONFLICT


class RateLimited(TenureError):
    code = Code.RATE_LIMITED
    retryable = True


class Unauthenticated(TenureError):
    code = Code.UNAUTHENTICATED


class PermissionDenied(TenureError):
    code = Code.PERMISSION_DENIED


class UnsupportedCapability(TenureError):
    code = Code.UNSUPPORTED_CAPABILITY


class DependencyUnavailable(TenureError):
    code = Code.DEPENDENCY_UNAVAILABLE
    retryable = True


class InternalError(TenureError):
    code = Code.INTERNAL_ERROR


ERROR_BY_CODE: dict[str, type[TenureError]] = {
    kind.code: kind for kind in TenureError.__subclasses__()
}


class CannotStart(InvalidArgument):
    """The settings, the home or the store rule out a start. Commands exit with status 78."""


class Damaged(InternalError):
    """A stored event is missing or fails its checksum."""


class MissingBlob(DependencyUnavailable):
    """An event's blob is not there. That is not damage yet, since a volume may be unmounted."""


class EffectFailed(TenureError):
    """A person settled an uncertain effect as failed."""

    code = Code.CONFLICT


class ChildFailed(TenureError):
    """A sub-agent's turn did not succeed."""


class Uncertain(Exception):
    """Raise this from an effect that cannot tell whether it took place."""


class NotDone(Exception):
    """The effect certainly did not take place. An effect raises it; `reconcile` returns it."""


class Unavailable(Exception):
    """Raise this from a step whose service is down. Once its retries are used, the turn pauses."""
