"""Tells listeners in this process what has been committed, and what turns are saying.

Any thread may use it. It is only a short cut: a listener that falls behind, or is nudged, finds
every event in the store.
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

NEWS_MAX = 512
EVENT_BYTES_MAX = 512 * 1024
TRANSCRIPTS_MAX = 20_000
KEPT_TEXT_MAX = 1024 * 1024

_LONG_TEXT = 256 * 1024
_OF_INPUTS = frozenset({e.INPUT_ADMITTED, e.INPUT_PROMOTED, e.INPUT_DROPPED, e.TURN_ENDED})


class Listener:
    """Holds a bounded amount of news. With `input_id`, only what that input's turn says."""

    def __init__(
        self, wake: Callable[[], None], *, live: bool, input_id: str | None = None
    ) -> None:
        self._wake, self.live, self.input_id = wake, live, input_id
        self._news: deque[Notification] = deque()
        self._event_bytes = 0
        self.behind = False
        """It has missed events, which the store has."""

    def take(self) -> tuple[deque[Notification], bool]:
        """Call with the feed's lock held."""
        taken = self._news, self.behind
        self._news, self._event_bytes, self.behind = deque(), 0, False
        return taken

    def hear(self, news: Notification) -> None:
        if not self._news:
            self._wake()
        self._news.append(news)
        if len(self._news) > NEWS_MAX:
            self._squeeze()

    def hear_events(self, events: Sequence[Event], size: int) -> None:
        """A listener that has yet to take the last events gets large ones from the store."""
        if self.behind:
            return
        if self._event_bytes and self._event_bytes + size > EVENT_BYTES_MAX:
            self._squeeze()
            return
        self._event_bytes += size
        for event in events:
            self.hear(event)

    def nudge(self) -> None:
        self.behind = True
        self._wake()

    def _squeeze(self) -> None:
        """Drops the events, and keeps the latest turn's text as a few long deltas."""
        said = [news for news in self._news if isinstance(news, Delta)]
        deltas = deque(each for each in said if each.input_ids[0] == said[-1].input_ids[0])
        self._news.clear()
        self.behind = True
        if not any(delta.discard for delta in islice(deltas, 1, None)):
            # Copying all the text each time would take quadratic time.
            while deltas and len(deltas[0]) >= _LONG_TEXT:
                self._news.append(deltas.popleft())
        pieces: list[str] = []
        discard = 0
        for delta in deltas:
            if delta.discard:
                text = "".join(pieces)
                discard += max(0, delta.discard - len(text))
                pieces = [text[: -delta.discard]]
            pieces.append(delta)
        if deltas:
            self._news.append(Delta("".join(pieces), discard, deltas[-1].input_ids))


