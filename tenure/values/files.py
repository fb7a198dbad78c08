"""`File`: an image, a sound or a document among the parts of an input."""

from __future__ import annotations

import mimetypes
import re
from base64 import b64decode, b64encode
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Json
from tenure.kernel.results import is_file

_MEDIA_TYPE = re.compile(r"[\w.+-]+/([\w.+-]+|\*)(;[ -~]*)?", re.ASCII)
_FORM = 'Its JSON form is {"type": "file", "media_type": ..., "data": base64}, or has a "url".'


class File(dict[str, Any]):
    """A file for a model, given by its bytes or by an http or https URL that Tenure never fetches.

    It is its own JSON form, so it can be sent wherever content can.
    """

    def __init__(
        self, data: bytes | str, media_type: str | None = None, name: str | None = None
    ) -> None:
        if isinstance(data, bytes | bytearray | memoryview):
            source, path = {"data": b64encode(data).decode()}, name
        else:
            source, path = {"url": data}, _path_of(data)
        if name is not None and not isinstance(name, str):
            raise InvalidArgument(f"A file's name must be text, not {name!r:.80}.", "Pass a str.")
        media_type = media_type or mimetypes.guess_type(path or "")[0]
        if not (isinstance(media_type, str) and _MEDIA_TYPE.fullmatch(media_type)):
            raise InvalidArgument(
                f"A file needs a media type, and {media_type!r:.80} is none.",
                'Give one such as "image/png".',
            )
        named = {"name": name} if name else {}
        super().__init__({"type": "file", "media_type": media_type, **source, **named})

    @classmethod
    def from_json(cls, part: Json) -> File:
        """The file that a part of an input holds."""
        data, url = part.get("data"), part.get("url")
        if (data is None) == (url is None):
            raise InvalidArgument("A file has either data or a url.", _FORM)
        try:
            source = url if data is None else b64decode(data, validate=True)
        except (TypeError, ValueError):
            raise InvalidArgument("A file's data is not base64.", _FORM) from None
        return cls(source, part.get("media_type"), part.get("name"))

    @property
    def media_type(self) -> str:
        return str(self["media_type"])

    @property
    def name(self) -> str | None:
        return self.get("name")

    @property
    def url(self) -> str | None:
        return self.get("url")

    @property
    def data(self) -> bytes | None:
        return b64decode(self["data"]) if "data" in self else None

    @property
    def base64(self) -> str | None:
        return self.get("data")

    @property
    def data_url(self) -> str | None:
        return f"data:{self.media_type};base64,{self['data']}" if "data" in self else None

    def __repr__(self) -> str:
        return f"File({self.url or '...'!r}, {self.media_type!r}, {self.name!r})"


def parts_of(content: Json) -> list[Json]:
    """An input is one part, or a list of parts."""
    return content if isinstance(content, list) else [content]


def with_parts(content: Json, change: Callable[[Json], Json]) -> Json:
    return list(map(change, content)) if isinstance(content, list) else change(content)


def has_data(part: Json) -> bool:
    """Whether a part is a file that has its bytes with it."""
    return is_file(part) and isinstance(part.get("data"), str)


def is_reference(part: Json) -> bool:
    """Whether a part is a file that the host has, and that is named by the id that it gave."""
    if not (isinstance(part, dict) and part.get("type") == "file"):
        return False
    return str(part.get("id")).startswith(("upload-", "turn-")) and not {"data", "url"} & {*part}


def _path_of(url: object) -> str:
    """The path of an http(s) URL. A provider could fetch `s3://` with the server's rights."""
    try:
        parts = urlsplit(url) if isinstance(url, str) and url.isprintable() else None
    except ValueError:
        parts = None
    if not (parts and parts.hostname and str(url).lower().startswith(("http://", "https://"))):
        raise InvalidArgument(
            f"A file is given by its bytes or by an http or https URL, not by {url!r:.40}.",
            "Read the file, and pass its bytes.",
        )
    return parts.path
