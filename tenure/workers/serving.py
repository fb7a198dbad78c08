"""A worker's end of the port: runs what its host sends, and tells the host how it is doing."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from contextvars import Context
from functools import partial
from typing import Any

import psutil

from tenure.bridge import Reply, bridge_to
from tenure.kernel import commands as c
from tenure.kernel.errors import UnsupportedCapability
from tenure.kernel.events import Json, Payload, SessionKey
from tenure.kernel.transaction import AttemptSpec
from tenure.ports.runtime import Done
from tenure.turn.attempt import Attempt
from tenure.turn.port import AttemptId, EditText, Message, RunEnded
from tenure.turn.runner import Runner
from tenure.workers import wire
from tenure.workers.link import Link

TICK = 0.2
"""Seconds between a worker's reports of its status, and between its host's looks at it."""
_BATCH_SECONDS = 0.005
"""Messages wait for the end of the loop's pass only if others have left this short a time ago."""
_TEXT_SECONDS = 0.01
"""Text that comes this soon after a batch waits as long for more, since each wakes the host."""


class HostProxy:
    """The `HostPort` in a worker. Make it on the agents' loop, and give it its runner to `serve`.

    The host's frames are taken on a thread, so that a fence holds even while the loop is blocked.
    """

    _runner: Runner

    def __init__(self, link: Link) -> None:
        self._link, self._loop = link, asyncio.get_running_loop()
        self._bridge, self._thread = bridge_to(self._loop), threading.get_ident()
        link.on_queued = partial(self._bridge.call, self._flush)
        self._flushed_at = 0.0
        self._loop_moved, self._text_waits = True, False
        self._tasks: set[asyncio.Task[None]] = set()
        self._abandoned: dict[AttemptId, set[asyncio.Future[Any]]] = {}
        """The threads that each attempt has stopped waiting for, until they are overdue."""
        self._cut: dict[tuple[SessionKey, str], asyncio.TimerHandle] = {}
        """The runs of effects that were cut off, and go on."""
        self.methods: dict[str, Callable[..., Json]] = {
            "attempt.start": self._start,
            "attempt.direct": self._direct,
            "attempt.changed": self._changed,
            "attempt.forget": lambda key: self._runner.forget(SessionKey(*key)),
            "attempt.stack": lambda key: self._runner.stack_of(SessionKey(*key)),
            "input.check": self._check_input,
            "worker.drain": lambda seconds: self._runner.drain(seconds),
        }
        """What the host may ask. A method that returns a coroutine has it run on the loop."""
        self.on_start: Callable[[AttemptSpec, str], None] | None = None
        """Is given the `traceparent` of an attempt that has one."""
        self.on_tick: Callable[[], object] = lambda: None

    def serve(self, runner: Runner) -> None:
        self._runner, runner.threads.on_abandoned, runner.in_worker = runner, self._abandon, True
        threading.Thread(target=self._report_status, name="tenure-status", daemon=True).start()

    # ---- To the host ----

    def send(
        self, sender: AttemptId, messages: Sequence[Message], reply: Done | None = None
    ) -> None:
        last: Any = messages[-1]
        params = {"attempt": sender, "messages": [*map(wire.pack_message, messages)]}
        if threading.get_ident() == self._thread:
            self._loop_moved = True
        if type(last) is EditText and time.monotonic() - self._flushed_at < _TEXT_SECONDS:
            self._link.queue("attempt.send", params)
            if not self._text_waits:
                self._text_waits = True
                self._bridge.call(self._loop.call_later, _TEXT_SECONDS, self._flush_text)
            return
        self._link.send("attempt.send", params, reply and partial(_replied, type(last), reply))
        if type(last) is c.EffectEnded:
            self._flush()  # If another turn crashed this process first, a person would be asked.
            if last.how == "uncertain" and last.outcome.get("running"):
                self._cut[sender.key, last.run] = self._stuck_later(sender, last.run)
        elif type(last) is RunEnded and (timer := self._cut.pop((sender.key, last.run), None)):
            timer.cancel()
        elif time.monotonic() - self._flushed_at > _BATCH_SECONDS:
            self._flush()

    def lease_holds(self, lease: int) -> bool:
        return False  # Only the host knows.

    def _flush_text(self) -> None:
        self._text_waits = False
        self._flush()

    def _flush(self) -> None:
        self._flushed_at = time.monotonic()
        self._link.flush()

    def _report_status(self) -> None:
        """It counts ticks and not time, so that a pause of the whole machine blocks no loop."""
        blocked, cpu, process = 0.0, time.process_time(), psutil.Process()
        while True:
            moved, self._loop_moved = self._loop_moved, False
            blocked = 0.0 if moved else blocked + TICK
            busy, cpu = time.process_time() - cpu > TICK / 3, time.process_time()
            memory = process.memory_info().rss
            status = {"blocked": blocked, "busy": busy, "cpu": cpu, "memory": memory}
            self._link.send("worker.status", status)
            self.on_tick()
            self._link.flush()
            self._bridge.call(setattr, self, "_loop_moved", True)
            time.sleep(TICK)

    # ---- From the host, on the thread that reads the link ----

    def take(self, frame: Any) -> None:
        if not frame.method:
            return self._link.settle(frame)
        if (method := self.methods.get(frame.method)) is None:
            refusal = UnsupportedCapability(f"The worker has no method {frame.method!r}.")
            return None if frame.id is None else self._link.answer(frame.id, None, refusal)
        answer = method(**frame.params)
        if frame.id is None:
            return None
        if asyncio.iscoroutine(answer):
            return self._bridge.call(self._run, self._answer_later(frame.id, answer))
        self._link.answer(frame.id, answer)
        return self._link.flush()

    def _start(self, spec: Payload, lease: int | None, traceparent: str | None = None) -> None:
        started = wire.unpack_spec(spec)
        if traceparent and self.on_start:
            self.on_start(started, traceparent)
        self._runner.start(started, lease)

    def _direct(self, key: Json, directive: Payload) -> None:
        session, told = SessionKey(*key), wire.unpack_directive(directive)
        self._runner.direct(session, told)
        if told.verb == "fence":
            attempt = self._runner.attempt_of(session)
            self._bridge.call(self._run, self._report_gone(attempt, bool(told.cancelled)))

    def _changed(self, key: Json, call: Payload) -> None:
        self._runner.changed(SessionKey(*key), wire.unpack_call(call))

    # ---- On the loop ----

    async def _check_input(self, agent: str, content: Json) -> str | None:
        self._runner.check_input(agent, content, reply := Reply())
        misfit: str | None = await reply.future
        return misfit

    def _run(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := self._loop.create_task(work, context=Context()))
        task.add_done_callback(self._tasks.discard)

    async def _answer_later(self, id: int, answer: Coroutine[Any, Any, Json]) -> None:
        self._link.answer(id, await answer)

    async def _report_gone(self, attempt: Attempt, time_is_up: bool) -> None:
        """Says when a fenced attempt's code has stopped.

        Once its time is up, its effects count too, and it is the host that keeps the deadline.
        """
        sender = attempt.channel.sender
        overdue = None if time_is_up else self._stuck_later(sender)
        if attempt.task:
            await asyncio.wait([attempt.task])
        while left := [
            *self._abandoned.get(sender, ()),
            *(attempt.threads if time_is_up else ()),
            *(run.task for run in self._runner.runs if time_is_up and run.sender == sender),
        ]:
            await asyncio.wait(left)
        if overdue:
            overdue.cancel()
        self._link.send("attempt.gone", {"attempt": sender})

    def _abandon(self, spec: AttemptSpec, thread: asyncio.Future[Any]) -> None:
        """A thread that was cancelled has `cancel_timeout` in which to end."""

        def forget(_: object = None) -> None:
            timer.cancel()
            self._abandoned.get(sender, set()).discard(thread)
            if not self._abandoned.get(sender):
                self._abandoned.pop(sender, None)

        sender = AttemptId(spec.key, spec.root, spec.turn, spec.attempt)
        self._abandoned.setdefault(sender, set()).add(thread)
        timer = self._stuck_later(sender, then=forget)
        thread.add_done_callback(forget, context=Context())

    def _stuck_later(
        self, sender: AttemptId, run: str | None = None, then: Callable[[], object] = dict
    ) -> asyncio.TimerHandle:
        def stuck() -> None:
            then()
            self._link.send("attempt.stuck", {"attempt": sender, "run": run})

        return Context().run(self._loop.call_later, self._runner.cancel_timeout, stuck)


def _replied(kind: type, reply: Done, packed: Json, error: BaseException | None) -> None:
    reply(wire.unpack_reply(kind, packed), error)
