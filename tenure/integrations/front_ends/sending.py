"""Sends a request's new messages, after the rewind that an edit or a regeneration asks for."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count, dropwhile, takewhile

from tenure.api.files import as_admitted
from tenure.api.session import Session
from tenure.integrations.chat import accepted
from tenure.integrations.content import content_of
from tenure.integrations.front_ends.thread import Entry, Thread
from tenure.kernel import commands as c
from tenure.kernel.errors import Conflict, NotFound
from tenure.kernel.events import Json, Payload
from tenure.values import validation
from tenure.values.files import is_reference

_ID_KEPT = 200
"""How much of a message's id begins that of its edit's input, which must not get too long."""


@dataclass
class Posted:
    """What a request says. A client may post all of its messages, or only the latest."""

    ids: set[str] = field(default_factory=set)
    """The ids of all of the user's messages."""
    latest: dict[str, Json] = field(default_factory=dict)
    """The contents of the user's messages that end the list, by id."""
    tools: list[Payload] = field(default_factory=list)
    state: Json = None
    rewind: bool | None = False
    """Whether what the client lacks is to leave the thread. If None, the client does not say."""


async def send(session: Session, thread: Thread, posted: Posted) -> list[Entry]:
    """Gives the entries of the messages that were new."""
    posted = replace(posted, latest=await _to_consider(session, thread, posted))
    extras = {key: value for key in ("tools", "state") if (value := getattr(posted, key))}
    sends = {
        id: c.Send(content, id, client={"message_id": id} | extras)
        for id, content in posted.latest.items()
    }
    if first := _first_to_go(thread, posted):
        for each in sends.values():  # Nothing is rewound for a message that will be refused.
            validation.checked(each)
        await _rewind(session, thread, first)
    sent = []
    for id, each in sends.items():
        known = thread.of_message(id)
        if known is None or known is first:
            ids = (f"{id[:_ID_KEPT]}~{number}" if number else id for number in count())
            input_id = next(new for new in ids if new not in thread.used_ids)
            receipt = await session.send(
                each.content, input_id=input_id, as_answer=True, client=each.client
            )
            sent.append(accepted(receipt))
    if sent:
        await thread.read()
    return [thread.entry(id) for id in sent]


async def _to_consider(session: Session, thread: Thread, posted: Posted) -> dict[str, Json]:
    """The latest messages, less those that a client posts only because it is out of date."""
    latest, last = {}, next(reversed(posted.latest), None)
    for id, given in posted.latest.items():
        if id != last and (thread.of_message(id) or id in thread.gone):
            continue
        known, replaced = thread.of_message(id), thread.replaced.get(id)
        try:
            content = await _with_uploads(session, given)
        except NotFound:  # An upload has expired, which the message may have been stored with.
            if not (earlier := known or replaced):
                raise
            content = await _with_uploads(session, as_admitted(given, earlier.content))
        if posted.rewind or not (replaced and _has(replaced, content)):
            latest[id] = content
    return latest


async def _with_uploads(session: Session, content: Json) -> Json:
    """The content as it will be stored, so that one that is posted again is seen to be the same."""
    if isinstance(content, str):
        return content
    return [await session.download(p["id"]) if is_reference(p) else p for p in content]


def _first_to_go(thread: Thread, posted: Posted) -> Entry | None:
    """The entry from which on the request replaces the thread, if it does."""
    if not posted.latest:
        return None
    id, content = list(posted.latest.items())[-1]
    known = thread.of_message(id)
    if known and known.content is not None and not _has(known, content):
        return known
    if posted.rewind is False:
        return None
    backwards = reversed(thread.entries.values())
    lacked = list(takewhile(lambda each: each.message_id not in posted.ids, backwards))
    first = known or (lacked[-1] if lacked else None)
    if posted.rewind or not first:
        return first
    # A client that is behind, or has lost its connection, posts just what one that regenerates
    # does. So a guess takes away only the last reply, for another to the same words.
    is_plain = first.is_from_client and first.result and not (first.earlier or first.may_be_missed)
    is_last = first is next(reversed(thread.entries.values()))
    return first if is_plain and is_last and _has(first, content) else None


def _has(entry: Entry, content: Json) -> bool:
    return content_of([entry.content], strict=False) == content_of([content], strict=False)


async def _rewind(session: Session, thread: Thread, first: Entry) -> None:
    """Stops what has not ended, from that entry on, and takes it out of the history."""
    if first.earlier:
        raise Conflict(
            "This message joined a turn that was under way, so it cannot be replaced by itself.",
            "Edit or regenerate the message that began that turn.",
        )
    going = _from(thread, first)
    for entry in reversed(going):
        if not entry.is_over:
            try:
                await session.withdraw(entry.input_id)
            except Conflict:
                with suppress(Conflict):  # It has ended by itself.
                    await session.interrupt()
            await session.result(entry.input_id)
    await thread.read()
    if turns := [entry.turn for entry in going if entry.turn]:
        await session.rewind(min(turns) - 1, effects="keep")
        await thread.read()


def _from(thread: Thread, first: Entry) -> list[Entry]:
    return list(dropwhile(lambda each: each is not first, thread.entries.values()))
