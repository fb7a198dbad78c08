"""Finds the text questions that piped lines answer, which a session or its sub-agents may ask."""

from __future__ import annotations

from contextlib import suppress
from itertools import pairwise

from tenure.api.runtime import Runtime
from tenure.api.session import Session
from tenure.integrations.chat import is_for_next_message, text_question_in
from tenure.kernel import events as e
from tenure.kernel.errors import NotFound
from tenure.kernel.results import Snapshot, text_of


async def open_questions(runtime: Runtime, snapshot: Snapshot) -> dict[str, str]:
    """The words of each open text question of the session and its sub-agents, by its id."""
    own = filter(is_for_next_message, snapshot.pending)
    found = {each.id: _words(each.reason, each.preview) for each in own}
    for id in snapshot.children:
        with suppress(NotFound):  # The message that creates it is still in the parent's outbox.
            found |= await open_questions(runtime, await runtime.session(id).snapshot())
    return found


async def answered_since(
    session: Session, seq: int, input_id: str
) -> tuple[str | None, dict[str, str]]:
    """The id of the question that the input has answered after `seq`, and those asked since."""
    events = [event async for event in session.events(seq)]
    asked = filter(None, map(text_question_in, events))
    words = {each["id"]: _words(each.get("misfit"), each["preview"]) for each in asked}
    for event, following in pairwise(events):
        if event.type == e.InputPromoted.TYPE and event.payload["input_id"] == input_id:
            return _question_answered_by(following), words
    return None, words


def _question_answered_by(event: e.Event) -> str | None:
    if event.type == e.QuestionAnswered.TYPE:
        return str(event.payload["id"])
    if event.type == e.LetterPosted.TYPE and event.payload["kind"] == "answer":
        return str(event.payload["body"]["id"])
    return None


def _words(misfit: str | None, question: e.Json) -> str:
    return " ".join(filter(None, (misfit, text_of([question]))))
