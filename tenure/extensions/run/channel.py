"""Tenure's side of a managed command's control channel: JSON lines on descriptor 3."""

import asyncio
import json
from typing import Any, NoReturn

from tenure.extensions.author import PROTOCOL
from tenure.extensions.outcomes import ToolFailed
from tenure.extensions.run.job import Job
from tenure.extensions.run.lifecycle import Ending
from tenure.kernel.errors import PermissionDenied, TenureError

MAX_MESSAGE_BYTES = 16 << 20
MAX_REQUESTS = 1000


class Conversation:
    """Reads until the child closes the channel. `ending` is set once the child has reported."""

    def __init__(self, job: Job, reader: asyncio.StreamReader, writer: asyncio.StreamWriter):
        self.ending: asyncio.Future[Ending] = asyncio.get_running_loop().create_future()
        self._job, self._reader, self._writer = job, reader, writer
        self._is_ready = False
        self._requests = 0
        self._refusal: TenureError | None = None
        self._answering: asyncio.Task[None] | None = None

    async def hold(self) -> None:
        try:
            while line := await self._next_line():
                self._hear(json.loads(self._job.redacted(line.decode()), parse_constant=_not_json))
                await asyncio.sleep(0)  # buffered lines would otherwise never yield to a cancel
        except TimeoutError:
            self._job.life.break_off(f"its control channel was silent for {self._job.stall:g} s")
        except (ValueError, RecursionError) as error:
            self._job.life.break_off(f"it broke the control protocol ({str(error)[:200]})")
        except ConnectionError:
            pass
        finally:
            if self._answering:
                self._answering.cancel()

    async def _next_line(self) -> bytes:
        for _ in range(3):
            try:
                async with asyncio.timeout(self._job.stall / 3):
                    return await self._reader.readline()
            except TimeoutError:
                if self._is_ready:
                    self._send(type="ping")
        raise TimeoutError

    def _hear(self, message: Any) -> None:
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
                fraction = message.get("fraction")
                job.caller.progress(
                    text[:500], fraction if isinstance(fraction, int | float) else None
                )
            case {"type": "admit"} | {"type": "ask", "question": str()}:
                self._requests += 1
                if (
                    self._answering and not self._answering.done()
                ) or self._requests > MAX_REQUESTS:
                    raise ValueError(f"one request at a time, and at most {MAX_REQUESTS}")
                self._answering = asyncio.create_task(self._answer(dict(message)))
            case {"type": "result", "value": value} if not self.ending.done():
                self._end(Ending("ended", value))
            case {"type": "error", "message": str(text)} if not self.ending.done():
                self._end(self._failure(text[:4000], message.get("done")))
            case _:
                raise ValueError(f"unexpected message {json.dumps(message)[:100]}")

    def _start(self) -> None:
        job = self._job
        self._is_ready = True
        if not job.life.is_open():
            return
        job.life.enter("Running")
        job.began = job.command.resource is None  # with one, it changes nothing until admitted
        self._send(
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
                self._send(type="answer", answer=await job.caller.ask(request["question"][:2000]))
            elif job.command.resource is None:
                raise PermissionDenied(
                    f"{job.life.command} asked for a resource, but its manifest declares none.",
                    "Its author must give the command a `resource`.",
                )
            elif access := await job.admit(with_credential=True, is_last=True):
                job.began = True
                self._send(type="admitted", url=access.url, credential=access.credential)
        except TenureError as refusal:
            self._refusal = refusal
            self._send(type="refused", code=refusal.code, message=str(refusal))

    def _failure(self, text: str, done: object) -> Ending:
        job = self._job
        own = ToolFailed(f"{job.life.command} failed: {text}")
        if done is False:
            return Ending("not_done", error=self._refusal or own)
        was_admitted = job.began and job.command.resource  # and `rejected` says nothing was sent
        return job.failure(own if was_admitted else self._refusal or own, reported=True)

    def _end(self, ending: Ending) -> None:
        self._job.life.enter("Finishing")
        self.ending.set_result(ending)

    def _send(self, **message: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(json.dumps(message).encode() + b"\n")


def _not_json(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
