"""Files that are named by an id, so that their bytes need not be in a request or an answer.

An *upload* waits in the blob store until an input names it. The input is then stored with the bytes
in it, so nothing that reads a log needs the upload, which simply expires. A file in a finished turn
has an id too, made of the turn's number and the file's place in it.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count

from pydantic_core import from_json, to_json

from tenure.kernel.errors import InvalidArgument, NotFound, RateLimited
from tenure.kernel.events import Json, Payload, SessionKey
from tenure.kernel.identity import digest
from tenure.kernel.results import PastTurn
from tenure.ports.blobs import Blobs
from tenure.values.data import BYTES_MAX
from tenure.values.files import File, has_data, is_reference, parts_of, with_parts

UPLOAD_SECONDS = 24 * 3600
UPLOADS_MAX, UPLOAD_BYTES_MAX = 4096, 1024**3
"""How many uploads a session may have at once, and how large they may be together."""

_INDEX = SessionKey("tenure/uploads", "index")  # No tenant has a slash in its name.
"""Its blobs are empty. Their names say which sessions have uploads that expire in which hour."""
_UPLOAD = re.compile(r"upload-(?P<expires>\d{1,12})-(?P<size>\d{1,9})-[0-9a-f]{16}")
_IN_A_TURN = re.compile(r"turn-(\d{1,12})-(\d{1,9})")
_HOUR = 3600


class Uploads:
    """The uploads in a blob store. Every method blocks."""

    def __init__(self, blobs: Blobs, now: float) -> None:
        self._blobs, self._now = blobs, now

    def add(self, key: SessionKey, file: File) -> Payload:
        """Stores a file, and returns the part that stands for it in an input."""
        data, folder = file.data or b"", _folder(key)
        if len(data) > BYTES_MAX:
            raise too_large()
        sizes = [int(each["size"]) for each in self._listed(folder) if not self._is_expired(each)]
        if len(sizes) >= UPLOADS_MAX or sum(sizes) + len(data) > UPLOAD_BYTES_MAX:
            raise RateLimited(
                f"A session may upload {UPLOADS_MAX:,} files and 1 GiB in a day.", "Try later."
            )
        expires = int(self._now) + UPLOAD_SECONDS
        id = f"upload-{expires}-{len(data)}-{secrets.token_hex(8)}"
        self._blobs.put(_INDEX, _entry(folder, expires), b"")  # First, or a crash would hide it.
        self._blobs.put(_place(folder), id, to_json([file.media_type, file.name]) + b"\n" + data)
        return _swapped(file, "data", "id", id)

    def get(self, key: SessionKey, id: str) -> File:
        """An upload or, if their ids are joined by `+`, the file that several are pieces of."""
        found = [_UPLOAD.fullmatch(each) for each in id.split("+")]
        if sum(int(each["size"]) for each in found if each) > BYTES_MAX:
            raise too_large()
        pieces = []
        for each in found:
            is_live = each and not self._is_expired(each)
            if not (each and is_live and (blob := self._blobs.get(_place(_folder(key)), each[0]))):
                raise _unknown(id)
            pieces.append(blob.partition(b"\n"))
        return File(b"".join(data for _, _, data in pieces), *from_json(pieces[0][0]))

    def discard(self, key: SessionKey) -> None:
        self._delete(_folder(key), lambda upload: True)

    def discard_tenant(self, tenant: str) -> None:
        self._sweep(lambda _, folder: folder.startswith(_tenant(tenant)), lambda upload: True)

    def discard_expired(self) -> None:
        self._sweep(lambda hour, _: (hour + 1) * _HOUR <= self._now, self._is_expired)

    def _sweep(
        self, due: Callable[[int, str], bool], unwanted: Callable[[re.Match[str]], bool]
    ) -> None:
        for name in self._blobs.names(_INDEX):
            hour, _, folder = name.partition(".")[0].partition("-")
            if due(int(hour), folder):
                self._delete(folder, unwanted)
                self._blobs.delete(_INDEX, [name])

    def _delete(self, folder: str, unwanted: Callable[[re.Match[str]], bool]) -> None:
        listed = list(self._listed(folder))
        if going := list(filter(unwanted, listed)):
            self._blobs.delete(_place(folder), [each.string for each in going])
        if going == listed and going:
            entries = {_entry(folder, int(each["expires"])) for each in going}
            self._blobs.delete(_INDEX, sorted(entries))

    def _listed(self, folder: str) -> Iterator[re.Match[str]]:
        return filter(None, map(_UPLOAD.match, self._blobs.names(_place(folder))))

    def _is_expired(self, upload: re.Match[str]) -> bool:
        return int(upload["expires"]) <= self._now


def find(
    uploads: Uploads, turn_of: Callable[[int], list[PastTurn]], key: SessionKey, id: str
) -> File:
    """The file with an id. `turn_of` gives the session's turn of a number, if it has it."""
    if not (place := _IN_A_TURN.fullmatch(id)):
        return uploads.get(key, id)
    number, index = map(int, place.groups())
    inputs = [each for turn in turn_of(number) if turn.number == number for each in turn.inputs]
    files = [part for each in inputs for part in parts_of(each) if has_data(part)]
    if index >= len(files):
        raise _unknown(id)
    return File.from_json(files[index])


