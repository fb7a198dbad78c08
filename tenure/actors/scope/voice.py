"""An attempt's hand on its turn's transcript. A turn that says nothing has none."""

from __future__ import annotations

from functools import reduce
from operator import getitem

from tenure.actors.feed import Feed
from tenure.actors.live import Phase, Transcript
from tenure.actors.scope.frames import Frame
from tenure.kernel.change import Plan
from tenure.kernel.events import Json, Payload
from tenure.kernel.model import Call
from tenure.values.data import parts_of


class Voice:
    """Any thread may use it, since a sync step emits from its own."""

    def __init__(self, feed: Feed, plan: Plan) -> None:
        self._feed, self._plan = feed, plan
        self._input_ids = tuple(plan.input_ids)
        self.transcript: Transcript | None = None

    def begin(self) -> None:
        with self._feed.lock:
            self.transcript = self._feed.transcript(self._plan.key, self._turn)
            if self.transcript:
                self.transcript.mirrored = False
                self.transcript.replay()

    def emit(self, frame: Frame, text: str) -> None:
        with self._feed.lock:
            if not frame.attempt.stopping and not frame.over:
                self._open().emit(frame.path, text)

    def phase(self, name: str, progress: float | None) -> None:
        with self._feed.lock:
            transcript = self._open()
            transcript.phase = Phase(name, progress, transcript.input_ids)
            self._feed.say(self._plan.key, transcript.phase)

    def keep(self) -> None:
        with self._feed.lock:
            self._open().kept = True

    def steered(self, input_ids: list[str]) -> None:
        """These inputs now share the turn, and its text."""
        self._input_ids = tuple(dict.fromkeys([*self._input_ids, *input_ids]))

    def rerun(self, frame: Frame) -> None:
        if self.transcript:
            with self._feed.lock:
                self.transcript.rerun(frame.id)

    def reuse(self, frame: Frame, call: Call) -> None:
        """A step whose result holds what it emitted can say it again even after a crash."""
        outcome = call.outcome
        echo = reduce(getitem, outcome["echo"], outcome["value"]) if "echo" in outcome else ""
        if self.transcript or echo:
            with self._feed.lock:
                self._open().reuse(frame.path, echo)

    def echo(self, frame: Frame, value: Json) -> Payload:
        """Notes where in a step's result the text that it emitted is, if it is there."""
        with self._feed.lock:
            said = self.transcript and self.transcript.said_by(frame.id)
        paths = (path for path, part in parts_of(value) if part == said) if said else iter(())
        return next(({"echo": list(path)} for path in paths), {})

    @property
    def _turn(self) -> str:
        return f"{self._plan.root}/{self._plan.turn}"

    def _open(self) -> Transcript:
        if self.transcript is None:
            key = self._plan.key
            self.transcript = self._feed.open_transcript(key, self._turn, self._input_ids)
        return self.transcript
