"""A file as HTTP carries it, up and down."""

from __future__ import annotations

import mimetypes
import re
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response

from tenure.kernel.errors import InvalidArgument
from tenure.values import checks
from tenure.values.files import File

_UNKNOWN = "application/octet-stream"
_UNSTATED = (_UNKNOWN, "application/x-www-form-urlencoded", "")
"""The types that clients give a body when they are told nothing about it."""
_HARMLESS = re.compile(r"(image|audio|video)/[\w.-]+|application/pdf|text/plain", re.ASCII)
"""The types that a browser never runs as a page, a script or a style. SVG is not among them."""
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; sandbox",
    "X-Content-Type-Options": "nosniff",
}


def uploaded(request: Request, body: bytes) -> File:
    """The file that is a request's body. Its type is the request's, or else its name's."""
    name = checks.optional_name(request.query_params.get("name"), "A file's name")
    media_type = request.headers.get("content-type", "")
    if media_type.lower().startswith("multipart/"):
        raise InvalidArgument(
            "A form cannot be uploaded.", "Send the file itself as the body, as --data-binary does."
        )
    if media_type.lower() in _UNSTATED:
        media_type = mimetypes.guess_type(name or "")[0] or _UNKNOWN
    return File(body, media_type, name)


def download(file: File) -> Response:
    """An answer that a browser saves, or shows in an `img`, but never opens as a page."""
    media_type = file.media_type.partition(";")[0].lower()
    headers = _HEADERS | {
        "Content-Type": media_type if _HARMLESS.fullmatch(media_type) else _UNKNOWN,
        "Content-Disposition": "attachment; filename*=UTF-8''" + quote(file.name or "file", ""),
    }
    return Response(file.data, 200, headers)
