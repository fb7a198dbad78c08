"""Finds what blocks a session until a person acts, and the commands that unblock it."""

from __future__ import annotations

import shlex

import click

from tenure.api.local import LocalService
from tenure.api.runtime import Runtime
from tenure.kernel.errors import NotFound
from tenure.kernel.results import Pending, Snapshot
from tenure.kernel.states import FAILED, PAUSED, WAITING_APPROVAL

RUNS_AGAIN: dict[str | None, str] = {
    None: "may run again",
    "yes": "may run again",
    "if_retried": "runs again only if it is retried",
    "no": "will not run, since its turn is over",
}
"""What becomes of an effect that did not take place."""
NO_HOST = (
    "No host is listening on this home, so there are no {what} to show. "
    "An embedded host listens if it has the setting listen."
)


async def find_blocker(runtime: Runtime, snapshot: Snapshot) -> Snapshot | None:
    """The session that waits for a person: this one, or a sub-agent that this one waits for."""
    if snapshot.state in (WAITING_APPROVAL, PAUSED):
        return snapshot
    for id in snapshot.children:
        try:
            child = await runtime.session(id).snapshot()
        except NotFound:
            continue  # The message that creates it is still in the parent's outbox.
        if found := await find_blocker(runtime, child):
            return found
    return None


def has_no_host(runtime: Runtime) -> bool:
    """Whether an operator's command found no host listening, and so reads the home itself."""
    return isinstance(runtime.service, LocalService)


def address_flags() -> str:
    """This command's `--home`, `--url` and `--tenant`, to repeat in the commands it suggests."""
    given = click.get_current_context().params
    keys = [key for key in ("home", "url", "tenant") if given.get(key)]
    return "".join(f" --{key} {shlex.quote(str(given[key]))}" for key in keys)


def unblock_commands(snapshot: Snapshot, flags: str) -> list[str]:
    commands = [command for item in snapshot.pending for command in answer_commands(item, flags)]
    return [*commands, last] if (last := resume_command(snapshot, flags)) else commands


def resume_command(snapshot: Snapshot, flags: str) -> str | None:
    verb = {PAUSED: "resume", FAILED: "retry"}.get(snapshot.state)
    return verb and session_command(verb, snapshot.session_id, flags)


def session_command(verb: str, id: str, flags: str) -> str:
    return f"tenure {verb}{flags} {'-- ' if id.startswith('-') else ''}{shlex.quote(id)}"


def answer_commands(item: Pending, flags: str) -> list[str]:
    if item.kind == "approval":
        return [f"tenure {verb} {item.id}{flags}" for verb in ("approve", "deny")]
    if item.kind == "question":
        return [f"tenure answer {item.id} ANSWER{flags}"]
    return [
        f"tenure resolve {item.id} done{flags}  # it took place; add its --result JSON",
        f"tenure resolve {item.id} retry{flags}  # it did not, and {RUNS_AGAIN[item.runs_again]}",
        f"tenure resolve {item.id} fail{flags}  # the agent gets EffectFailed",
    ]
