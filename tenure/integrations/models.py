"""One model call: its tries, the waits between them, and the tools that its provider runs."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any

from tenure.integrations import outages
from tenure.integrations.failures import NotRun
from tenure.integrations.options import Options
from tenure.kernel.errors import Unavailable, Uncertain
from tenure.kernel.events import Json
from tenure.turn.turn import Turn
from tenure.values import exceptions
from tenure.values.retry_after import RETRY_AFTER_MAX, retry_after

Work = Callable[[], Awaitable[Json]]

_HARMLESS_TOOLS = (
    *("function", "custom", "namespace", "object"),
    # The provider runs these, and they only read or compute.
    *("web_search", "web_fetch", "file_search", "tool_search", "image_generation", "code_"),
    # The provider only describes these, and the agent runs them.
    *("computer", "bash", "text_editor", "memory", "local_shell", "apply_patch"),
)


async def call_model(
    turn: Turn,
    options: Options,
    name: str,
    key: list[Json] | None,
    ask: Work,
    is_outage: Callable[[Exception], bool] = outages.is_outage,
    *,
    can_cut: bool = False,
    hosted: Sequence[str] = (),
) -> Json:
    """Runs `ask` as a step, and tries it again after an outage.

    A request that is too long raises `TooLong` if the history `can_cut`. `hosted` names the
    provider's tools that can change the world. With any, each try is an effect inside the step.
    """
    not_before = 0.0

    async def watched() -> Json:
        async with outages.watched(options.model_timeout):
            return await ask()

    async def one_try() -> Json:
        nonlocal not_before
        if (wait := not_before - time.monotonic()) > 0:
            await asyncio.sleep(wait)
        try:
            return await (_as_effect(turn, watched, hosted) if hosted else watched())
        except outages.Outage:
            raise
        except Exception as error:
            if can_cut and outages.is_too_long(error):
                raise outages.TooLong(exceptions.describe(error)) from error
            if not (isinstance(error, Unavailable) or is_outage(error)):
                raise
            reason, wait = exceptions.describe(error), retry_after(error)
            if wait > RETRY_AFTER_MAX:
                raise Unavailable(f"It asks for a wait of {wait:.0f} s. {reason}") from error
            if options.limit is None:  # A limit holds the next try back, with no slot or share.
                not_before = time.monotonic() + wait
            raise outages.Outage(reason) from error

    return await turn.step(
        name,
        one_try,
        key=key,
        retries=options.retries,
        retry_on=outages.Outage,
        limit=options.limit,
    )


async def _as_effect(turn: Turn, ask: Work, hosted: Sequence[str]) -> Json:
    """One try as an effect. Only a request that the provider turned down is safe to repeat."""

    async def asking(hosted: Sequence[str]) -> Json:
        try:
            return await ask()
        except Exception as error:
            if outages.is_refusal(error):
                raise NotRun(exceptions.describe(error)) from error
            if isinstance(error, Unavailable) or outages.is_outage(error):
                raise Uncertain(exceptions.describe(error)) from error
            raise

    try:
        return await turn.effect("hosted tools", asking, hosted, key="hosted")
    except NotRun as refusal:
        original = refusal.__cause__ and refusal.__cause__.__cause__
        if original is None:  # A crash came between the refusal and the next try.
            raise outages.Outage(str(refusal)) from refusal
    raise original


def hosted_among(tools: Iterable[object]) -> Iterator[str]:
    """The names of the provider's own tools that may change the world, from their API form."""
    for tool in tools:
        fields = tool if isinstance(tool, dict) else {}
        if isinstance(kind := fields.get("type"), str) and _may_act(kind, fields):
            yield fields.get("server_label") or fields.get("mcp_server_name") or kind


def _may_act(kind: str, tool: dict[str, Any]) -> bool:
    """An unknown kind may. Code is harmless only in a container that is new and has no network."""
    container = tool.get("container") or {}
    is_open = isinstance(container, str) or (
        (container.get("network_policy") or {}).get("type", "disabled") != "disabled"
    )
    return is_open or not kind.startswith(_HARMLESS_TOOLS)
