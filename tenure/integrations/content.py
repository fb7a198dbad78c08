"""Inputs as a model is to get them: text, or a list of text and files."""

from __future__ import annotations

import mimetypes
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import TypeAlias

from pydantic_core import to_json

from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Json
from tenure.kernel.results import text_of
from tenure.values.files import File, parts_of

Content: TypeAlias = str | list[str | File]

_MEDIA = ("image", "audio", "video", "document", "image_url", "input_image", "input_audio")
_NAMES = ("filename", "url", "file_url", "image_url", "identifier", "mime_type", "type")
_ANY = {"image": "image/*", "audio": "audio/*", "video": "video/*"}
_DATA_URL = re.compile(r"data:([^,]+);base64,")
_URL_SAFE = str.maketrans("+/", "-_")


def content_of(inputs: list[Json], *, strict: bool = True) -> Content:
    """Inputs with no file give their text. A bad file is refused if `strict`, and else named."""
    parts: list[str | File] = []
    for content in inputs:
        if any(map(_is_file, given := parts_of(content))):
            parts += (_file(p, strict) if _is_file(p) else text_of([p]) for p in given)
        else:
            parts.append(text_of([content]))
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else [part for part in parts if part]


def caption_of(inputs: list[Json]) -> str:
    """The text of some inputs, with each file named in its place."""
    content = content_of(inputs, strict=False)
    if isinstance(content, str):
        return content
    return "\n".join(
        part if isinstance(part, str) else f"[{part.name or part.url or part.media_type}]"
        for part in content
    )


def words_of(content: Json) -> str:
    """The text of a message's content in any framework's form, with each file named."""
    if isinstance(content, list):
        return "\n".join(map(words_of, content))
    if not isinstance(content, dict):
        return as_text(content)
    if isinstance(text := content.get("text", content.get("content")), str):
        return text
    names = map((content | (content.get("extras") or {})).get, _NAMES)
    return next((f"[{n}]" for n in names if isinstance(n, str) and not _DATA_URL.match(n)), "")


def as_text(output: Json) -> str:
    """An output or a result as text: as it is, or else as JSON."""
    if output is None or isinstance(output, str):
        return output or ""
    return to_json(output, indent=2).decode()


def encodings_of(content: Json) -> Iterator[str]:
    """The other ways in which frameworks write the data of an input's files."""
    for part in filter(_is_file, parts_of(content)):
        with suppress(InvalidArgument):
            file = file_of(part)
            if file.base64 and file.data_url:
                yield from (file.data_url, file.base64.translate(_URL_SAFE))


def _is_file(part: Json) -> bool:
    """Whether a part is a file. Other protocols' media count, so they are never read as text."""
    if not isinstance(part, dict):
        return False
    if part.get("type") == "file":
        return bool(part.keys() & {"data", "url", "media_type", "file"})
    return part.get("type") in _MEDIA and bool(part.keys() & {"source", "data", *_MEDIA})


def _file(part: Json, strict: bool) -> File | str:
    try:
        return file_of(part)
    except InvalidArgument as refusal:
        if strict:
            raise
        return f"[A file is left out. {refusal.message}]"


def file_of(part: Json) -> File:
    """The file in a part that has Tenure's form, or AG-UI's."""
    match part:
        case {"type": "file"}:
            return File.from_json(part)
        case {"type": kind, "source": {"type": "data" | "url" as form, "value": str(value)}}:
            media_type, about = part["source"].get("mimeType"), part.get("metadata")
            name = about.get("filename") if isinstance(about, dict) else None
            if inline := _DATA_URL.match(value):
                form, media_type, value = "data", inline[1], value[inline.end() :]
            elif form == "url" and not media_type:
                media_type = mimetypes.guess_type(value.partition("?")[0])[0] or _ANY.get(kind)
            return File.from_json({form: value, "media_type": media_type, "name": name})
    raise InvalidArgument(
        f"This part of type {part['type']!r} cannot be given to the model.",
        'Send a tenure.File, or {"type": "file", "media_type": ..., "data": base64}.',
    )