class Hub:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.taps: list[Callable[[SessionKey, Sequence[Event]], None]] = []
        """Each gets all that this host commits, on the scheduler, and must be quick."""
        self.on_interest: Callable[[SessionKey], None] | None = None
        self.on_forget: Callable[[SessionKey], None] = lambda key: None
        self.on_live: Callable[[SessionKey, TextChunk | Phase], None] | None = None
        self._listeners: dict[SessionKey, dict[Listener, None]] = {}
        self._waiters: dict[SessionKey, dict[str, list[Done]]] = {}
        self._unfinished: dict[SessionKey, set[str]] = {}
        self._transcripts: OrderedDict[SessionKey, Transcript] = OrderedDict()

    # ---- For sessions and turns ----

    def publish(self, key: SessionKey, events: Sequence[Event], size: int) -> None:
        self.relay(key, events, size, ours=True)
        for tap in self.taps:
            tap(key, events)

    def relay(
        self, key: SessionKey, events: Sequence[Event], size: int, *, ours: bool = False
    ) -> None:
        """Other hosts' events can overtake each other, so they never prove an input unfinished."""
        with self.lock:
            for event in events:
                if event.type in _OF_INPUTS and (ours or event.type != e.INPUT_ADMITTED):
                    self._track(key, event)
            for listener in self._listeners.get(key, ()):
                if listener.input_id is None:
                    listener.hear_events(events, size)

    def nudge(self, key: SessionKey) -> None:
        """Something may have been committed that was never published."""
        with self.lock:
            self._unfinished.pop(key, None)
            for listener in self._listeners.get(key, ()):
                listener.nudge()
            for waiters in self._waiters.pop(key, {}).values():
                for done in waiters:
                    done(None, None)

    def followed(self) -> list[SessionKey]:
        with self.lock:
            return list(dict.fromkeys([*self._listeners, *self._waiters]))

    def forget(self, key: SessionKey, *, text_too: bool = False) -> None:
        with self.lock:
            self._unfinished.pop(key, None)
            if text_too:
                self._transcripts.pop(key, None)
        self.on_forget(key)

    def park(self, key: SessionKey) -> None:
        """Drops the text of a turn that has left memory, once no one is listening to it."""
        with self.lock:
            if transcript := self._transcripts.get(key):
                transcript.parked = True
                self._drop_parked(key)

    def _drop_parked(self, key: SessionKey) -> None:
        transcript = self._transcripts.get(key)
        if (
            transcript
            and transcript.parked
            and not any(v.live for v in self._listeners.get(key, ()))
        ):
            del self._transcripts[key]

    def transcript(self, key: SessionKey, turn: str) -> Transcript | None:
        """Call with the lock held, and use the transcript only while it is."""
        found = self._transcripts.get(key)
        return found if found and found.turn == turn else None

    def open_transcript(self, key: SessionKey, turn: str, input_ids: tuple[str, ...]) -> Transcript:
        transcript = self._transcripts[key] = Transcript(turn, input_ids, partial(self.say, key))
        if len(self._transcripts) > TRANSCRIPTS_MAX:
            self._transcripts.popitem(last=False)
        return transcript

    def kept_text(self, key: SessionKey, input_id: str) -> str:
        with self.lock:
            found = self._transcripts.get(key)
            kept = found and found.kept and found.input_ids[0] == input_id
            return found.so_far()[-KEPT_TEXT_MAX:] if found and kept else ""

    def say(self, key: SessionKey, news: Delta | Phase) -> None:
        with self.lock:
            for listener in self._listeners.get(key, ()):
                self._offer(listener, news)
            if self.on_live and (ours := self._transcripts.get(key)) and not ours.mirrored:
                if isinstance(news, Phase):
                    self.on_live(key, news)
                else:
                    offset = ours.told - len(news)
                    self.on_live(key, TextChunk(ours.turn, ours.input_ids, offset, news.text))

    # ---- For other hosts ----

    def words_so_far(self, key: SessionKey) -> TextChunk | None:
        ours = self._transcripts.get(key)
        if ours is None or ours.mirrored:
            return None
        return TextChunk(ours.turn, ours.input_ids, 0, ours.so_far())

    def mirror(self, key: SessionKey, words: TextChunk) -> None:
        with self.lock:
            transcript = self.transcript(key, words.turn)
            (transcript or self.open_transcript(key, words.turn, words.input_ids)).mirror(words)

    def forget_mirror(self, key: SessionKey) -> None:
        with self.lock:
            if key in self._transcripts and self._transcripts[key].mirrored:
                del self._transcripts[key]

    # ---- For callers ----

    def listen(self, key: SessionKey, listener: Listener) -> None:
        """A listener that joins in mid-turn hears the text so far first."""
        with self.lock:
            self._listeners.setdefault(key, {})[listener] = None
            self._catch_up(key, listener)
        if self.on_interest:
            self.on_interest(key)

    def leave(self, key: SessionKey, listener: Listener) -> None:
        with self.lock:
            del self._listeners[key][listener]
            if not self._listeners[key]:
                del self._listeners[key]
            self._drop_parked(key)

    def expect(self, key: SessionKey, input_id: str, done: Done) -> bool:
        """`done` gets the input's result, or None if the store must be asked again.

        Returns whether the input is known to be unfinished, which saves asking the store now.
        """
        with self.lock:
            self._waiters.setdefault(key, {}).setdefault(input_id, []).append(done)
            unfinished = input_id in self._unfinished.get(key, ())
        if self.on_interest:
            self.on_interest(key)
        return unfinished

    def stop_expecting(self, key: SessionKey, input_id: str, done: Done) -> None:
        with self.lock:
            waiters = self._waiters.get(key, {}).get(input_id, [])
            if done in waiters:
                waiters.remove(done)
                if not waiters:
                    self._pop_waiters(key, input_id)

    def _offer(self, listener: Listener, news: Delta | Phase) -> None:
        if listener.live and (listener.input_id is None or listener.input_id in news.input_ids):
            listener.hear(news)

    def _catch_up(self, key: SessionKey, listener: Listener) -> None:
        if transcript := self._transcripts.get(key):
            if text := transcript.so_far():
                self._offer(listener, Delta(text, 0, transcript.input_ids))
            if transcript.phase:
                self._offer(listener, transcript.phase)

    def _track(self, key: SessionKey, event: Event) -> None:
        payload = event.payload
        if event.type == e.INPUT_ADMITTED:
            self._unfinished.setdefault(key, set()).add(payload["input_id"])
        elif event.type == e.INPUT_DROPPED:
            self._finish(key, payload["input_id"], event)
        elif event.type == e.TURN_ENDED:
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
