"""Publish and subscribe within one process, for committed events and for the text of turns.

Any thread may use it. It is only a short cut: a listener that falls behind, or is invalidated,
finds every event in the store.
"""

from __future__ import annotations

import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import TypeAlias

from tenure.actors.transcript import Delta, Phase, TextChunk, Transcript
from tenure.kernel import events as e
from tenure.kernel import views
from tenure.kernel.events import Event, SessionKey
from tenure.ports.runtime import Done

Notification: TypeAlias = Event | Delta | Phase

QUEUE_MAX = 512
"""How many notifications a listener may have waiting."""
EVENT_BYTES_MAX = 512 * 1024
TRANSCRIPTS_MAX = 20_000
KEPT_TEXT_MAX = 1024 * 1024

_LONG_TEXT = 256 * 1024
_OF_INPUTS = frozenset(
    {e.InputAdmitted.TYPE, e.InputPromoted.TYPE, e.InputDropped.TYPE, e.TurnEnded.TYPE}
)


class Listener:
    """A bounded queue of one session's notifications, which calls `wake` when it gets some.

    With `live` it gets text and phases as well as events. With `input_id` it gets no events, and
    only what that input's turn says.
    """

    def __init__(
        self, wake: Callable[[], None], *, live: bool, input_id: str | None = None
    ) -> None:
        self._wake, self.live, self.input_id = wake, live, input_id
        self._queue: deque[Notification] = deque()
        self._event_bytes = 0
        self.behind = False
        """It has missed events, which the store has."""

    def take(self) -> tuple[deque[Notification], bool]:
        """Empties the queue, and says whether it was `behind`. Call with the hub's lock held."""
        taken = self._queue, self.behind
        self._queue, self._event_bytes, self.behind = deque(), 0, False
        return taken

    def put(self, notification: Notification) -> None:
        if not self._queue:
            self._wake()
        self._queue.append(notification)
        if len(self._queue) > QUEUE_MAX:
            self._squeeze()

    def put_events(self, events: Sequence[Event], size: int) -> None:
        """Queues a commit's events. If too many bytes wait, the listener must read the store."""
        if self.behind:
            return
        if self._event_bytes and self._event_bytes + size > EVENT_BYTES_MAX:
            self._squeeze()
            return
        self._event_bytes += size
        for event in events:
            self.put(event)

    def invalidate(self) -> None:
        self.behind = True
        self._wake()

    def _squeeze(self) -> None:
        """Drops the events, and keeps the latest turn's text as a few long deltas."""
        said = [each for each in self._queue if isinstance(each, Delta)]
        deltas = deque(each for each in said if each.input_ids[0] == said[-1].input_ids[0])
        self._queue.clear()
        self.behind = True
        if not any(delta.discard for delta in islice(deltas, 1, None)):
            # Copying all the text each time would take quadratic time.
            while deltas and len(deltas[0]) >= _LONG_TEXT:
                self._queue.append(deltas.popleft())
        pieces: list[str] = []
        discard = 0
        for delta in deltas:
            if delta.discard:
                text = "".join(pieces)
                discard += max(0, delta.discard - len(text))
                pieces = [text[: -delta.discard]]
            pieces.append(delta)
        if deltas:
            self._queue.append(Delta("".join(pieces), discard, deltas[-1].input_ids))


