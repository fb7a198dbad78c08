"""Finds the sessions that come from another: its sub-agents and its forks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import takewhile

from tenure.journal import codec, loading
from tenure.kernel import events as e
from tenure.kernel.errors import Damaged
from tenure.kernel.events import SessionKey
from tenure.kernel.rules.children import child_prefix, parent_by_id
from tenure.ports.blobs import Blobs
from tenure.ports.store import EventLog


def keys_under(store: EventLog, tenant: str, prefix: str = "") -> Iterator[SessionKey]:
    """A tenant's sessions whose ids go on from `prefix`, in order."""
    keys = loading.keys_after(store, SessionKey(tenant, prefix))
    return takewhile(lambda key: key.tenant == tenant and key.id.startswith(prefix), keys)


def orphans(store: EventLog, blobs: Blobs, key: SessionKey) -> list[SessionKey]:
    """The sub-agents that a deleted session has left, at any depth, even below one that is gone.

    If its id is in use again, the new session's sub-agents are left out.
    """
    children, found = defaultdict(list), set()
    for each in keys_under(store, key.tenant, child_prefix(key.id)):
        if parent := _parent(store, blobs, each):
            children[parent].append(each.id)
            found.add(each.id)
    if key.id in children:  # The log is read last, since a parent commits before its child exists.
        current = _message_targets(store, blobs, key)
        children[key.id] = [id for id in children[key.id] if id not in current]
    gone = [
        id
        for id in children.keys() - found
        if parent_by_id(id) and not store.head(key._replace(id=id)).last_seq
    ]
    return [key._replace(id=id) for id in _descendants(children, {key.id, *gone})]


def forks(store: EventLog, blobs: Blobs, key: SessionKey) -> list[str]:
    """The forks of a session or of its sub-agents, and theirs. It reads all of the tenant."""
    children, copies = defaultdict(list), defaultdict(list)
    for each in keys_under(store, key.tenant):
        created = _created_with(store, blobs, each)
        if created and created.parent:
            children[created.parent].append(each.id)
        elif created and created.forked_from:
            copies[created.forked_from].append(each.id)
    return sorted(_descendants(copies, {key.id, *_descendants(children, {key.id})}))


def _descendants(offspring: Mapping[str, list[str]], roots: set[str]) -> list[str]:
    """All that descend from the roots. Ids can be used again, so the graph may have a cycle."""
    found, seen = list[str](), set(roots)
    while roots := {id for root in roots for id in offspring.get(root, ())} - seen:
        found += roots
        seen |= roots
    return found


def _parent(store: EventLog, blobs: Blobs, key: SessionKey) -> str | None:
    """A sub-agent's parent. If the start of its log is damaged, that is read from its id."""
    with suppress(Damaged):
        if created := _created_with(store, blobs, key):
            return created.parent
    return parent_by_id(key.id)


def _created_with(store: EventLog, blobs: Blobs, key: SessionKey) -> e.SessionCreated | None:
    """What a session was made with. If its first event is damaged, its checkpoint may say."""
    with suppress(Damaged):
        first = loading.first_event(store, blobs, key)
        if first and first.type == e.SessionCreated.TYPE:
            return e.SessionCreated.from_json(first.payload)
        if first and first.type == e.SessionSnapshot.TYPE and first.payload["session"]["about"]:
            return e.SessionCreated.from_json(first.payload["session"]["about"])
    session = loading.load(store, blobs, key).session
    return session.created if session.exists else None


def _message_targets(store: EventLog, blobs: Blobs, key: SessionKey) -> set[str]:
    """The ids of the sessions that this one has posted messages to."""
    log = loading.stored_events(store, key, 0, store.head(key).last_seq)
    posted = (stored for stored in log if stored.type == e.LetterPosted.TYPE)
    return {codec.read(key, stored, blobs).payload["to"] for stored in posted}
