"""Replays a turn in stored format 1, whose notes came at other moments than they do now.

A replay that asks for a note too early or too late waits some seconds before it goes on.
"""

from __future__ import annotations

from collections.abc import Callable

from tenure.integrations.conversation import Conversation
from tenure.integrations.transcript import NOTE
from tenure.kernel.events import Json
from tenure.kernel.model import STEP, Call


async def note(conversation: Conversation, messages: Callable[[], list[Json]]) -> None:
    """Makes a note, unless the turn has yet to replay what that release recorded."""
    if _next_call(conversation):
        await read_notes(conversation)
    else:
        await conversation.note(messages)


async def read_notes(conversation: Conversation) -> None:
    """Replays the notes that come next on record."""
    while (call := _next_call(conversation)) and (call.kind, call.name) == (STEP, NOTE):
        await conversation.note(lambda: conversation._transcript.messages)
        if _next_call(conversation) is call:  # It is a step of the user's with the same name.
            return


def _next_call(conversation: Conversation) -> Call | None:
    if conversation.is_nested or not conversation.is_format_1:
        return None
    attempt = conversation.turn._attempt
    calls = map(attempt.record.calls.__getitem__, attempt.delivery.replaying().unclaimed)
    return next((call for call in calls if call.task is None), None)
