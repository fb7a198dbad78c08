"""LangGraph's interrupts, as Tenure's approvals and questions.

A question is asked where it arose, and the node or tool then runs again with its own answers.
LangGraph would give one list of answers to all the calls of a `ToolNode`, in the order they ask.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any

from jsonschema import exceptions, validators
from langchain_core.runnables import RunnableConfig
from langgraph._internal._config import patch_configurable
from langgraph._internal._constants import CONFIG_KEY_SCRATCHPAD, CONFIG_KEY_SEND, RESUME
from langgraph.errors import GraphInterrupt, is_invalid_resume
from langgraph.types import _interrupt_id
from pydantic import ValidationError
from referencing import Registry

from tenure.integrations.conversation import current_conversation, refusal
from tenure.integrations.langgraph import values
from tenure.integrations.options import INTERRUPT
from tenure.kernel.errors import InvalidArgument, PermissionDenied
from tenure.kernel.events import Json, Payload
from tenure.values.data import parts_of

Write = tuple[str, Any]

_DENIALS = ("reject", "respond")


class _Questions:
    """The interrupts of one node or tool call, and their answers so far."""

    def __init__(self, answers: list[Json]) -> None:
        self._answers = answers
        self._last: Payload | None = None
        self._next_id = ""
        self._read = 0
        """How many answers the code has read in its latest run."""

    def answering(self, config: RunnableConfig, send: Callable[[list[Write]], object]) -> Any:
        """A config in which `interrupt()` returns these answers. Other writes go to `send`."""

        def write(writes: Iterable[Write]) -> None:
            if others := [each for each in writes if each[0] != RESUME]:
                send(others)

        def next_number() -> int:
            self._read += 1
            return self._read - 1

        self._read = 0
        self._next_id = _interrupt_id(config["configurable"]["checkpoint_ns"], len(self._answers))
        scratchpad = replace(
            config["configurable"][CONFIG_KEY_SCRATCHPAD],
            resume=values.load(self._answers),
            interrupt_counter=next_number,
            get_null_resume=lambda consume: None,
        )
        own = {CONFIG_KEY_SCRATCHPAD: scratchpad, CONFIG_KEY_SEND: write}
        return patch_configurable(config, own)

    def __len__(self) -> int:
        return len(self._answers)

    def skips_a_denial(self, among: int) -> bool:
        """Whether the code has not asked again for a denial that is among the first answers."""
        return any(
            answer is False or (isinstance(answer, dict) and answer.get("type") in _DENIALS)
            for answer in self._answers[self._read : among]
        )

    def raised_by(self, error: Exception) -> Payload | None:
        """The question that an error stands for. A bad answer stands for the last one again."""
        if isinstance(error, GraphInterrupt) and error.args[0]:
            asked = error.args[0][0]
            if asked.id != self._next_id:
                raise InvalidArgument(
                    "An interrupt came from a graph that Tenure does not record, such as a "
                    "RemoteGraph, or was raised by hand. No answer could reach it.",
                    "Call interrupt() in a tool, or in a node of a StateGraph.",
                ) from error
            schema = {"schema": asked.response_schema} if asked.response_schema else {}
            return {values.INTERRUPT: values.dump(asked.value)} | schema
        if self._last and isinstance(error, ValidationError) and is_invalid_resume(error):
            problems = (": ".join(map(str, [*e["loc"], e["msg"]])) for e in error.errors())
            return self._last | {"error": "; ".join(problems)}
        return None

    async def ask(self, question: Payload) -> None:
        value, schema = values.load(question[values.INTERRUPT]), question.get("schema")
        was_denied = (error := question.get("error")) and self._answers.pop() is False
        if was_denied and not schema:  # Stored format 1 has no schemas, and asks by approval.
            raise _cannot_deny("An interrupt", "Let its response_schema take False.")
        self._last = question
        self._answers.append(values.dump(await _answer(value, schema, error)))


async def _answer(value: Any, schema: Json, error: str | None) -> Any:
    match value:
        case {"action_requests": actions, "review_configs": reviews}:
            allowed = [review["allowed_decisions"] for review in reviews]
            asking = (_decide(*each) for each in zip(actions, allowed, strict=True))
            return {"decisions": await asyncio.gather(*asking)}
        case {"type": "tool_approval", "name": _, "args": _}:
            words = (part for path, part in parts_of(schema) if path[-2:] == ("type", "const"))
            return await _decide(value, list(words) or ["approve", "reject"])
        case {"type": "mcp_elicitation", "requests": requests}:
            answers = {each["key"]: await _elicit(value["tool_name"], each) for each in requests}
            return {"responses": answers}
    if schema:
        misfit = error and f"The answer does not fit ({error})."
        return await current_conversation().question(INTERRUPT, value, schema, misfit)
    return await _approval(value)


async def _approval(value: Any, schema: Json = None) -> Any:
    """False for a denial. Otherwise it is the approval's arguments, if it has any."""
    error = None
    while True:
        shown = {"question": value, "response_schema": schema} if schema else value
        preview = shown | {"error": error} if schema and error else shown
        decision = await current_conversation().ask(INTERRUPT, preview)
        if not decision:
            return False
        answer = True if decision.arguments is None else decision.arguments
        if not (error := _misfit(answer, schema)):
            return answer


def _misfit(answer: Json, schema: Json) -> str | None:
    """Why an answer does not fit its JSON schema, if so. LangGraph checks only classes."""
    if not schema:
        return None
    # An empty registry fetches no `$ref`.
    validator = validators.validator_for(schema)(schema, registry=Registry())
    problem = exceptions.best_match(validator.iter_errors(answer))
    return problem and ": ".join(map(str, [*problem.absolute_path, problem.message]))


async def _decide(action: Json, allowed: Collection[str]) -> Json:
    """An answer in the form that LangChain's `HumanInTheLoopMiddleware` reads.

    If the middleware does not allow the answer, the person is asked again. An end user gives a
    tool's arguments or its result only if the middleware takes no plain approval.
    """
    name, editable = action["name"], "edit" in allowed or "respond" in allowed
    if "approve" in allowed and current_conversation().is_for_user(name):
        editable = False
    while True:
        decision = await current_conversation().ask(name, action["args"], editable=editable)
        given = decision.arguments
        if not decision:
            if kind := next((each for each in _DENIALS if each in allowed), None):
                return {"type": kind, "message": refusal(decision)}
            raise _cannot_deny(f"A call of {name!r}", 'Add "reject" to its allowed_decisions.')
        if given in (None, action["args"]) and "approve" in allowed:
            return {"type": "approve"}
        if isinstance(given, str) and "respond" in allowed:
            return {"type": "respond", "message": given}
        if isinstance(given, dict | None) and "edit" in allowed:
            edited = {"name": name, "args": action["args"] if given is None else given}
            return {"type": "edit", "edited_action": edited}


async def _elicit(tool: str, request: Json) -> Json:
    answer = await _approval(
        {"tool": tool} | {key: request[key] for key in ("message", "url") if key in request},
        request.get("requested_schema"),
    )
    if answer is False:
        return {"action": "decline"}
    return {"action": "accept", "content": None if answer is True else answer}


def _cannot_deny(what: str, hint: str) -> PermissionDenied:
    return PermissionDenied(f"{what} was denied, and the graph has no way to learn that.", hint)
