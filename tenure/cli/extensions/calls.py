"""The `tenure ext` commands that run an extension's code."""

from __future__ import annotations

import asyncio
import sys
from pathlib import Path
from typing import Any

import click

from tenure.api.runtime import Runtime
from tenure.cli.extensions.options import with_home
from tenure.cli.output import json_option, print_json, say
from tenure.extensions.profile import ExtensionProfile
from tenure.kernel.errors import NotFound
from tenure.kernel.events import ToolPlanned
from tenure.kernel.results import Pending


def described(home: Path, name: str, *, may_build: bool = False) -> Any:
    from tenure.cli.extensions.terminal import call_once

    content, options = {"tool": name, "arguments": {}}, {"describes": True, "may_build": may_build}
    report = call_once(home, content, lambda report: report, stdout=2, **options)
    if report.error:
        raise report.error
    return report.value


@click.command()
@click.argument("name")
@json_option
@with_home
def describe(home: Path, name: str) -> None:
    """Ask an extension's program what it offers, as JSON. It installs and refreshes nothing."""
    ExtensionProfile(home / "extensions").current()[name]
    print_json(described(home, name))


@click.command()
@click.argument("id", required=False)
@json_option
@with_home
def reconcile(home: Path, id: str | None) -> None:
    """Settle uncertain actions, or the one with this ID, by their commands' own reads."""
    from tenure.cli.extensions.terminal import host_for_calls

    async def reconcile_all() -> list[dict[str, Any]]:
        async with host_for_calls(home) as runtime:
            uncertain = [each for each in await runtime.pending() if each.kind == "confirmation"]
            chosen = [each for each in uncertain if id in (None, each.id, each.action_id)]
            if id and not chosen:
                raise NotFound(f"No uncertain action has the id {id}.", "See `tenure pending`.")
            return [await _reconcile(runtime, home, pending) for pending in chosen]

    findings = asyncio.run(reconcile_all())
    lines = [f"{each['name']} ({each['id']}): {each['finding']}" for each in findings]
    say("\n".join(lines) or "No action is uncertain.", findings)
    sys.exit(0 if all(each["settled"] for each in findings) else 1)


async def _reconcile(runtime: Runtime, home: Path, pending: Pending) -> dict[str, Any]:
    from tenure.cli.extensions.terminal import TerminalClient

    def finding(text: str, *, settled: bool = False) -> dict[str, Any]:
        return {"id": pending.id, "name": pending.name, "settled": settled, "finding": text}

    session = runtime.session(pending.session_id)
    plans = [
        event.payload["plan"]
        async for event in session.events()
        if event.type == ToolPlanned.TYPE and event.payload["action_id"] == pending.action_id
    ]
    if not plans:
        return finding("It has no reconcile read. Use `tenure resolve`.")
    content = {"tool": pending.name, "arguments": plans[-1], "reconcile": pending.action_id}
    report = await TerminalClient(stdout=2).run(runtime, home, **content)
    if report.error:
        return finding(str(report.error))
    if report.value is None:
        return finding("No trace of it, but it may yet land. When sure, use `tenure resolve`.")
    await session.resolve(pending.id, "done", report.value["result"])
    return finding("It took place, and is now settled.", settled=True)
