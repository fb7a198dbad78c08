"""Codecs for what HTTP clients hang on their exceptions: requests, responses, headers and URLs.

They leave out credentials and a request's body, so they serve exceptions and never results. A
library has codecs only while it is loaded.
"""

from __future__ import annotations

import io
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from tenure.kernel.events import Payload
from tenure.values.credentials import public_headers, secrets_in
from tenure.values.registry import Codec

BODY_MAX = 256 * 1024
READ_TIMEOUT = 1.0
_CHUNK = 16 * 1024


def codecs() -> list[Codec]:
    found = [Codec(io.BytesIO, "BytesIO", io.BytesIO.getvalue, io.BytesIO)]
    for name, codecs_of in _LIBRARIES.items():
        with suppress(AttributeError):  # It is not loaded, or another thread is loading it.
            found += codecs_of(sys.modules.get(name))
    return found


def secrets_of(error: BaseException) -> Iterator[str]:
    """The credentials that the failed request was sent with."""
    for name in ("request", "_request", "request_info"):
        with suppress(Exception):  # On another kind of exception, it may be anything.
            yield from secrets_in(vars(error)[name].headers)


def is_urllib_error(error: BaseException) -> bool:
    return isinstance(error, getattr(sys.modules.get("urllib.error"), "HTTPError", ()))


def reopen(error: Any) -> None:
    """Lets `read()` work on a rebuilt urllib error, which is a file as well as an exception."""
    file = vars(error).get("fp") or io.BytesIO()
    sys.modules["urllib.response"].addbase.__init__(error, file)


def _encode_request(request: Any) -> Payload:
    return {"method": request.method, "url": request.url, "headers": request.headers}


def _httpx(httpx: Any) -> Iterator[Codec]:
    def encode_response(response: Any) -> Payload:
        return {
            "status": response.status_code,
            "headers": response.headers,
            "body": getattr(response, "_content", None),
            "request": response._request,
            "extensions": {
                name: response.extensions[name]
                for name in ("http_version", "reason_phrase")
                if name in response.extensions
            },
        }

    def decode_response(data: Payload) -> Any:
        unread = httpx.ByteStream(b"") if data["body"] is None else None
        response = httpx.Response(
            data["status"],
            content=data["body"],
            stream=unread,
            request=data["request"],
            extensions=data["extensions"],
        )
        response.headers = data["headers"]  # Only now, or the body would be decompressed again.
        return response

    def decode_headers(pairs: list[list[str]]) -> Any:
        return httpx.Headers([(name.encode(), value.encode()) for name, value in pairs])

    name = httpx.__name__
    yield Codec(httpx.URL, f"{name}.URL", str, httpx.URL)
    yield Codec(httpx.Headers, f"{name}.Headers", public_headers, decode_headers)
    yield Codec(httpx.Request, f"{name}.Request", _encode_request, lambda d: httpx.Request(**d))
    yield Codec(httpx.Response, f"{name}.Response", encode_response, decode_response)


def _requests(requests: Any) -> Iterator[Codec]:
    def encode_response(response: Any) -> Payload:
        names = ("status_code", "reason", "url", "headers", "encoding", "elapsed", "request")
        body = response._content
        if body is False and not response._content_consumed:
            body = _read(response.raw, response.iter_content(_CHUNK))
        return {name: getattr(response, name) for name in names} | {"_content": body or b""}

    def decoder(kind: type, **fixed: object) -> Callable[[Payload], object]:
        def decode(data: Payload) -> object:
            made = kind()
            vars(made).update(data, **fixed)
            return made

        return decode

    headers = requests.structures.CaseInsensitiveDict
    request, response = requests.PreparedRequest, requests.Response
    yield Codec(headers, "requests.Headers", public_headers, headers)
    yield Codec(request, "requests.Request", _encode_request, decoder(request))
    yield Codec(
        response, "requests.Response", encode_response, decoder(response, _content_consumed=True)
    )


def _aiohttp(aiohttp: Any) -> Iterator[Codec]:
    def encode_key(key: Any) -> Payload:
        """The rest is a TLS context and the proxy's credentials."""
        return {name: getattr(key, name) for name in ("host", "port", "is_ssl")}

    def decode_key(data: Payload) -> Any:
        return key(**dict.fromkeys(key._fields) | {"ssl": True} | data)

    def decode_headers(pairs: list[list[str]]) -> Any:
        return multidict.CIMultiDictProxy(multidict.CIMultiDict(map(tuple, pairs)))

    key = aiohttp.client_reqrep.ConnectionKey
    multidict, url = sys.modules["multidict"], sys.modules["yarl"].URL
    yield Codec(url, "aiohttp.URL", str, lambda text: url(text, encoded=True))
    yield Codec(multidict.CIMultiDictProxy, "aiohttp.Headers", public_headers, decode_headers)
    yield Codec(multidict.CIMultiDict, "aiohttp.Headers", public_headers, decode_headers)
    yield Codec(key, "aiohttp.ConnectionKey", encode_key, decode_key)


def _urllib(client: Any) -> Iterator[Codec]:
    def decode_headers(pairs: list[list[str]]) -> Any:
        headers = client.HTTPMessage()
        for name, value in pairs:
            headers[name] = value
        return headers

    def encode_body(response: Any) -> bytes:
        return _read(response, iter(lambda: response.read1(_CHUNK), b""))

    yield Codec(client.HTTPMessage, "urllib.Headers", public_headers, decode_headers)
    yield Codec(client.HTTPResponse, "urllib.Body", encode_body, io.BytesIO)


def _read(source: Any, chunks: Iterable[bytes]) -> bytes:
    """As much of an unread body as comes in time. Shutting its socket ends a read that stalls."""
    body = bytearray()
    with suppress(Exception), socket.socket(fileno=os.dup(source.fileno())) as connection:
        timer = threading.Timer(READ_TIMEOUT, _shut, (connection,))
        timer.start()
        try:
            for chunk in chunks:
                body += chunk
                if len(body) >= BODY_MAX:
                    break
        finally:
            timer.cancel()
            timer.join()
    return bytes(body[:BODY_MAX])


def _shut(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


_LIBRARIES: dict[str, Callable[[Any], Iterator[Codec]]] = {
    "httpx": _httpx,
    "httpx2": _httpx,
    "requests": _requests,
    "aiohttp": _aiohttp,
    "http.client": _urllib,
}
