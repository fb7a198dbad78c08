"""Lets a listener on one host follow a session that runs on another.

A host tells every other which sessions it watches, and each sends it their events and text. When
some may have been missed, the listeners are told so, and read the events from the store.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from pydantic_core import to_json

from tenure.actors.hub import Hub
from tenure.actors.transcript import Phase, TextChunk
from tenure.cluster.channel import ReliableChannel
from tenure.cluster.membership import Membership
from tenure.cluster.wire import unpack_event
from tenure.kernel.events import Event, Json, SessionKey
from tenure.ports.runtime import Scheduler

_LOOKS_UNWATCHED = 20
"""A watch outlasts its listener by this many reads of the leases, since another often follows."""


class RemoteSubscriptions:
    """Who watches which session, in both directions. Like the listeners, it outlives actors."""

    def __init__(
        self, scheduler: Scheduler, hub: Hub, channel: ReliableChannel, membership: Membership
    ) -> None:
        self._scheduler, self._hub = scheduler, hub
        self._channel, self._membership = channel, membership
        self._watched: dict[SessionKey, int] = {}
        self._watchers: dict[SessionKey, dict[str, None]] = {}
        hub.observe_commits(self._committed)
        hub.observe_for_peers(self._followed, self._emitted, self._report_gap)

    def greet(self, host: str) -> None:
        """Tells a host that is new, or that has missed messages, what this one watches."""
        self._watched = dict.fromkeys(self._hub.followed(), 0) | self._watched
        if self._watched:
            self._channel.send(host, ["watch", list(self._watched)])

    def lose(self, host: str) -> None:
        """Forgets a host's watches. Listeners read the store, for events that it never sent."""
        for key in list(self._watchers):
            self._unwatch(host, key)
        for key in self._hub.followed():
            self._hub.invalidate(key)

    def sweep(self) -> None:
        """Ends the watches that have had no listener for a while."""
        followed = set(self._hub.followed()) if self._watched else set()
        self._watched = {key: 0 if key in followed else n + 1 for key, n in self._watched.items()}
        if idle := [key for key, looks in self._watched.items() if looks > _LOOKS_UNWATCHED]:
            for key in idle:
                del self._watched[key]
                self._hub.forget_mirror(key)
            self._tell(self._membership.others, ["unwatch", idle])

    def _report_gap(self, key: SessionKey) -> None:
        self._tell(self._watchers.get(key, ()), ["invalidate", [key]])

    def receive(self, host: str, kind: str, *parts: Json) -> None:
        if kind == "events":
            events = [unpack_event(each) for each in parts[1]]
            self._hub.relay(SessionKey(*parts[0]), events, len(to_json(parts[1])))
        elif kind == "text":
            turn, input_ids, offset, text = parts[1]
            if (key := SessionKey(*parts[0])) in self._watched:
                self._hub.mirror(key, TextChunk(turn, tuple(input_ids), offset, text))
        elif kind == "phase":
            phase = parts[1] | {"input_ids": tuple(parts[1]["input_ids"])}
            self._hub.publish_live(SessionKey(*parts[0]), Phase(**phase))
        elif kind == "watch":
            self._watch(host, [SessionKey(*key) for key in parts[0]])
        else:
            for key in map(SessionKey._make, parts[0]):
                self._unwatch(host, key) if kind == "unwatch" else self._hub.invalidate(key)

    def _followed(self, key: SessionKey) -> None:
        if self._membership.others and self._watched.get(key) != 0:
            self._scheduler.soon(self._start_watching, key)

    def _start_watching(self, key: SessionKey) -> None:
        if key not in self._watched:
            self._tell(self._membership.others, ["watch", [key]])
        self._watched[key] = 0

    def _watch(self, host: str, keys: list[SessionKey]) -> None:
        with self._hub.lock:
            for key in keys:
                self._watchers.setdefault(key, {})[host] = None
                if chunk := self._hub.text_so_far(key):
                    self._channel.send(host, ["text", key, chunk])
        self._channel.send(host, ["invalidate", keys])

    def _unwatch(self, host: str, key: SessionKey) -> None:
        watchers = self._watchers.get(key, {})
        watchers.pop(host, None)
        if not watchers:
            self._watchers.pop(key, None)

    def _committed(self, key: SessionKey, events: Sequence[Event]) -> None:
        if key in self._watchers:
            self._tell(self._watchers[key], ["events", key, events])

    def _emitted(self, key: SessionKey, update: TextChunk | Phase) -> None:
        if key in self._watchers:
            item: Json = ["text", key, update]
            if isinstance(update, Phase):  # An older release knows no `reasoning`.
                item = ["phase", key, {k: v for k, v in vars(update).items() if v != ""}]
            self._scheduler.soon(lambda: self._tell(self._watchers.get(key, ()), item))

    def _tell(self, hosts: Iterable[str], item: Json) -> None:
        for host in list(hosts):
            self._channel.send(host, item)
