"""What a setting's value may be, as schemas for pydantic's core.

A pydantic model would say the same, but importing and building one takes a quarter of a cold start.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic_core import CoreSchema, from_json
from pydantic_core import core_schema as schema

ENDPOINTS_MAX = 32
LIMITS_MAX, QUOTA_MAX = 64, 1_000_000
VERSION_MAX = 128
_SECONDS_MAX = 10**9
_SIZE = re.compile(r"(?P<number>\d{1,9}(\.\d+)?) ?(?P<unit>[kmgt](?P<binary>i)?b?)", re.IGNORECASE)


def integer(least: int = 1, most: int | None = None) -> CoreSchema:
    return schema.int_schema(ge=least, le=most)


def one_of(*choices: str) -> CoreSchema:
    """The choices are in lower case, and are read in any."""
    return schema.no_info_before_validator_function(_lowered, schema.literal_schema(list(choices)))


def renames(pairs: tuple[str, ...]) -> dict[str, str]:
    """From old names to new ones."""
    found: dict[str, str] = {}
    for pair in pairs:
        old, _, new = (part.strip() for part in pair.partition("="))
        if not (old and new) or found.setdefault(old, new) != new:
            raise ValueError("write each old name once, as OLD=NEW with no spaces")
    if again := sorted(found.keys() & set(found.values())):
        raise ValueError(f"{again[0]!r} is both an old name and a new one; give the latest name")
    return found


def _lowered(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _then(kind: CoreSchema, check: Callable[[Any], object]) -> CoreSchema:
    return schema.no_info_after_validator_function(check, kind)


def _path(value: object) -> Path:
    if not isinstance(value, str | Path):
        raise ValueError("it is not a path")
    # An empty path would mean the current folder, and is more often a variable that is unset.
    if not str(value).strip():
        raise ValueError("the path is empty")
    try:
        return Path(value).expanduser()
    except RuntimeError:
        raise ValueError("it starts with the ~ of an unknown user") from None


def _split(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _address(url: str, *schemes: str) -> str:
    """Addresses are shown in plans and reports, so none may hold a credential."""
    try:
        parts = urlsplit(url)
        complete = parts.hostname and (parts.port or parts.scheme != "tcp")
    except ValueError:
        complete = False
    if not (complete and parts.scheme in schemes and url.isascii()) or {*"@?"} & {*url}:
        form = " or ".join(f"{scheme}://HOST:PORT" for scheme in schemes)
        raise ValueError(f"an address is {form} in ASCII, with no user, password or query")
    return url


def _endpoints(urls: tuple[str, ...]) -> tuple[str, ...]:
    if len(urls) > ENDPOINTS_MAX:
        raise ValueError(f"there may be {ENDPOINTS_MAX} at most")
    return tuple(_address(url, "http", "https", "tcp") for url in urls)


def _version(name: str) -> str:
    if not (0 < len(name) <= VERSION_MAX and name.isprintable()):
        raise ValueError(f"a version is 1 to {VERSION_MAX} printable characters")
    return name


def _ray_head(address: str) -> str:
    try:
        if "/" not in address:
            return _address(f"tcp://{address}", "tcp").removeprefix("tcp://")
    except ValueError:
        pass
    raise ValueError("it is the head's HOST:PORT, such as 10.0.0.5:6379, with no scheme")


def _bytes(value: object) -> object:
    if isinstance(value, str) and (size := _SIZE.fullmatch(value.strip())):
        base = 1000 if size["unit"].lower().endswith("b") and not size["binary"] else 1024
        return int(float(size["number"]) * base ** ("kmgt".index(size["unit"][0].lower()) + 1))
    return value


def _limits(value: object) -> dict[str, dict[str, int]]:
    if isinstance(value, str):
        try:
            value = from_json(value)
        except ValueError:
            raise ValueError("as text it must be JSON, with double quotes") from None
    if not isinstance(value, Mapping) or len(value) > LIMITS_MAX:
        raise ValueError(f"it maps at most {LIMITS_MAX} names to their limits")
    for name, quota in value.items():
        if not (isinstance(name, str) and re.fullmatch(r"[\w./:-]{1,64}", name)):
            raise ValueError(f"{name!r:.80} is not a name of 1 to 64 letters, digits and _./:-")
        if not (isinstance(quota, Mapping) and quota):
            raise ValueError(f"{name!r} needs a concurrency, a per_minute, or both")
        for key, most in quota.items():
            if key not in ("concurrency", "per_minute"):
                raise ValueError(
                    f"{name!r} has {key!r:.80}, which is not concurrency or per_minute"
                )
            if not (re.fullmatch("[0-9]{1,9}", str(most)) and 1 <= int(most) <= QUOTA_MAX):
                raise ValueError(
                    f"{key} of {name!r} must be a whole number from 1 to {QUOTA_MAX:,}"
                )
    return {name: {key: int(quota[key]) for key in quota} for name, quota in value.items()}


TEXT = schema.str_schema()
VERSION = _then(schema.str_schema(strip_whitespace=True, coerce_numbers_to_str=True), _version)
BOOLEAN = schema.bool_schema()
COUNT = integer()
BYTES = schema.no_info_before_validator_function(_bytes, integer())
SECONDS = schema.float_schema(gt=0, le=_SECONDS_MAX, allow_inf_nan=False)
SECONDS_OR_ZERO = schema.float_schema(ge=0, le=_SECONDS_MAX, allow_inf_nan=False)
PATH = schema.no_info_plain_validator_function(_path)
LIST = schema.no_info_before_validator_function(
    _split, schema.tuple_schema([TEXT], variadic_item_index=0)
)
ENDPOINTS = _then(LIST, _endpoints)
RENAMES = _then(LIST, lambda pairs: pairs if renames(pairs) else ())
WEB_ADDRESS = _then(TEXT, lambda url: _address(url, "http", "https"))
RAY_HEAD = _then(TEXT, _ray_head)
LIMITS = schema.no_info_plain_validator_function(_limits)
