"""The console's files. They hold no data, so they need no token."""

from __future__ import annotations

from functools import cache
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from tenure.kernel.errors import NotFound

_FOLDER = Path(__file__).with_name("static")
_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "connect")),
    "img-src 'self' blob:",  # A conversation's images come over the page's connection.
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With no policy allowed, the browser refuses to turn any string into markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "Cache-Control": "no-cache",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def routes() -> list[BaseRoute]:
    return [Route("/", _file), Route("/console/{name:path}", _file)]


def _file(request: Request) -> Response:
    path = _files().get(request.path_params.get("name", "index.html"))
    if path is None:
        raise NotFound("The console has no such file.", "Its page is at /.")
    return Response(path.read_bytes(), 200, _HEADERS, _TYPES[path.suffix])


@cache
def _files() -> dict[str, Path]:
    paths = (path for path in _FOLDER.rglob("*") if path.suffix in _TYPES)
    return {path.relative_to(_FOLDER).as_posix(): path for path in paths}
