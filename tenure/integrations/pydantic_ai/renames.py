"""Finds a run's recorded requests after a deploy has changed the agent's `name=` or `stream=`.

pydantic-ai puts both into the name of an operation, which is part of its call's key.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from tenure.integrations.context import setting
from tenure.integrations.conversation import Conversation
from tenure.kernel.events import Json
from tenure.kernel.identity import digest

REQUEST, STREAMED = "__model.request", "__model.request_stream"
SUB_AGENT = "sub-agent"
"""The name that every sub-agent's requests are recorded under."""


class _Recorded(NamedTuple):
    name: str
    """The agent's name as it is."""
    old_name: str
    keys: set[str]
    """The digests of the keys of its requests on record."""


_recorded: ContextVar[_Recorded | None] = ContextVar("tenure_recorded_requests", default=None)


@contextmanager
def following(conversation: Conversation, name: str, *, stream: bool) -> Iterator[None]:
    """Goes around the turn's own run. If the record has several other names, none is taken."""
    calls = conversation.realignment.unasked(ahead_too=True)
    keys = [c.spec.key for c in calls if c.name == "model" and isinstance(c.spec.key, list)]
    keys = [key for key in keys if key and REQUEST in str(key[0])]
    names = {key[0].rpartition(REQUEST)[0] for key in keys} - {SUB_AGENT}
    old_name = names.pop() if len(names) == 1 else name
    own = [key for key in keys if key[0].startswith(old_name + REQUEST)]
    if conversation.realignment.is_other_code and any((STREAMED in k[0]) != stream for k in own):
        conversation.realignment.turn_on()
    with setting(_recorded, _Recorded(name, old_name, {*map(digest, own)})):
        yield


def as_recorded(conversation: Conversation, key: list[Json]) -> list[Json]:
    """The key of an operation, whose name comes first, as the turn's record would have it."""
    recorded, (name, *rest) = _recorded.get(), key
    if conversation.is_nested or not (recorded and name.startswith(f"{recorded.name}__")):
        return key
    name = recorded.old_name + name.removeprefix(recorded.name)
    other = name.replace(STREAMED, REQUEST) if STREAMED in name else name.replace(REQUEST, STREAMED)
    is_new = digest([name, *rest]) not in recorded.keys
    return [other if is_new and digest([other, *rest]) in recorded.keys else name, *rest]
