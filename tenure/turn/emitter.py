"""Streams an attempt's text to listeners, and takes it back when a step runs again."""

from __future__ import annotations

from functools import reduce
from operator import getitem

from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Json, Payload
from tenure.kernel.model import STEP, Call
from tenure.kernel.transaction import AttemptSpec
from tenure.turn.channel import AttemptChannel
from tenure.turn.frames import BaseCall, Frame
from tenure.turn.port import EditText, SetPhase
from tenure.values.data import append_text, parts_of

TEXT_MAX = 32 * 1024 * 1024
REASONING_MAX = 256 * 1024


class _Reasoning:
    """A step's reasoning, and how much of it listeners have."""

    def __init__(self) -> None:
        self.text, self.told = "", 0


class Emitter:
    """Any thread may use it, since a sync step emits from its own."""

    def __init__(self, channel: AttemptChannel, spec: AttemptSpec) -> None:
        self._send, self._input_ids = channel.send, tuple(spec.input_ids)
        self.in_use = spec.resumed
        """Listeners may have text of this turn."""
        self._size = 0
        self._reasoning: _Reasoning | None = None
        """That of which listeners lack the end."""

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
        if self._reasoning:
            self._tell(self._reasoning)
        self._said(frame, text)
        self._send(EditText("emit", self._input_ids, frame.path, text))

    def reason(self, frame: Frame, text: str) -> None:
        """A phase holds all the reasoning so far, so long reasoning is sent in larger pieces."""
        if not (frame.call and frame.call.spec.kind == STEP):
            raise InvalidArgument(
                "Reasoning is stored with a step's result, and no step is running here.",
                "Emit it inside the step that asks the model.",
            )
        if not frame.over:
            own = self._reasoning = frame.reasoning = frame.reasoning or _Reasoning()
            own.text += text[: REASONING_MAX - len(own.text)]
            if len(own.text) - own.told > own.told // 64:
                self._tell(own)

    def _tell(self, reasoning: _Reasoning) -> None:
        self._reasoning, reasoning.told = None, len(reasoning.text)
        self._send(SetPhase(self._input_ids, "reasoning", None, reasoning.text))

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
        path = _place_of(said, value) if said else None
        return {} if path is None else {"echo": path}

    def reasoning(self, frame: Frame, value: Json) -> Payload:
        """A step's reasoning for its record, which does not repeat what its result holds."""
        text, self._reasoning = frame.reasoning.text, None
        return {"reasoning": _place_of(text, value) or text}

    def _said(self, frame: Frame, text: str) -> None:
        self.in_use = True
        self._size += len(text)
        while frame.call:
            frame.said = frame.said or []
            append_text(frame.said, text)
            frame = frame.call.parent


def _place_of(text: str, value: Json) -> list[Json] | None:
    return next((list(path) for path, part in parts_of(value) if part == text), None)
