"""The format of exports and archives: JSON lines, each with a checksum.

{"format": "tenure.export", "version": 2}
{"tenant": ..., "session": ..., "epoch": ...}     for each session, followed by its events:
{"seq": ..., "type": ..., "event": {...}}
{"token": ..., "grant": ...}
{"access": ...}                                   an entry of the access log
{"lines": ...}                                    the count of the lines before this one
"""

from __future__ import annotations

import gzip
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain
from pathlib import Path
from typing import IO, Annotated, NamedTuple, TypeAlias

from msgspec import Meta, Struct, convert
from pydantic_core import from_json, to_json

from tenure import disk
from tenure.journal import codec
from tenure.kernel.errors import InvalidArgument, NotFound
from tenure.kernel.events import Event, Payload, SessionKey
from tenure.values import checks

_FORMAT, _VERSION = "tenure.export", 2
_READABLE = range(1, _VERSION + 1)
"""The versions differ only in which events a file may hold."""
_AGAIN = "Export it again, and copy the file whole."


class SessionCopy(NamedTuple):
    """A session's log in memory, on its way to or from a store or a file."""

    key: SessionKey
    epoch: int
    events: list[Event]


Token: TypeAlias = tuple[str, bytes]
"""A token's hash and its grant."""
Item: TypeAlias = SessionCopy | Token | bytes
"""What an export holds. Bytes are an entry of the access log."""

_Count = Annotated[int, Meta(ge=0, lt=2**62)]
_Id = Annotated[str, Meta(min_length=1)]


class _SessionLine(Struct):
    tenant: str
    session: _Id
    epoch: _Count


class _Envelope(Struct):
    v: int
    time: Annotated[float, Meta(ge=0, lt=1e11)]
    actor: str
    data: Payload
    trace: _Id | None = None
    request: _Id | None = None


class _EventLine(Struct):
    seq: _Count
    type: str
    event: _Envelope


def write(path: Path, items: Iterable[Item]) -> None:
    """Writes an export, which only its owner can read, whole or not at all. `.gz` gzips it."""
    with _replacing(path) as raw, _compressing(path, raw) as file:
        count, header = 0, {"format": _FORMAT, "version": _VERSION}
        for line in chain([header], chain.from_iterable(map(_lines_of, items))):
            file.write(_with_checksum(line))
            count += 1
        file.write(_with_checksum({"lines": count}))


def read(path: Path) -> Iterator[Item]:
    """Reads an export back, and raises `InvalidArgument` where it is damaged or cut short."""
    copy, keys = None, set[SessionKey]()
    for number, line in _checked_lines(path):
        try:
            if "seq" in line and copy:
                copy.events.append(_event(copy.key, line))
                continue
            if copy and not copy.events:
                raise ValueError("the session before it has no events")
            if isinstance(item := _item(line), SessionCopy):
                if item.key in keys:
                    raise ValueError(f"session {item.key.id!r} is in the file twice")
                keys.add(item.key)
        except (ValueError, InvalidArgument) as error:
            problem = error.message if isinstance(error, InvalidArgument) else f"{error}."
            raise InvalidArgument(f"{path} is wrong at line {number}: {problem}", _AGAIN) from None
        if copy:
            yield copy
        copy = item if isinstance(item, SessionCopy) else None
        if item is not None and not copy:
            yield item


def _event(key: SessionKey, line: Payload) -> Event:
    read = convert(line, _EventLine)
    stored = codec.seal(read.seq, read.type, to_json(line["event"]))
    event = codec.decode(key, stored, stored.body)
    if event.payload != read.event.data:
        raise ValueError("it holds NaN, which is not JSON")
    return event


def _item(line: Payload) -> Item | None:
    """What a line holds that is no event. The first and the last hold nothing."""
    if "session" in line:
        read = convert(line, _SessionLine)
        return SessionCopy(SessionKey(checks.tenant(read.tenant), read.session), read.epoch, [])
    if "token" in line:
        return convert(line["token"], str), bytes.fromhex(convert(line.get("grant"), str))
    if "access" in line:
        return bytes.fromhex(convert(line["access"], str))
    if "format" in line or "lines" in line:
        return None
    raise ValueError("it is no session, event of a session, token or entry of the access log")


def _lines_of(item: Item) -> Iterator[Payload]:
    if isinstance(item, bytes):
        yield {"access": item.hex()}
        return
    if not isinstance(item, SessionCopy):
        yield {"token": item[0], "grant": item[1].hex()}
        return
    yield {"tenant": item.key.tenant, "session": item.key.id, "epoch": item.epoch}
    for event in item.events:
        yield {"seq": event.seq, "type": event.type, "event": from_json(codec.encode(event).body)}


def _with_checksum(line: Payload) -> bytes:
    return to_json(line | {"checksum": zlib.crc32(to_json(line))}) + b"\n"


def _checked_lines(path: Path) -> Iterator[tuple[int, Payload]]:
    count, ended = 0, False
    for number, text in enumerate(_text_lines(path), 1):
        if not text.strip():
            continue
        line = _parse_checked(text)
        if count == 0:
            _check_header(path, line or {})
        if line is None or ended or line.get("lines", count) != count:
            raise InvalidArgument(f"{path} is damaged, at or before line {number}.", _AGAIN)
        count, ended = count + 1, "lines" in line
        yield number, line
    if not ended:
        raise InvalidArgument(f"{path} is cut short.", _AGAIN)


def _check_header(path: Path, header: Payload) -> None:
    if header.get("format") != _FORMAT:
        raise InvalidArgument(f"{path} is not an export.", "`tenure export FILE` makes one.")
    if header.get("version") not in _READABLE:
        raise InvalidArgument(
            f"{path} has format version {header.get('version')!r:.20}, from a newer Tenure. "
            f"This one knows version {_VERSION}.",
            "Upgrade Tenure.",
        )


def _parse_checked(text: str) -> Payload | None:
    try:
        line = from_json(text)
    except ValueError:
        return None
    if isinstance(line, dict) and line.pop("checksum", None) == zlib.crc32(to_json(line)):
        return line
    return None


def _text_lines(path: Path) -> Iterator[str]:
    try:
        with (gzip.open if path.suffix == ".gz" else open)(
            path, "rt", encoding="utf-8-sig"
        ) as file:
            yield from file
    except FileNotFoundError:
        raise NotFound(f"There is no file {path}.", "Check its name.") from None
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise InvalidArgument(
            f"{path} cannot be read: {error}.",
            "An export is UTF-8 text, and is gzipped if and only if its name ends in .gz.",
        ) from None


def _compressing(path: Path, raw: IO[bytes]) -> gzip.GzipFile | nullcontext[IO[bytes]]:
    return gzip.GzipFile("", "wb", 6, raw) if path.suffix == ".gz" else nullcontext(raw)


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with disk.replacing(path, draft_prefix=f".{path.name}.") as file:
            yield file
    except OSError as error:
        raise disk.unwritable(path, error) from None
