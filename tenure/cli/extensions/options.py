"""Options that the commands for extensions share."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tenure.cli.options import amounts, home_option, user_name
from tenure.extensions import require_extra
from tenure.host.settings import load_settings

if TYPE_CHECKING:
    from tenure.extensions.broker.grants import Grants
    from tenure.extensions.profile import Revision


def home_of(given: Path | None) -> Path:
    return load_settings({"home": given}).home.absolute()


def with_home(command: Callable[..., None]) -> Callable[..., None]:
    """Gives `command` the home's folder as its first argument."""

    @home_option
    @wraps(command)
    def callback(home: Path | None, **options: Any) -> None:
        require_extra()
        command(home_of(home), **options)

    return callback


def grants_at(home: Path, *, read_only: bool = False) -> Grants:
    """The grants in the home's store, which stays open until the command ends."""
    from tenure.host.grants import opened_grants

    context = click.get_current_context()
    if "grants" not in context.meta:
        opening = opened_grants(load_settings({"home": home}), user_name(), read_only=read_only)
        context.meta["grants"] = context.with_resource(opening)
    grants: Grants = context.meta["grants"]
    return grants


def audit_change(home: Path, before: Revision, after: Revision) -> list[str]:
    """Logs a new revision in the audit trail, and returns how it differs."""
    from tenure.extensions import changes
    from tenure.extensions.profile import ExtensionProfile

    if after.number <= before.number:
        return []
    differences = list(changes.between(ExtensionProfile(home / "extensions"), before, after))
    kind = after.summary.replace("roll back", "rollback").partition(" ")[0]
    for name in sorted(before.extensions | after.extensions):
        if (entry := after.extensions.get(name)) != before.extensions.get(name):
            release = f"{entry.version} {entry.digest} from {entry.source}" if entry else "removed"
            grants_at(home).note(kind, name, f"revision {after.number}: {release}")
    return differences


def pairs(_: click.Context, __: click.Parameter, typed: tuple[str, ...]) -> dict[str, str]:
    if bad := [pair for pair in typed if "=" not in pair]:
        raise click.BadParameter(f"write KEY=VALUE, not {bad[0]!r}")
    return dict(pair.split("=", 1) for pair in typed)


budget_option = click.option(
    "--budget",
    multiple=True,
    callback=amounts,
    metavar="UNIT=AMOUNT",
    help="The session's budget, if this makes the session.",
)
