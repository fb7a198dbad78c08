"""Streams an attempt's text to listeners, and takes it back when a step runs again."""

from __future__ import annotations

from functools import reduce
from operator import getitem

from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Json, Payload
from tenure.kernel.model import Call
from tenure.kernel.transaction import AttemptSpec
from tenure.turn.channel import AttemptChannel
from tenure.turn.frames import BaseCall, Frame
from tenure.turn.port import EditText, SetPhase
from tenure.values.data import append_text, parts_of

TEXT_MAX = 32 * 1024 * 1024


class Emitter:
    """Any thread may use it, since a sync step emits from its own."""

    def __init__(self, channel: AttemptChannel, spec: AttemptSpec) -> None:
        self._send, self._input_ids = channel.send, tuple(spec.input_ids)
        self.in_use = spec.resumed
        """Listeners may have text of this turn."""
        self._size = 0

    def begin(self) -> None:
        if self.in_use:
            self._send(EditText("replay", self._input_ids))

    def emit(self, frame: Frame, text: str) -> None:
        if frame.over:
            return
        if self._size + len(text) > TEXT_MAX:
            raise InvalidArgument(
                f"A turn may emit at most {TEXT_MAX:,} characters.", "Emit less, or end the turn."
            )
        self._said(frame, text)
        self._send(EditText("emit", self._input_ids, frame.path, text))

    def phase(self, name: str, progress: float | None) -> None:
        self._send(SetPhase(self._input_ids, name, progress))

    def keep(self) -> None:
        self._send(EditText("keep", self._input_ids))

    def steered(self, input_ids: list[str]) -> None:
        """These inputs now share the turn, and its text."""
        self._input_ids = tuple(dict.fromkeys([*self._input_ids, *input_ids]))

    def retract(self, frame: Frame) -> None:
        self._send(EditText("retract", self._input_ids, (frame.id,)))

    def forget(self, frame: Frame) -> None:
        self._size -= sum(map(len, frame.said or ()))

    def reuse(self, call: BaseCall, record: Call) -> None:
        """A step whose result holds what it emitted can say it again even after a crash."""
        outcome = record.outcome
        echo = reduce(getitem, outcome.echo, outcome.value) if outcome.echo is not None else ""
        if self.in_use or echo:
            self._said(call.parent, echo)
            self._send(EditText("reuse", self._input_ids, (*call.parent.path, record.id), echo))

    def echo(self, frame: Frame, value: Json) -> Payload:
        """Notes where in a step's result the text that it emitted is, if it is there."""
        said = "".join(frame.said or ())
        paths = (path for path, part in parts_of(value) if part == said) if said else iter(())
        return next(({"echo": list(path)} for path in paths), {})

    def _said(self, frame: Frame, text: str) -> None:
        self.in_use = True
        self._size += len(text)
        while frame.call:
            frame.said = frame.said or []
            append_text(frame.said, text)
            frame = frame.call.parent
