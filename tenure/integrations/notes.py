"""Writes the notes that record how a running turn's messages change. `transcript` reads them."""

from __future__ import annotations

from collections.abc import Callable

from msgspec import UNSET
from pydantic_core import to_json

from tenure.integrations.content import encodings_of
from tenure.integrations.history import History
from tenure.integrations.message_edits import (
    KEEP_ALL,
    edited,
    edits_between,
    fingerprint,
    is_new,
    keeps_start,
)
from tenure.integrations.stops import plain
from tenure.integrations.transcript import NOTE, edits_of
from tenure.kernel.events import Json, Payload
from tenure.kernel.identity import digest
from tenure.turn.attempt import Attempt
from tenure.turn.calls import detached
from tenure.values.data import Path, copy_of

_WORTH_A_COPY = 96


class MessageLog:
    """The messages of a running turn, as its notes have them.

    A note is a detached step, so it costs no commit. A replay writes none until it has got further
    than the last one on record, and then goes on from what those left. Each run of an
    agent in the turn has a `series` of notes of its own.
    """

    def __init__(self, attempt: Attempt, series: str, history: History) -> None:
        self._attempt, self._series, self.messages = attempt, series, list(history.messages)
        self._has_past, self._first_turn = bool(self.messages), history.first_turn
        self._preface, self._lead = history.preface, 0
        """The message that stands for earlier turns, and how many messages end with it."""
        self.inputs = 0
        """How many of the turn's inputs the model has been given."""
        self.is_off_the_record = False
        """A model has been asked anew, so the notes on record are behind this attempt."""
        self._sources: dict[str, Json] = {}
        self._places: dict[bytes, tuple[str, Path]] = {}
        notes = detached.steps_on_record(attempt, NOTE)
        self._on_record = [note for note in notes if detached.is_in(series, note)]
        self._is_followed = bool(self._on_record) and self._on_record[-1] is not notes[-1]
        """A later run's notes are on record, and they build on these."""
        self._unwritten: Callable[[], list[Json]] | None = None
        self._unsent: Payload | None = None
        self._heard = 0

    def on_input(self, content: Json) -> None:
        self.inputs += 1
        for value in (content, *encodings_of(content)):
            self.on_record(value)

    def on_record(self, value: Json) -> None:
        """Lets later notes copy from a value that the turn has recorded."""
        source = digest(value)
        self._sources[source] = value = copy_of(value)
        self._add_places(value, source, ())

    def _add_places(self, part: Json, source: str, path: Path) -> None:
        if not isinstance(part, dict | list | str) or len(text := to_json(part)) < _WORTH_A_COPY:
            return
        self._places.setdefault(text, (source, path))
        if not isinstance(part, str):
            for step, each in part.items() if isinstance(part, dict) else enumerate(part):
                self._add_places(each, source, (*path, step))

    def write(self, messages: Callable[[], list[Json]]) -> None:
        """Records the messages as they stand, unless the record has them already."""
        self._unwritten = messages
        if (
            not self._on_record
            or self.is_off_the_record
            or self._attempt.delivery.order.reached > (self._on_record[-1].seq,)
        ):
            self._flush()

    def latest(self) -> list[Json]:
        """The messages as they were last given, although a replay may have written no note."""
        return self._unwritten() if self._unwritten else self.messages

    def finish(self) -> None:
        """Writes the last note that a replay has passed over, if the messages differ after all."""
        if not self._is_followed:
            self._flush()

    def _flush(self) -> None:
        messages, self._unwritten = self._unwritten, None
        if messages is None:
            return
        if self._on_record:
            self._catch_up()
        note = self.note(messages())
        if self._attempt.stopping:
            self._unsent = note
        elif note["edits"] != [KEEP_ALL] or self._heard != self.inputs:
            self.apply(copy_of(detached.step(self._attempt, NOTE, self._series, note)))

    def take_unsent(self) -> Payload | None:
        """A note made after a Stop, unless the turn is over and later ones build on its notes."""
        note, self._unsent, attempt = self._unsent, None, self._attempt
        is_due = note and attempt.cancelling and attempt.env.now() < attempt.deadline
        return note if is_due else None

    def _catch_up(self) -> None:
        """Applies the notes on record. They may copy from calls that this code has not made."""
        wanted = {each[1] for note in self._on_record for each in note.outcome.value["copies"]}
        if not wanted <= self._sources.keys():
            for call in self._attempt.record.calls.values():
                if call.outcome.value is not UNSET and not call.spec.detached:
                    values = [plain(call.outcome.value)]
                    for content in call.outcome.value if call.outcome.input_ids else ():
                        values += (content, *encodings_of(content))
                    self._sources |= {digest(value): value for value in values}
        notes, self._on_record = self._on_record, []
        for note in notes:
            self.apply(copy_of(note.outcome.value))

    def note(self, messages: list[Json]) -> Payload:
        """The note that turns the present messages into `messages`."""
        copies: list[Json] = []
        edits = edits_between(self.messages, messages, has_input=self.inputs > self._heard)
        about = {} if edits[:1] == [KEEP_ALL] else self._placed(edits)
        edits = self._without_copies(edits, (), copies)
        return {"edits": edits, "copies": copies, "heard": self.inputs} | about

    def _placed(self, edits: list[Payload]) -> Payload:
        """Fits edits of old messages for a history that begins elsewhere than this one does."""
        size = len(self.messages)
        if not (self._has_past or keeps_start(edits)):  # What it has not read is not its to drop.
            edits.insert(0, {"keep": [None, size]})
        if self._preface and self._preface[0] in self.messages:
            self._lead = self.messages.index(self._preface[0]) + 1
        for edit in edits:
            if "for" in edit and size - edit["for"][0] < self._lead:
                edit["preface"] = True
            if "for" in edit and not is_new(edit):
                start, stop = edit["for"]
                edit["was"] = list(map(fingerprint, self.messages[size - start : size - stop]))
        return {"from": self._first_turn}

    def apply(self, note: Payload) -> None:
        self.messages = edited(self.messages, edits_of(note, self._sources))
        self._heard = note["heard"]

    def _without_copies(self, part: Json, path: Path, copies: list[Json]) -> Json:
        if not isinstance(part, dict | list | str) or len(text := to_json(part)) < _WORTH_A_COPY:
            return part
        if place := self._places.get(text):
            return copies.append([list(path), place[0], list(place[1])])
        if isinstance(part, dict):
            return {
                key: self._without_copies(each, (*path, key), copies) for key, each in part.items()
            }
        if isinstance(part, list):
            return [self._without_copies(each, (*path, at), copies) for at, each in enumerate(part)]
        return part