class Hub:
    """Holds each session's listeners, the callers who wait for results, and live transcripts."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._on_commit: list[Callable[[SessionKey, Sequence[Event]], None]] = []
        self._on_release: list[Callable[[SessionKey], None]] = []
        self._on_gap: list[Callable[[SessionKey], None]] = []
        self._on_follow: list[Callable[[SessionKey], None]] = []
        self._on_text: list[Callable[[SessionKey, TextChunk | Phase], None]] = []
        self._listeners: dict[SessionKey, dict[Listener, None]] = {}
        self._waiters: dict[SessionKey, dict[str, list[Done]]] = {}
        self._unfinished: dict[SessionKey, set[str]] = {}
        """The inputs that this host has admitted, and that have no result yet."""
        self._transcripts: OrderedDict[SessionKey, Transcript] = OrderedDict()

    # ---- For observers of all sessions, who must be quick ----

    def observe_commits(
        self,
        on_commit: Callable[[SessionKey, Sequence[Event]], None],
        on_release: Callable[[SessionKey], None] | None = None,
    ) -> None:
        """On the scheduler, tells of each commit here, and of each session that leaves memory."""
        self._on_commit.append(on_commit)
        if on_release:
            self._on_release.append(on_release)

    def observe_for_peers(
        self,
        on_follow: Callable[[SessionKey], None],
        on_text: Callable[[SessionKey, TextChunk | Phase], None],
        on_gap: Callable[[SessionKey], None],
    ) -> None:
        """Tells when someone here starts to follow a session, when a turn that runs here emits,
        and when a session's log may have changed in a way that no published event shows."""
        self._on_follow.append(on_follow)
        self._on_text.append(on_text)
        self._on_gap.append(on_gap)

    # ---- For sessions and turns ----

    def publish(self, key: SessionKey, events: Sequence[Event], size: int) -> None:
        """Passes on events that this host has committed. They weigh about `size` bytes."""
        with self.lock:
            for event in events:
                if event.type in _OF_INPUTS:
                    self._track(key, event)
            if key in self._listeners:
                self._pass_on(key, events, size)
        for observer in self._on_commit:
            observer(key, events)

    def relay(self, key: SessionKey, events: Sequence[Event], size: int) -> None:
        """Passes on another host's events.

        They can overtake each other, so they never prove an input unfinished.
        """
        with self.lock:
            for event in events:
                if event.type in _OF_INPUTS and event.type != e.InputAdmitted.TYPE:
                    self._track(key, event)
            self._pass_on(key, events, size)

    def invalidate(self, key: SessionKey) -> None:
        """Sends a session's followers to the store, which may have what was never published."""
        with self.lock:
            self._unfinished.pop(key, None)
            for listener in self._listeners.get(key, ()):
                listener.invalidate()
            for waiters in self._waiters.pop(key, {}).values():
                for done in waiters:
                    done(None, None)

    def report_gap(self, key: SessionKey, *, cleared: bool) -> None:
        """A write was turned down, or has `cleared` a log, so published events do not tell all."""
        if cleared:
            with self.lock:
                self._transcripts.pop(key, None)
            self.release(key)
            self.invalidate(key)
        for observer in self._on_gap:
            observer(key)

    def followed(self) -> list[SessionKey]:
        """The sessions that someone here listens to, or awaits a result of."""
        with self.lock:
            return list(dict.fromkeys([*self._listeners, *self._waiters]))

    def release(self, key: SessionKey) -> None:
        """The session has left memory, so another host may finish its inputs."""
        with self.lock:
            self._unfinished.pop(key, None)
        for observer in self._on_release:
            observer(key)

    def park(self, key: SessionKey) -> None:
        """Drops the text of a turn that has left memory, once no one is listening to it."""
        with self.lock:
            if transcript := self._transcripts.get(key):
                transcript.parked = True
                self._drop_parked(key)

    def _drop_parked(self, key: SessionKey) -> None:
        transcript = self._transcripts.get(key)
        listeners = self._listeners.get(key, ())
        if transcript and transcript.parked and not any(each.live for each in listeners):
            del self._transcripts[key]

    def transcript(self, key: SessionKey, turn: str) -> Transcript | None:
        """Call with the lock held, and use the transcript only while it is."""
        found = self._transcripts.get(key)
        return found if found and found.turn == turn else None

    def open_transcript(self, key: SessionKey, turn: str, input_ids: tuple[str, ...]) -> Transcript:
        publish = partial(self.publish_live, key)
        transcript = self._transcripts[key] = Transcript(turn, input_ids, publish)
        if len(self._transcripts) > TRANSCRIPTS_MAX:
            self._transcripts.popitem(last=False)
        return transcript

    def kept_text(self, key: SessionKey, input_id: str) -> str:
        """What an input's turn has said so far, if it has asked for that to be kept."""
        with self.lock:
            found = self._transcripts.get(key)
            kept = found and found.kept and found.input_ids[0] == input_id
            return found.so_far()[-KEPT_TEXT_MAX:] if found and kept else ""

    def publish_live(self, key: SessionKey, said: Delta | Phase) -> None:
        """Passes a turn's text or phase to its live listeners, here and on other hosts."""
        with self.lock:
            for listener in self._listeners.get(key, ()):
                self._offer(listener, said)
            for observer in self._on_text:
                if (ours := self._transcripts.get(key)) and not ours.mirrored:
                    observer(key, said if isinstance(said, Phase) else ours.chunk_of(said))

    # ---- For other hosts ----

    def text_so_far(self, key: SessionKey) -> TextChunk | None:
        ours = self._transcripts.get(key)
        if ours is None or ours.mirrored:
            return None
        return TextChunk(ours.turn, ours.input_ids, 0, ours.so_far())

    def mirror(self, key: SessionKey, chunk: TextChunk) -> None:
        """Adds to the copy of the text of a turn that runs on another host."""
        with self.lock:
            transcript = self.transcript(key, chunk.turn)
            (transcript or self.open_transcript(key, chunk.turn, chunk.input_ids)).mirror(chunk)

    def forget_mirror(self, key: SessionKey) -> None:
        with self.lock:
            if key in self._transcripts and self._transcripts[key].mirrored:
                del self._transcripts[key]

    # ---- For callers ----

    def listen(self, key: SessionKey, listener: Listener) -> None:
        """Adds a listener. One that joins in mid-turn gets the text so far first."""
        with self.lock:
            self._listeners.setdefault(key, {})[listener] = None
            self._catch_up(key, listener)
        for observer in self._on_follow:
            observer(key)

    def leave(self, key: SessionKey, listener: Listener) -> None:
        with self.lock:
            del self._listeners[key][listener]
            if not self._listeners[key]:
                del self._listeners[key]
            self._drop_parked(key)

    def expect(self, key: SessionKey, input_id: str, done: Done) -> bool:
        """Waits for an input: `done` gets its result, or None if the store must be asked again.

        Returns whether the input is known to be unfinished, which saves asking the store now.
        """
        with self.lock:
            self._waiters.setdefault(key, {}).setdefault(input_id, []).append(done)
            unfinished = input_id in self._unfinished.get(key, ())
        for observer in self._on_follow:
            observer(key)
        return unfinished

    def stop_expecting(self, key: SessionKey, input_id: str, done: Done) -> None:
        with self.lock:
            waiters = self._waiters.get(key, {}).get(input_id, [])
            if done in waiters:
                waiters.remove(done)
                if not waiters:
                    self._pop_waiters(key, input_id)

    def _pass_on(self, key: SessionKey, events: Sequence[Event], size: int) -> None:
        for listener in self._listeners.get(key, ()):
            if listener.input_id is None:
                listener.put_events(events, size)

    def _offer(self, listener: Listener, said: Delta | Phase) -> None:
        if listener.live and (listener.input_id is None or listener.input_id in said.input_ids):
            listener.put(said)

    def _catch_up(self, key: SessionKey, listener: Listener) -> None:
        if transcript := self._transcripts.get(key):
            if text := transcript.so_far():
                self._offer(listener, Delta(text, 0, transcript.input_ids))
            if transcript.phase:
                self._offer(listener, transcript.phase)

    def _track(self, key: SessionKey, event: Event) -> None:
        """Follows an input from its admission to its result."""
        payload = event.payload
        if event.type == e.InputAdmitted.TYPE:
            self._unfinished.setdefault(key, set()).add(payload["input_id"])
        elif event.type == e.InputDropped.TYPE:
            self._finish(key, payload["input_id"], event)
        elif event.type == e.TurnEnded.TYPE:
            transcript = self._transcripts.get(key)
            if transcript and transcript.input_ids[0] == payload["input_ids"][0]:
                transcript.finish()
                del self._transcripts[key]
            for input_id in payload["input_ids"]:
                self._finish(key, input_id, event)
        elif payload.get("steering") and (transcript := self._transcripts.get(key)):
            transcript.input_ids += (payload["input_id"],)
            for listener in self._listeners.get(key, ()):
                if listener.input_id == payload["input_id"]:
                    self._catch_up(key, listener)

    def _finish(self, key: SessionKey, input_id: str, event: Event) -> None:
        if unfinished := self._unfinished.get(key):
            unfinished.discard(input_id)
        for done in self._pop_waiters(key, input_id):
            done(views.result(event), None)

    def _pop_waiters(self, key: SessionKey, input_id: str) -> list[Done]:
        by_input = self._waiters.get(key)
        if by_input is None:
            return []
        waiters = by_input.pop(input_id, [])
        if not by_input:
            del self._waiters[key]
        return waiters
