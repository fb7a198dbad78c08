"""Reads the TOML files that people write, and names the line when one is wrong."""

import bisect
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from tenure.kernel.errors import InvalidArgument

MAX_DOCUMENT_BYTES = 1 << 20


class Table(BaseModel):
    """Base of the models for TOML tables. An unknown key is an error, as it may be a typo."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


_T = TypeVar("_T", bound=Table)


def read_document(path: Path, model: type[_T]) -> _T:
    fix = f"Correct {path.name}."
    try:
        if path.stat().st_size > MAX_DOCUMENT_BYTES:
            raise InvalidArgument(f"{path} is larger than 1 MiB.", fix)
        text = path.read_text(encoding="utf-8-sig")
        document = tomllib.loads(text)
        return model.model_validate(document, context=document)  # for references within it
    except OSError as error:
        raise InvalidArgument(f"Cannot read {path}: {error.strerror}.", fix) from None
    except UnicodeDecodeError:
        raise InvalidArgument(f"{path} is not UTF-8.", "Save it as UTF-8.") from None
    except RecursionError:
        raise InvalidArgument(f"{path} is nested too deeply.", fix) from None
    except tomllib.TOMLDecodeError as error:
        last_line = f"line {len(text.splitlines())}"
        problem = str(error).replace("end of document", last_line)
        raise InvalidArgument(f"{path}: {problem}", fix) from None
    except ValidationError as error:
        raise InvalidArgument(f"{path}, {_first_problem(text, error)}", fix) from None


def _first_problem(text: str, error: ValidationError) -> str:
    # A misspelt key also shows as a missing one; the misspelling is the better hint.
    problem = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
    keys = _present(tomllib.loads(text), problem["loc"])
    shown = problem["loc"] if problem["type"] == "missing" else keys
    where = ".".join(key for key in shown if isinstance(key, str))
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        message = "no such key"
    return f"line {_line_of(text, keys)}: {where + ': ' if where else ''}{message}"


def _present(value: Any, keys: Sequence[int | str]) -> Sequence[int | str]:
    """The longest prefix of the path `keys` that exists in `value`."""
    for depth, key in enumerate(keys):
        if not isinstance(value, dict | list):
            return keys[:depth]
        try:
            value = value[key]  # type: ignore[index]
        except (LookupError, TypeError):
            return keys[:depth]
    return keys


def _line_of(text: str, keys: Sequence[int | str]) -> int:
    """The line that defines `keys`. tomllib keeps no positions, so this bisects the file."""
    lines = text.split("\n")

    def defined_by(line: int) -> bool:
        for end in range(line, len(lines) + 1):  # a value may run over several lines
            with suppress(tomllib.TOMLDecodeError):
                return len(_present(tomllib.loads("\n".join(lines[:end])), keys)) == len(keys)
        return True

    return 1 + bisect.bisect_left(range(1, len(lines) + 1), True, key=defined_by)
