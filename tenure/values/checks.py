"""Checks on the small arguments of the API, each with an error that names the way out."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping
from typing import TypeVar

from tenure.kernel.errors import InvalidArgument
from tenure.values.data import clean_text

N = TypeVar("N", bound=float | None)

ID_MAX = 256
AMOUNTS_MAX = 32

_TENANT = re.compile(r"[^/\x00-\x1f\x7f\ud800-\udfff]{1,128}")


def name(value: object, what: str) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= ID_MAX:
        raise InvalidArgument(
            f"{what} must be text of 1 to {ID_MAX} characters, not {value!r:.80}.",
            "Shorten it, for instance by hashing it."
            if isinstance(value, str) and value
            else "Pass a str that is not empty.",
        )
    return clean_text(value)


def tenant(value: object) -> str:
    if not (isinstance(value, str) and _TENANT.fullmatch(value)):
        raise InvalidArgument(
            f"{value!r:.80} cannot be a tenant's name.",
            "Use 1 to 128 printable characters, with no slash.",
        )
    return value


def optional_name(value: object, what: str) -> str | None:
    return None if value is None else name(value, what)


def amount(value: N, what: str) -> N:
    """A finite number that is not negative, or None."""
    if value is not None and not (isinstance(value, int | float) and 0 <= value < 1e18):
        is_duration = what.endswith(("timeout", "delay", "seconds", "every"))
        hint = "Durations are in seconds." if is_duration else "Pass an int or a float."
        raise InvalidArgument(f"{what} must be a number from 0 up, not {value!r:.80}.", hint)
    return value


def count(value: object, what: str) -> int:
    if not isinstance(value, int) or not 0 <= value < 2**62:
        raise InvalidArgument(
            f"{what} must be a whole number from 0 up, not {value!r:.80}.", "Pass an int."
        )
    return value


def optional_count(value: object, what: str) -> int | None:
    return None if value is None else count(value, what)


def text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise InvalidArgument(f"{what} must be text, not {value!r:.80}.", "Pass a str.")
    return clean_text(value)


def amounts(value: Mapping[str, float] | None, what: str) -> dict[str, float] | None:
    if value is None:
        return None
    if not isinstance(value, Mapping) or len(value) > AMOUNTS_MAX or None in value.values():
        raise InvalidArgument(
            f"{what} must map at most {AMOUNTS_MAX} names to numbers.",
            'For example: {"tokens": 10_000, "usd": 2.5, "seconds": 600}.',
        )
    return {name(key, "An amount's name"): amount(each, key) for key, each in value.items()}


def function(fn: object, what: str) -> None:
    if not callable(fn):
        if inspect.iscoroutine(fn):
            fn.close()
        raise InvalidArgument(
            f"{what} must be a function, not {type(fn).__name__}.",
            "Pass the function itself, as in turn.step(name, fn, *args), without calling it.",
        )
