"""The `tenure ext` commands for access: allow, revoke, explain and trust."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import click

from tenure.cli.extensions.options import grants_at, with_home
from tenure.cli.extensions.sandbox import permissions_from, sandbox_in_words, sandbox_options
from tenure.cli.options import amounts, one_of
from tenure.cli.output import echo, json_option, say, tabulate
from tenure.extensions.broker import publishers
from tenure.extensions.broker.admission import LocalRules, decision_of
from tenure.extensions.broker.grants import Review
from tenure.extensions.broker.policy import Operation
from tenure.extensions.broker.rules import Permit, Request, is_waiting
from tenure.extensions.profile import ExtensionProfile
from tenure.extensions.sandbox.permissions import SandboxGrant
from tenure.extensions.tools import Tool, tool_of
from tenure.kernel.errors import InvalidArgument, TenureError
from tenure.kernel.events import LOCAL

_OPERATIONS = get_args(Operation)


def _named(home: Path, name: str, command: str | None) -> tuple[str, list[Tool]]:
    """Resolves `hello`, `hello greet` or `hello.greet` to a name and the commands it covers."""
    profile = ExtensionProfile(home / "extensions")
    name, _, dotted = name.partition(".")
    extension = profile.current()[name]
    if command := command or dotted:
        tool = tool_of(profile, extension, command)
        return tool.name, [tool]
    commands = profile.manifest(extension.digest).commands
    return name, [tool_of(profile, extension, each) for each in commands]


@click.command()
@click.argument("name")
@click.argument("command", required=False)
@click.option(
    "--for",
    "operations",
    multiple=True,
    type=one_of(_OPERATIONS),
    help="What to allow: `program` is a passthrough.  [default: run]",
)
@click.option("--by-policy", is_flag=True, help="Only lift a revocation; policy.toml decides.")
@sandbox_options
@click.option("--no-sandbox", is_flag=True, help="Run it with all of your own rights.")
@click.option("--reset", is_flag=True, help="Drop what earlier options gave its sandbox.")
@with_home
def allow(
    home: Path,
    name: str,
    command: str | None,
    operations: tuple[str, ...],
    by_policy: bool,
    no_sandbox: bool,
    reset: bool,
    **added: Any,
) -> None:
    """Let the local user run an extension, or one COMMAND of it, and grant its sandbox."""
    more = permissions_from(**added)
    if name.startswith("effect:"):
        if not by_policy:
            raise InvalidArgument("Only policy.toml can allow a plain effect.", "Add --by-policy.")
        grants_at(home).forget(name)
        return echo(f"{name} is left to policy.toml.")
    (name, tools), profile = _named(home, name, command), ExtensionProfile(home / "extensions")
    extension, grants = profile.current()[name.partition(".")[0]], grants_at(home)
    manifest, publisher = profile.manifest(extension.digest), extension.publisher
    had = SandboxGrant() if reset else LocalRules(home, grants).sandbox(extension.name, publisher)
    sandbox = SandboxGrant(
        asked=manifest.sandbox, added=had.added.plus(more), is_off=no_sandbox or had.is_off
    )
    # An `allow` of one command leaves the other new ones waiting.
    everything = _named(home, extension.name, None)[1]
    waiting = [
        tool for tool in everything if is_waiting(tool.request(LOCAL), grants.status(tool.name))
    ]
    is_first = grants.status(name).accepted is None
    seen = [tool for tool in everything if tool in tools or (is_first and tool not in waiting)]
    review = Review(publisher, {tool.name: tool.command.terms for tool in seen}, sandbox)
    resources = sorted({tool.command.resource for tool in tools if tool.command.resource})
    if by_policy:
        grants.forget(name, review)
        echo(f"{name} is left to policy.toml.")
    else:
        grants.allow(name, ["build", *(operations or ["run"])], resources, publisher, review)
        echo(f"Allowed {name}{' for ' if operations else ''}{' and '.join(operations)}.")
    if new := [f"{tool.command_name} ({tool.command.terms})" for tool in waiting if tool in tools]:
        echo(f"That includes, new since an update: {'; '.join(new)}.")
    for revoked in grants.revoked_commands(name):
        echo(f"{revoked} stays revoked. Only `tenure ext allow {revoked}` lifts that.")
    for line in sandbox_in_words(sandbox, manifest, home):
        echo(line)
    if by_policy:
        return None
    if resources:
        click.echo(f"It may use these resources: {', '.join(resources)}.")
    if not operations and (programs := [t.name for t in tools if t.operation == "program"]):
        click.echo(f"To let {', '.join(programs)} take any arguments, repeat with: --for program")
    return None


@click.command()
@click.argument("name")
@click.argument("command", required=False)
@with_home
def revoke(home: Path, name: str, command: str | None) -> None:
    """Refuse an extension, one COMMAND or an `effect:NAME` to everyone, from this moment."""
    if not name.startswith("effect:"):
        name, _ = _named(home, name, command)
    grants_at(home).revoke(name)
    echo(f"Revoked {name}. What has been sent already is not undone.")


@click.command()
@click.argument("name")
@click.argument("command", required=False)
@click.option("--subject", default=LOCAL, help="Who calls, such as token:NAME or tenant:NAME.")
@click.option("--for", "operation", type=one_of(_OPERATIONS))
@click.option("--spend", multiple=True, callback=amounts, metavar="UNIT=AMOUNT")
@click.option("--resource", help="The resource of an `effect:NAME`.")
@json_option
@with_home
def explain(
    home: Path,
    name: str,
    command: str | None,
    subject: str,
    operation: Operation | None,
    spend: dict[str, float] | None,
    resource: str | None,
) -> None:
    """Say why a call would be allowed or refused. Nothing is run, asked or recorded."""
    rules = LocalRules(home, grants_at(home, read_only=True))
    if name.startswith("effect:"):
        requests = [Request(subject, name, resource=resource)]
    else:
        requests = [tool.request(subject) for tool in _named(home, name, command)[1]]
    for request in requests:
        request = replace(request, spend=request.spend | (spend or {}))
        request = replace(request, operation=operation or request.operation)
        try:
            decision, reason = _conditions(rules.evaluate(request))
        except TenureError as refusal:
            decision, reason = decision_of(refusal), str(refusal)
        who = {"subject": rules.subject(subject), "command": request.command}
        fields = {"decision": decision, **who, "resource": request.resource, "reason": reason}
        say(f"{request.command} as {who['subject']}: {decision}. {reason}", fields)


def _conditions(permit: Permit) -> tuple[str, str]:
    reason = permit.reason
    if permit.consent:
        reason += f" A person must consent first, which then holds for {permit.consent:g} s."
        reason += "".join(f" It must be one of: {', '.join(each)}." for each in permit.approvers)
    if permit.needs_service:
        return "undecided", f"{reason} The decision service has the last word, at each call."
    return "allow", reason


@click.command()
@click.argument("name", required=False)
@click.argument("key", required=False)
@click.option("--forget", is_flag=True, help="Stop trusting NAME, or only its KEY.")
@json_option
@with_home
def trust(home: Path, name: str | None, key: str | None, forget: bool) -> None:
    """Trust a publisher's public KEY, besides any that NAME has, or list those trusted."""
    if name and forget:
        grants = grants_at(home)
        publishers.distrust(home, name, key)
        grants.note("distrust", name, key or "every key")
    elif name and key:
        grants = grants_at(home)
        publishers.trust(home, name, key)
        grants.note("trust", name, key)
    elif name or forget:
        raise click.UsageError("Give NAME and KEY, or NAME and --forget.")
    keys = publishers.trusted(home)
    tabulate(["PUBLISHER", "KEY"], ((each, key) for each in keys for key in keys[each]), keys)
    if name and not forget and len(keys[name]) > 1:
        echo(f"To retire a key, run `tenure ext trust {name} KEY --forget`.", err=True)
