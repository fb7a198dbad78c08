"""The keywords that every framework's `durable` takes, and the checks on them."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Collection, Iterable
from dataclasses import dataclass, fields
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from tenure.integrations.changes.shapes import adopt_caller
from tenure.kernel.errors import InvalidArgument
from tenure.kernel.results import STAFF, USER, Audience
from tenure.turn.turn import Turn
from tenure.values import checks

INTERRUPT, RESULT_OF = "interrupt", "result of "
"""How a graph's own question is named, and how that for a deferred call's result begins."""

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class Hints(NamedTuple):
    """What an MCP server says of its own tool."""

    read_only: bool = False
    idempotent: bool = False


@dataclass(frozen=True)
class Options:
    """The options of `durable`. A *mark* is a tool's name or pattern in one of its lists."""

    read_only: Collection[str] = ()
    idempotent: Collection[str] = ()
    user_approves: Collection[str] = ()
    retries: int = 5
    limit: str | None = None
    last_turns: int | None = None
    trust_hints: bool = False
    model_timeout: float | None = 300.0
    max_history_tokens: int | None = None
    summarize: Callable[[str], Awaitable[str] | str] | None = None

    @classmethod
    def take(cls, keywords: dict[str, Any]) -> Options:
        """Makes the options from `keywords`, and removes them from there."""
        names = [each.name for each in fields(cls) if each.name in keywords]
        return cls(**{name: keywords.pop(name) for name in names})

    def __post_init__(self) -> None:
        adopt_caller()
        checks.count(self.retries, "retries")
        checks.optional_name(self.limit, "A limit's name")
        checks.optional_count(self.last_turns, "last_turns")
        checks.optional_count(self.max_history_tokens, "max_history_tokens")
        if checks.amount(self.model_timeout, "model_timeout") == 0:
            raise InvalidArgument("model_timeout must be above 0.", "Pass None for no limit.")
        if not isinstance(self.trust_hints, bool):
            raise InvalidArgument(
                f"trust_hints must be True or False, not {self.trust_hints!r:.80}.",
                "To trust only some tools, name them in read_only or idempotent.",
            )
        if self.summarize is not None and not callable(self.summarize):
            raise InvalidArgument(
                f"summarize must be a function, not {self.summarize!r:.80}.",
                "Pass one that takes the text of the oldest turns, and returns a summary.",
            )
        for names in (self.read_only, self.idempotent, self.user_approves):
            is_list = isinstance(names, Collection) and not isinstance(names, str)
            if not (is_list and all(isinstance(name, str) for name in names)):
                raise InvalidArgument(
                    f"Tools are marked by a list of their names, not by {names!r}.",
                    'Write it as read_only=["find_order"].',
                )

    def is_read_only(self, tool: str, hints: Hints | None = None) -> bool:
        hinted = self.trust_hints and hints is not None and hints.read_only
        return hinted or any(_matches(tool, mark) for mark in self.read_only)

    def is_idempotent(self, tool: str, hints: Hints | None = None) -> bool:
        hinted = self.trust_hints and hints is not None and hints.idempotent
        return hinted or any(_matches(tool, mark) for mark in self.idempotent)

    def audience(self, question: str) -> Audience:
        return USER if any(_matches(question, mark) for mark in self.user_approves) else STAFF

    def check_tools(self, names: Iterable[str]) -> None:
        """Refuses a mark that matches none of the agent's tools."""
        tools = sorted(set(names))
        questions = [*tools, *(f"{RESULT_OF}{tool}" for tool in tools), INTERRUPT]
        for keyword in ("read_only", "idempotent", "user_approves"):
            known = questions if keyword == "user_approves" else tools
            for mark in getattr(self, keyword):
                if not any(_matches(name, mark) for name in known):
                    raise InvalidArgument(
                        f"{keyword} has {mark!r}, which matches none of the agent's tools.",
                        _nearest(mark, tools),
                    )


def check_keywords(
    keywords: Iterable[str], *functions: Callable[..., object], but: Iterable[str] = ()
) -> None:
    """Refuses a keyword that is no option, and that none of the functions has by name.

    A function's first parameter is what it runs, so that is no keyword. Nor are those in `but`.
    """
    known = {each.name for each in fields(Options)}
    for function in functions:
        _, *parameters = inspect.signature(function).parameters.values()
        known |= {each.name for each in parameters if each.kind in _NAMED}
    known.difference_update(but)
    for keyword in keywords:
        if keyword not in known:
            raise InvalidArgument(
                f"durable() takes no keyword {keyword!r}.", _nearest(keyword, sorted(known))
            )


def check_factory(keyword: str, factory: object) -> None:
    """Checks the function that makes a turn's `deps` or run context."""
    if factory is None:
        return
    hint = f"Write it as {keyword}=lambda turn: {keyword.title()}(...)."
    if not callable(factory):
        raise InvalidArgument(
            f"{keyword} must be a function of the turn, not a {type(factory).__name__}.", hint
        )
    try:
        inspect.signature(factory).bind(None)
    except (TypeError, ValueError):
        raise InvalidArgument(
            f"{keyword} must be a function that takes the turn, and nothing else.", hint
        ) from None


async def made_by(factory: Callable[[Turn], object] | None, turn: Turn) -> Any:
    """Calls the factory. Only a coroutine is awaited: a pool may be awaitable too."""
    made = None if factory is None else factory(turn)
    return await made if inspect.iscoroutine(made) else made


def _matches(tool: str, mark: str) -> bool:
    return tool == mark or fnmatchcase(tool, mark)


def _nearest(word: str, known: list[str]) -> str:
    if close := get_close_matches(word, known, 1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(known[:50])}." if known else "Leave it out."
