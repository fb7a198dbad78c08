"""Uploads: files that wait in the blob store for an input to name them, until they expire.

Every function that takes the blob store blocks.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable, Iterator

from pydantic_core import from_json, to_json

from tenure.kernel.errors import InvalidArgument, NotFound, RateLimited
from tenure.kernel.events import SessionKey
from tenure.kernel.identity import digest
from tenure.ports.blobs import Blobs
from tenure.values.data import BYTES_MAX
from tenure.values.files import File

UPLOAD_SECONDS = 24 * 3600
UPLOADS_MAX, UPLOAD_BYTES_MAX = 4096, 1024**3
"""How many uploads a session may have at once, and how large they may be together."""

_INDEX = SessionKey("tenure/uploads", "index")  # No tenant has a slash in its name.
"""Its blobs are empty. Their names say which sessions have uploads that expire in which hour."""
_UPLOAD = re.compile(r"upload-(?P<expires>\d{1,12})-(?P<size>\d{1,9})-[0-9a-f]{16}")
_HOUR = 3600


def add(blobs: Blobs, key: SessionKey, file: File, now: float) -> str:
    """Stores a file, and returns its id."""
    data, folder = file.data or b"", _folder(key)
    if len(data) > BYTES_MAX:
        raise too_large()
    sizes = [int(each["size"]) for each in _listed(blobs, folder) if not _is_expired(each, now)]
    if len(sizes) >= UPLOADS_MAX or sum(sizes) + len(data) > UPLOAD_BYTES_MAX:
        raise RateLimited(
            f"A session may upload {UPLOADS_MAX:,} files and 1 GiB in a day.", "Try later."
        )
    expires = int(now) + UPLOAD_SECONDS
    id = f"upload-{expires}-{len(data)}-{secrets.token_hex(8)}"
    blobs.put(_INDEX, _entry(folder, expires), b"")  # First, or a crash would hide it.
    blobs.put(_place(folder), id, to_json([file.media_type, file.name]) + b"\n" + data)
    return id


def get(blobs: Blobs, key: SessionKey, id: str, now: float) -> File:
    """An upload or, if their ids are joined by `+`, the file that several are pieces of."""
    if (size := size_of(id)) is None:
        raise unknown(id)
    if size > BYTES_MAX:
        raise too_large()
    place, pieces = _place(_folder(key)), []
    for each in _UPLOAD.finditer(id):
        if _is_expired(each, now) or not (blob := blobs.get(place, each[0])):
            raise unknown(id)
        pieces.append(blob.partition(b"\n"))
    return File(b"".join(data for _, _, data in pieces), *from_json(pieces[0][0]))


def size_of(id: str) -> int | None:
    """The size that an id tells of its file, or None if it is not an upload's."""
    pieces = list(map(_UPLOAD.fullmatch, id.split("+")))
    return sum(int(each["size"]) for each in pieces if each) if all(pieces) else None


def discard(blobs: Blobs, key: SessionKey) -> None:
    _delete(blobs, _folder(key), lambda upload: True)


def discard_tenant(blobs: Blobs, tenant: str) -> None:
    _sweep(blobs, lambda _, folder: folder.startswith(_tenant(tenant)), lambda upload: True)


def discard_expired(blobs: Blobs, now: float) -> None:
    _sweep(blobs, lambda hour, _: (hour + 1) * _HOUR <= now, lambda each: _is_expired(each, now))


def too_large() -> InvalidArgument:
    return InvalidArgument(
        f"The files of one input may have at most {BYTES_MAX:,} bytes together.",
        "Send a smaller file, or its URL.",
    )


def unknown(id: str) -> NotFound:
    return NotFound(
        f"The session has no file {id!r:.80}.",
        "An upload is for one session, and lasts 24 hours. Upload the file again.",
    )


def _sweep(
    blobs: Blobs, due: Callable[[int, str], bool], unwanted: Callable[[re.Match[str]], bool]
) -> None:
    for name in blobs.names(_INDEX):
        hour, _, folder = name.partition(".")[0].partition("-")
        if due(int(hour), folder):
            _delete(blobs, folder, unwanted)
            blobs.delete(_INDEX, [name])


def _delete(blobs: Blobs, folder: str, unwanted: Callable[[re.Match[str]], bool]) -> None:
    listed = list(_listed(blobs, folder))
    if going := list(filter(unwanted, listed)):
        blobs.delete(_place(folder), [each.string for each in going])
    if going == listed and going:
        entries = {_entry(folder, int(each["expires"])) for each in going}
        blobs.delete(_INDEX, sorted(entries))


def _listed(blobs: Blobs, folder: str) -> Iterator[re.Match[str]]:
    return filter(None, map(_UPLOAD.match, blobs.names(_place(folder))))


def _is_expired(upload: re.Match[str], now: float) -> bool:
    return int(upload["expires"]) <= now


def _tenant(tenant: str) -> str:
    return digest(tenant)[:16]


def _folder(key: SessionKey) -> str:
    return _tenant(key.tenant) + digest(list(key))


def _place(folder: str) -> SessionKey:
    """Uploads are apart from their session's blobs, which only its events may refer to."""
    return SessionKey(_INDEX.tenant, folder)


def _entry(folder: str, expires: int) -> str:
    return f"{expires // _HOUR}-{folder}"
