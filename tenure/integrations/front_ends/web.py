"""A chat's side of HTTP: who is calling, the request's body, and the stream that answers it."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, TypeVar
from urllib.parse import quote

from pydantic import BaseModel, ValidationError
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from tenure.api.runtime import Runtime
from tenure.integrations.front_ends.questions import problem
from tenure.integrations.front_ends.run import ChatRun
from tenure.integrations.front_ends.view import View
from tenure.kernel.errors import InvalidArgument

M = TypeVar("M", bound=BaseModel)

BODY_MAX = 32 * 1024 * 1024
HEARTBEAT = ":\n\n"
NO_STORE = {"Cache-Control": "no-store"}


def runs_of(runtime: Runtime, user: str, keywords: dict[str, Any]) -> Callable[[str], ChatRun]:
    """Checks what the app has passed, and gives the function from a thread's id to a run on it."""
    if not (isinstance(user, str) and user.strip()):
        raise InvalidArgument(
            f"user cannot be {user!r:.80}.",
            "Pass the caller's own id as text. Callers with the same id share their threads.",
        )
    view, prefix = View.take(keywords), f"{quote(user, safe='@')}:"
    return lambda thread: ChatRun(runtime, runtime.session(prefix + thread, **keywords), view)


async def body_of(request: Request, form: type[M], what: str) -> M | Response:
    """The request's JSON in that form, or the response that refuses it."""
    # A form on another site can post with the user's cookies, but not with this type.
    if request.headers.get("content-type", "").partition(";")[0].strip() != "application/json":
        return refusal(415, "Send the request as application/json.")
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > BODY_MAX:
            return refusal(
                413, f"A request may be at most {BODY_MAX:,} bytes. Post only the latest messages."
            )
    try:
        return form.model_validate_json(body)
    except ValidationError as error:
        return refusal(400, f"This is not {what}: {problem(error)}")


def refusal(status: int, message: str, code: str = InvalidArgument.code) -> Response:
    return JSONResponse({"code": code, "message": message}, status)


def stream(frames: AsyncIterator[str], headers: Mapping[str, str] | None = None) -> Response:
    headers = {**NO_STORE, "X-Accel-Buffering": "no", **(headers or {})}
    return StreamingResponse(frames, 200, headers, "text/event-stream")