def as_admitted(content: Json, admitted: Json) -> Json:
    """An input that is sent again, with the files that it was admitted with for its uploads.

    An upload may have expired since. Its id still tells its size, and a file of another size or
    name, or in another place, does not stand in for it.
    """
    earlier = (part for part in parts_of(admitted) if _is_file(part))

    def filled(part: Json) -> Json:
        file = next(earlier, None) if _is_file(part) else None
        if not (is_reference(part) and has_data(file)):
            return part
        pieces, stored = list(map(_UPLOAD.fullmatch, part["id"].split("+"))), File.from_json(file)
        size = sum(int(each["size"]) for each in pieces if each) if all(pieces) else None
        fits = size == len(stored.data or b"") and part.get("name") in (None, stored.name)
        return _with_data(part, stored) if fits else part

    return with_parts(content, filled)


def with_data(content: Json, find: Callable[[str], File]) -> Json:
    """An input whose files have their bytes in place of their ids."""
    room = BYTES_MAX

    def filled(part: Json) -> Json:
        nonlocal room
        if not is_reference(part):
            return part
        file = find(part["id"])
        if (room := room - len(file.data or b"")) < 0:
            raise too_large()
        return _with_data(part, file)

    return with_parts(content, filled)


def with_ids(turn: PastTurn) -> PastTurn:
    """A turn whose inputs' files have their ids in place of their bytes."""
    ids = (f"turn-{turn.number}-{index}" for index in count())
    inputs = [with_ids_in(content, lambda part: next(ids)) for content in turn.inputs]
    return replace(turn, inputs=inputs)


def with_ids_in(content: Json, id_of: Callable[[Payload], str]) -> Json:
    def named(part: Json) -> Json:
        return _swapped(part, "data", "id", id_of(part)) if has_data(part) else part

    return with_parts(content, named)


def too_large() -> InvalidArgument:
    return InvalidArgument(
        f"The files of one input may have at most {BYTES_MAX:,} bytes together.",
        "Send a smaller file, or its URL.",
    )


def _is_file(part: Json) -> bool:
    return has_data(part) or is_reference(part)


def _with_data(reference: Payload, file: File) -> Payload:
    about = {name: file[name] for name in ("media_type", "name") if name in file}
    given = reference if "media_type" in reference else reference | about
    return _swapped(given, "id", "data", file.base64 or "")


def _swapped(part: Payload, old: str, new: str, value: str) -> Payload:
    """The part with one key in place of another. The keys keep their order."""
    kept = ((name, part[name]) for name in part if name != new)
    return dict((new, value) if name == old else (name, own) for name, own in kept)


def _unknown(id: str) -> NotFound:
    return NotFound(
        f"The session has no file {id!r:.80}.",
        "An upload is for one session, and lasts 24 hours. Upload the file again.",
    )


def _tenant(tenant: str) -> str:
    return digest(tenant)[:16]


def _folder(key: SessionKey) -> str:
    return _tenant(key.tenant) + digest(list(key))


def _place(folder: str) -> SessionKey:
    """Uploads are apart from their session's blobs, which only its events may refer to."""
    return SessionKey(_INDEX.tenant, folder)


def _entry(folder: str, expires: int) -> str:
    return f"{expires // _HOUR}-{folder}"
