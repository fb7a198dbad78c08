"""Parses the answers that a person types, in the chat and in `tenure top`."""

from __future__ import annotations

import json

from tenure.api.runtime import Runtime
from tenure.kernel.errors import Conflict, InvalidArgument
from tenure.kernel.results import Answered, Pending
from tenure.values import answers


def choices(question: Pending) -> str:
    """The hint that says what may be typed in answer to `question`."""
    if question.kind == "question":
        return answers.hint(question.schema) or "Type your answer."
    if question.kind != "approval":
        return "Type done and its result as JSON if it did, retry if it did not, or fail."
    edit = ", or edit and the changed arguments as JSON" if question.editable else ""
    return f"Type y, or n with a reason if you like{edit}."


async def answer(runtime: Runtime, question: Pending, typed: str) -> None:
    """Raises `Conflict` if someone else has answered first, even in the same way."""
    if not (answered := await _send(runtime, question, typed)).counted:
        raise Conflict(f"It was already {answered}.", "Nothing of your answer was recorded.")


async def _send(runtime: Runtime, question: Pending, typed: str) -> Answered:
    session, id = runtime.session(question.session_id), question.id
    word, _, rest = typed.strip().partition(" ")
    match question.kind, word.lower():
        case "question", _:
            return await session.answer(id, answers.from_text(typed, question.schema))
        case "approval", "y" | "yes" if not rest:
            return await session.approve(id)
        case "approval", "edit" if question.editable and rest:
            return await session.approve(id, arguments=parse_json(rest))
        case "approval", "n" | "no":
            return await session.deny(id, reason=rest or None)
        case "confirmation", "done":
            return await session.resolve(id, "done", parse_json(rest) if rest else None)
        case "confirmation", "retry":
            return await session.resolve(id, "retry", reason=rest or None)
        case "confirmation", "fail":
            return await session.resolve(id, "fail", reason=rest or None)
        case _:
            raise InvalidArgument("That is no answer to the question.", choices(question))


def parse_json(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise InvalidArgument("That is not JSON.", 'Text needs its quotes: "R-17".') from None
