"""The HTTP routes and the WebSocket, as an ASGI application."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from math import ceil
from typing import Any

from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route, Router, WebSocketRoute
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect, WebSocketState

from tenure.api.uploads import too_large
from tenure.kernel.errors import Code, InvalidArgument, NotFound, TenureError
from tenure.kernel.events import Payload
from tenure.kernel.results import Admission
from tenure.protocol import frames, methods, trace
from tenure.protocol.context import ServerContext
from tenure.protocol.grants import Grant
from tenure.protocol.notifications import APPROVAL, EVENT, Subscription
from tenure.protocol.rate_limit import NotificationPacer
from tenure.protocol.registry import Method, NotificationType
from tenure.protocol.request import RpcCall
from tenure.protocol.server import files
from tenure.protocol.server.authentication import SUBPROTOCOL, Authenticator
from tenure.protocol.server.connection import Connection
from tenure.values import checks
from tenure.values.data import BYTES_MAX

STATUSES = {
    Code.INVALID_ARGUMENT: 400,
    Code.UNAUTHENTICATED: 401,
    Code.PERMISSION_DENIED: 403,
    Code.NOT_FOUND: 404,
    Code.CONFLICT: 409,
    Code.RATE_LIMITED: 429,
    Code.INTERNAL_ERROR: 500,
    Code.UNSUPPORTED_CAPABILITY: 501,
    Code.DEPENDENCY_UNAVAILABLE: 503,
}

_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_KEEPALIVE_SECONDS = 15
_BODY_SECONDS = 60
_UPLOAD_SECONDS = 600


class Routes:
    """The ASGI application. A route needs the same role as the method that it stands for."""

    def __init__(
        self, context: ServerContext, authenticator: Authenticator, public: Sequence[BaseRoute] = ()
    ) -> None:
        """`public` routes need no token. They come last, so one of them can be mounted at `/`."""
        self._context, self._authenticator = context, authenticator
        self.router = Router(
            [
                Route("/healthz", self._health),
                Route("/readyz", self._readiness),
                Route("/metrics", self._metrics),
                _of_session("messages", self._message, "POST"),
                _of_session("events", self._events, "GET"),
                _of_session("signals/{name}", self._signal, "POST"),
                _of_session("files", self._upload, "POST"),
                _of_session("files/{file}", self._download, "GET"),
                Route("/api/v1/diagnostics", self._diagnostics),
                Route("/api/v1/diagnostics/export", self._bundle, methods=["POST"]),
                WebSocketRoute("/rpc", self._rpc),
                *public,
            ],
            redirect_slashes=False,
            default=_no_route,
        )
        self._app: ASGIApp = self._answer
        if authenticator.origins:
            self._app = CORSMiddleware(self._answer, authenticator.origins, ["GET", "POST"], ["*"])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            request = HTTPConnection(scope)
            trace.join(request.headers.get("traceparent"))
            self._authenticator.check_route(request)
            await self.router(scope, receive, send)
        except ClientDisconnect:
            pass
        except TenureError as error:
            await refusal(error)(scope, receive, send)
        except HTTPException as error:
            await Response(str(error.detail), error.status_code, error.headers)(
                scope, receive, send
            )

    async def _identify(self, request: HTTPConnection) -> Grant:
        grant = await self._authenticator.identify(request)
        self._context.charge(grant)
        return grant

    async def _admit(
        self, request: HTTPConnection, method: Method[..., Any], session_id: str | None = None
    ) -> Grant:
        """Authenticates the caller, and checks that they may use the route's method."""
        grant = await self._identify(request)
        method.authorize(grant, session_id)
        return grant

    def _call(self, request: HTTPConnection, grant: Grant) -> RpcCall:
        call = RpcCall(self._context, grant)
        call.act_for(request.query_params.get("tenant"))
        return call

    # ---- The host ----

    async def _health(self, request: Request) -> Response:
        return _probe_response(*await self._context.operations.health())

    async def _readiness(self, request: Request) -> Response:
        if smoke := "smoke" in request.query_params:
            await self._admit(request, methods.smoke)
            if request.query_params["smoke"] != "full":
                raise InvalidArgument("There is no such smoke test.", "Ask for ?smoke=full.")
        return _probe_response(*await self._context.operations.readiness(smoke))

    async def _metrics(self, request: Request) -> Response:
        (await self._identify(request)).require("metrics", "reader", "host")
        text = await self._context.operations.metrics()
        return Response(text, 200, _HEADERS, "text/plain; version=0.0.4; charset=utf-8")

    async def _diagnostics(self, request: Request) -> Response:
        grant = await self._admit(request, methods.diagnostics)
        return _json(to_json(await self._call(request, grant).service.diagnostics()))

    async def _bundle(self, request: Request) -> Response:
        await self._admit(request, methods.bundle)
        download = {"Content-Disposition": 'attachment; filename="tenure-diagnostics.json"'}
        return _json(to_json(await self._context.operations.bundle(), indent=1), 200, download)

    # ---- Sessions ----

    async def _message(self, request: Request) -> Response:
        id = request.path_params["id"]
        grant = await self._admit(request, methods.send, id)
        limit = self._context.limits.frame_max_bytes
        if (body := await _body(request, limit)) is None:
            return refusal(frames.too_large(limit), 413)
        params = frames.parse(body)
        if type(params) is not dict or params.setdefault("sessionId", id) != id:
            raise InvalidArgument("The body is not a message.", 'Send {"content": ...}.')
        key = _idempotency_key(request)
        if key is not None and params.setdefault("inputId", key) != key:
            raise InvalidArgument("inputId and Idempotency-Key differ.", "Give one of them.")
        call = self._call(request, grant)
        receipt = await methods.send.serve(call, **methods.send.arguments(params))
        answer = methods.send.result.dump(receipt)
        if receipt.status is not Admission.REJECTED:
            return _json(answer, 202)
        wait = receipt.retry_after_ms
        headers = {"Retry-After": str(ceil(wait / 1000))} if wait else {}
        return _json(answer, STATUSES[receipt.code or Code.CONFLICT], headers)

    async def _signal(self, request: Request) -> Response:
        """The body is the signal's value, so that a webhook can post here as it is."""
        id, name = request.path_params["id"], request.path_params["name"]
        grant = await self._admit(request, methods.signal, id)
        grant.require_signal(name)
        limit = self._context.limits.frame_max_bytes
        if (body := await _body(request, limit)) is None:
            return refusal(frames.too_large(limit), 413)
        value, key = frames.parse(body) if body else None, _idempotency_key(request)
        agent = request.query_params.get("agent")
        await methods.signal.serve(self._call(request, grant), id, name, value, key, agent)
        return _json(b"{}", 202)

    async def _upload(self, request: Request) -> Response:
        id = request.path_params["id"]
        grant = await self._admit(request, methods.upload, id)
        if (body := await _body(request, BYTES_MAX, _UPLOAD_SECONDS)) is None:
            return refusal(too_large(), 413)
        file = await asyncio.to_thread(files.uploaded, request, body)
        return _json(to_json(await self._call(request, grant).service.upload(id, file)), 201)

    async def _download(self, request: Request) -> Response:
        id = request.path_params["id"]
        grant = await self._admit(request, methods.download, id)
        file = await self._call(request, grant).service.download(id, request.path_params["file"])
        return await asyncio.to_thread(files.download, file)

    async def _events(self, request: Request) -> ASGIApp:
        id, query = request.path_params["id"], request.query_params
        grant = await self._admit(request, methods.resume, id)
        after = request.headers.get("last-event-id") or query.get("after", "0")
        if not (after.isascii() and after.isdigit() and len(after) < 19):
            raise InvalidArgument(f"{after!r:.40} is not a seq.", "Give the last event's id.")
        stream = _EventStream(self._context.pacer)
        service, id = self._call(request, grant).service, checks.name(id, "A session's id")
        subscription = Subscription(
            service, id, int(after), _flag(request, "live", False), stream.notify
        )
        await subscription.check()
        follow = _flag(request, "follow", True) and request.method == "GET"

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            with self._context.connection(grant):
                await stream.start(send)
                await first_of(
                    stream.run(subscription.follow if follow else subscription.catch_up),
                    stream.keep_alive(),
                    _disconnect(receive),
                    self._authenticator.until_expired(request, grant),
                )
                await stream.end()

        return respond

    async def _rpc(self, socket: WebSocket) -> None:
        grant = await self._identify(socket)
        with self._context.connection(grant):
            offered = SUBPROTOCOL in socket.scope.get("subprotocols", ())
            await socket.accept(SUBPROTOCOL if offered else None)
            connection = Connection(self._context, grant, SocketChannel(socket))
            await first_of(connection.serve(), self._authenticator.until_expired(socket, grant))
            if socket.client_state is socket.application_state is WebSocketState.CONNECTED:
                with suppress(OSError, WebSocketDisconnect, TimeoutError):
                    reason = "The token has lapsed, or too much was left unread."
                    await asyncio.wait_for(socket.close(1008, reason), 1)


