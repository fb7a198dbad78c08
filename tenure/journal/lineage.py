"""Finds the sessions that come from another: its sub-agents and its forks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from tenure.journal import codec, loading
from tenure.kernel import events as e
from tenure.kernel.errors import Damaged
from tenure.kernel.events import Payload, SessionKey
from tenure.kernel.family import child_prefix
from tenure.ports.blobs import Blobs
from tenure.ports.store import Store


def keys_under(store: Store, tenant: str, prefix: str = "") -> Iterator[SessionKey]:
    """A tenant's sessions whose ids go on from `prefix`, in order."""
    after = SessionKey(tenant, prefix)
    while page := store.keys(after, loading.PAGE):
        for after in page:
            if after.tenant != tenant or not after.id.startswith(prefix):
                return
            yield after


def orphans(store: Store, blobs: Blobs, key: SessionKey, gone: Collection[str]) -> list[list[str]]:
    """The sub-agents that a deleted session has left, and those `gone` with it, by generation.

    If its id is in use again, the new session's sub-agents are left out.
    """
    children = defaultdict(list)
    for each in keys_under(store, key.tenant, child_prefix(key.id)):
        children[_about(store, blobs, each).get("parent")].append(each.id)
    if children[key.id]:  # The log is read last, since a parent commits before its child exists.
        living = _written_to(store, blobs, key)
        children[key.id] = [id for id in children[key.id] if id not in living]
    return _generations(children, [key.id, *gone])


def forks(store: Store, blobs: Blobs, key: SessionKey) -> list[str]:
    """The forks of a session or of its sub-agents, and theirs. It reads all of the tenant."""
    children, copies = defaultdict(list), defaultdict(list)
    for each in keys_under(store, key.tenant):
        about = _about(store, blobs, each)
        if "parent" in about:
            children[about["parent"]].append(each.id)
        elif "forked_from" in about:
            copies[about["forked_from"]].append(each.id)
    family = [key.id, *(id for ids in _generations(children, [key.id]) for id in ids)]
    return sorted(id for ids in _generations(copies, family) for id in ids)


def _generations(offspring: Mapping[Any, list[str]], roots: list[str]) -> list[list[str]]:
    """Ids can be used again, so the sessions may form a ring."""
    found, seen = [], set(roots)
    while roots := [id for root in roots for id in offspring.get(root, ()) if id not in seen]:
        found.append(roots)
        seen.update(roots)
    return found


def _about(store: Store, blobs: Blobs, key: SessionKey) -> Payload:
    """What a session was made with. If its first event is damaged, its checkpoint may say."""
    with suppress(Damaged):
        for sealed in store.events(key, 0, 1):
            if (first := codec.read(key, sealed, blobs)).type == e.CREATED:
                return first.payload
    return loading.load(store, blobs, key).session.about


def _written_to(store: Store, blobs: Blobs, key: SessionKey) -> set[str]:
    log = loading.sealed_events(store, key, 0, store.head(key).last_seq)
    letters = (sealed for sealed in log if sealed.type == e.LETTER_POSTED)
    return {codec.read(key, sealed, blobs).payload["to"] for sealed in letters}
