"""Sums up the messages that a cut leaves out, as hooks and tools have left them."""

from __future__ import annotations

import inspect
from asyncio import to_thread
from collections import Counter
from collections.abc import Callable
from typing import TypeAlias

from tenure.integrations.outages import is_too_long
from tenure.integrations.transcript import TOOL_RESULT, USER, Dialect
from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Json
from tenure.turn.jobs import is_async

HEADING = "A summary of the earlier part of this conversation:\n\n"
"""Begins the message that gives the model a summary."""

GONE = (
    "Some earlier turns of this conversation are no longer kept, so you cannot see them. "
    "Do not guess what was said or done in them."
)
"""What the model is told of turns that it would be sent, had they not been pruned or set aside."""

_RESULT_MAX = 2000
_SHORTEST_PIECE = 1000

_Summarize: TypeAlias = Callable[[str], object]


def count_left_out(past: list[Json], kept: list[Json], dialect: Dialect) -> int:
    """How many messages at the start of `past` are not `kept`.

    It goes by what they say, since a message that Tenure makes up may have a new time each time.
    """
    unmatched = Counter(tuple(dialect.lines(message)) for message in kept)
    for count in range(len(past), 0, -1):
        if lines := tuple(dialect.lines(past[count - 1])):
            if not unmatched[lines]:
                return count
            unmatched[lines] -= 1
    return 0


async def summary_of(
    messages: list[Json], dialect: Dialect, summarize: _Summarize | None
) -> str | None:
    """A summary of the messages, among which may be the summary so far."""
    so_far, paragraphs = None, list[str]()
    for speaker, text in (line for message in messages for line in dialect.lines(message)):
        if speaker == USER and text.startswith(HEADING) and not (so_far or paragraphs):
            so_far = text.removeprefix(HEADING).replace(GONE, "").strip()
        elif speaker == TOOL_RESULT:
            paragraphs.append(f"{speaker}: {text[:_RESULT_MAX]}")
        elif text:
            paragraphs.append(f"{speaker}: {text}")
    if summarize is None or not paragraphs:
        return so_far
    return await _summary(summarize, so_far, "\n\n".join(paragraphs))


async def _summary(summarize: _Summarize, so_far: str | None, text: str) -> str:
    """Calls the summariser. Text that is too long for its model goes to it in halves."""
    given = f"Summary of what came before: {so_far}\n\n{text}" if so_far else text
    try:
        made = summarize(given) if is_async(summarize) else await to_thread(summarize, given)
        summary = await made if inspect.isawaitable(made) else made
    except Exception as error:
        if len(text) < _SHORTEST_PIECE or not is_too_long(error):
            raise
        half = len(text) // 2
        return await _summary(
            summarize, await _summary(summarize, so_far, text[:half]), text[half:]
        )
    if not isinstance(summary, str):
        raise InvalidArgument(
            f"summarize returned a {type(summary).__name__}.", "Return the summary as a str."
        )
    return summary