class SocketChannel:
    """A WebSocket as a `Channel`."""

    def __init__(self, socket: WebSocket) -> None:
        self._socket = socket

    async def receive(self) -> bytes | None:
        message = await self._socket.receive()
        if message["type"] == "websocket.disconnect":
            return None
        text = message.get("text")
        frame: bytes = message["bytes"] if text is None else text.encode()
        return frame

    async def send(self, frame: bytes) -> None:
        try:
            await self._socket.send({"type": "websocket.send", "text": frame.decode()})
        except (WebSocketDisconnect, RuntimeError) as error:  # The second: it has closed already.
            raise ConnectionError from error


class _EventStream:
    """Server-sent events. Only an event has an `id`, so `Last-Event-ID` is always a seq."""

    def __init__(self, pacer: NotificationPacer) -> None:
        self._pacer = pacer

    async def start(self, send: Send) -> None:
        self._send = send
        extra = {"Content-Type": "text/event-stream; charset=utf-8", "X-Accel-Buffering": "no"}
        headers = [(k.lower().encode(), v.encode()) for k, v in (_HEADERS | extra).items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})

    async def notify(self, kind: NotificationType[Any], value: Any) -> None:
        await self._pacer.enter()
        if kind is EVENT:
            await self._write(b"id: %d\ndata: %b\n\n" % (value.seq, kind.dump(value)))
        elif kind is not APPROVAL:
            await self._write(b"event: %b\ndata: %b\n\n" % (kind.name.encode(), kind.dump(value)))

    async def run(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await work()
        except TenureError as error:
            await self._write(b"event: error\ndata: %b\n\n" % to_json(frames.describe(error)))

    async def end(self) -> None:
        with suppress(OSError, TimeoutError):
            await asyncio.wait_for(self._send({"type": "http.response.body"}), _KEEPALIVE_SECONDS)

    async def keep_alive(self) -> None:
        """Keeps proxies from closing a quiet stream."""
        while True:
            await asyncio.sleep(_KEEPALIVE_SECONDS)
            await self._write(b":\n\n")

    async def _write(self, data: bytes) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": True})


def _of_session(name: str, endpoint: Callable[..., Any], verb: str) -> Route:
    """A route under a session's id, which is any text, slashes and line breaks included."""
    route = Route(f"/api/v1/sessions/{{id:path}}/{name}", endpoint, methods=[verb])
    route.path_regex = re.compile(route.path_regex.pattern, re.DOTALL)
    return route


async def first_of(*works: Awaitable[None]) -> None:
    """Runs them together until one has ended."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    with suppress(OSError):
        for task in done:
            task.result()


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _body(request: Request, limit: int, seconds: int = _BODY_SECONDS) -> bytes | None:
    """None if it is past the limit."""
    body = bytearray()
    try:
        async with asyncio.timeout(seconds):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    return None
    except TimeoutError:
        late = f"The body did not arrive within {seconds} seconds."
        raise InvalidArgument(late, "Send it again.") from None
    return bytes(body)


def _idempotency_key(request: Request) -> str | None:
    key = request.headers.get("idempotency-key")
    return key and key.encode("latin-1").decode(errors="surrogateescape")


def _flag(request: Request, name: str, default: bool) -> bool:
    word = request.query_params.get(name, str(default)).lower()
    if word not in ("true", "false", "1", "0"):
        raise InvalidArgument(f"{name} cannot be {word!r:.40}.", "Give true or false.")
    return word in ("true", "1")


async def _no_route(scope: Scope, receive: Receive, send: Send) -> None:
    raise NotFound("There is no such route.", "The WebSocket is at /rpc, and HTTP under /api/v1.")


def _json(body: bytes, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(body + b"\n", status, _HEADERS | (headers or {}), "application/json")


def _probe_response(good: bool, report: Payload) -> Response:
    return _json(to_json(report), 200 if good else 503)


def refusal(error: TenureError, status: int | None = None) -> Response:
    headers = {"Retry-After": "1"} if error.retryable else {}
    if error.code is Code.UNAUTHENTICATED:
        headers["WWW-Authenticate"] = "Bearer"
    body = to_json({"error": frames.describe(error)})
    return _json(body, status or STATUSES[error.code], headers)
