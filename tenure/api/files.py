"""Files that are named by an id, so that their bytes need not be in a request or an answer.

An input that names an upload is stored with the bytes in it, so nothing that reads a log needs the
upload. A file in a finished turn has an id too, made of the turn's number and its place in it.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from itertools import count

from tenure.actors.wiring import Ports
from tenure.api import uploads
from tenure.journal.reading import Reader
from tenure.kernel.events import Json, Payload, SessionKey
from tenure.kernel.results import PastTurn
from tenure.values.data import BYTES_MAX
from tenure.values.files import File, has_data, is_reference, parts_of, with_parts

_IN_A_TURN = re.compile(r"turn-(\d{1,12})-(\d{1,9})")


def upload(ports: Ports, key: SessionKey, file: File) -> Payload:
    """Stores a file, and returns the part that stands for it in an input. It blocks."""
    return _swapped(file, "data", "id", uploads.add(ports.blobs, key, file, ports.clock.now()))


def find(ports: Ports, reader: Reader, key: SessionKey, id: str) -> File:
    """The file with an id. It blocks."""
    if not (place := _IN_A_TURN.fullmatch(id)):
        return uploads.get(ports.blobs, key, id, ports.clock.now())
    number, index = map(int, place.groups())
    turns = reader.history(key).page(1, number + 1, False)
    inputs = [each for turn in turns if turn.number == number for each in turn.inputs]
    files = [part for each in inputs for part in parts_of(each) if has_data(part)]
    if index >= len(files):
        raise uploads.unknown(id)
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
        size, stored = uploads.size_of(part["id"]), File.from_json(file)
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
            raise uploads.too_large()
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
