"""Tenure's side of a managed command's control channel: JSON lines on descriptor 3."""

import asyncio
import json
from typing import Any, NoReturn

from tenure.extensions.author import PROTOCOL
from tenure.extensions.outcomes import ToolFailed
from tenure.extensions.run.job import Job
from tenure.extensions.run.lifecycle import Ending
from tenure.extensions.run.pipe import Pipe
from tenure.kernel.errors import PermissionDenied, TenureError
from tenure.values.data import NotData, walk

MAX_REQUESTS = 1000


async def converse(job: Job, pipe: Pipe) -> None:
    """Serves the child until it closes the channel."""
    await _ControlChannel(job, pipe).serve()


class _ControlChannel:
    def __init__(self, job: Job, pipe: Pipe) -> None:
        self._job, self._pipe = job, pipe
        self._is_ready = False
        self._requests = 0
        self._refusal: TenureError | None = None
        self._answering: asyncio.Task[None] | None = None

    async def serve(self) -> None:
        try:
            while line := await self._next_line():
                self._handle(_parsed(self._job.redacted(line.decode())))
                await asyncio.sleep(0)  # buffered lines would otherwise never yield to a cancel
        except TimeoutError:
            self._job.state.stop_for_fault(
                f"its control channel was silent for {self._job.stall:g} s"
            )
        except (ValueError, RecursionError, NotData) as error:
            self._job.state.stop_for_fault(f"it broke the control protocol ({str(error)[:200]})")
        finally:
            if self._answering:
                self._answering.cancel()

    async def _next_line(self) -> bytes:
        """Pings after each third of the allowed silence."""
        for _ in range(3):
            try:
                async with asyncio.timeout(self._job.stall / 3):
                    return await self._pipe.receive_line()
            except TimeoutError:
                if self._is_ready:
                    self._pipe.send(type="ping")
        raise TimeoutError

    def _handle(self, message: Any) -> None:
        job = self._job
        match message:
            case {"type": "ready", "protocol": protocol} if not self._is_ready:
                if protocol != PROTOCOL:
                    raise ValueError(f"it speaks version {protocol}, not {PROTOCOL}")
                self._start()
            case _ if not self._is_ready:
                raise ValueError("its first message must be `ready`")
            case {"type": "pong"}:
                pass
            case {"type": "progress", "message": str(text)}:
                job.progress(text, message.get("fraction"))
            case {"type": "admit"} | {"type": "ask", "question": str()}:
                self._requests += 1
                is_busy = self._answering and not self._answering.done()
                if is_busy or self._requests > MAX_REQUESTS:
                    raise ValueError(f"one request at a time, and at most {MAX_REQUESTS}")
                self._answering = asyncio.create_task(self._answer(dict(message)))
            case {"type": "result", "value": value} if not job.reported.done():
                job.report(Ending("ended", value))
            case {"type": "error", "message": str(text)} if not job.reported.done():
                job.report(self._failure(text[:4000], message.get("done")))
            case _:
                raise ValueError(f"unexpected message {json.dumps(message)[:100]}")

    def _start(self) -> None:
        job = self._job
        self._is_ready = True
        if not job.state.is_open():
            return
        job.state.enter("Running")
        job.began = job.command.resource is None  # with one, it changes nothing until admitted
        self._pipe.send(
            type="start",
            command=job.name,
            input=job.arguments,
            settings=job.settings,
            action_id=job.action_id,
        )

    async def _answer(self, request: dict[str, Any]) -> None:
        job = self._job
        try:
            if request["type"] == "ask":
                answer = await job.caller.ask(request["question"][:2000])
                self._pipe.send(type="answer", answer=answer)
            elif job.command.resource is None:
                raise PermissionDenied(
                    f"{job.state.command} asked for a resource, but its manifest declares none.",
                    "Its author must give the command a `resource`.",
                )
            elif access := await job.admit(with_credential=True, is_last=True):
                job.began = True
                self._pipe.send(type="admitted", url=access.url, credential=access.credential)
        except TenureError as refusal:
            self._refusal = refusal
            self._pipe.send(type="refused", code=refusal.code, message=str(refusal))

    def _failure(self, text: str, done: object) -> Ending:
        job = self._job
        own = ToolFailed(f"{job.state.command} failed: {text}")
        if done is False:
            return Ending("not_done", error=self._refusal or own)
        was_admitted = job.began and job.command.resource  # and `rejected` says nothing was sent
        return job.failure(own if was_admitted else self._refusal or own, reported=True)


def _parsed(text: str) -> Any:
    """A message whose fields can be shown and stored, which not all of JSON can."""
    message = json.loads(text, parse_constant=_not_json)
    if not isinstance(message, dict):
        raise ValueError("a message must be a JSON object")
    return {key: walk(value, "plain") for key, value in message.items()}


def _not_json(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
