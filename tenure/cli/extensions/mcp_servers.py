"""`tenure ext add-mcp`, which makes an extension of an MCP server, and the update of one."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from tenure.cli.extensions.calls import described
from tenure.cli.extensions.login import show_login_url
from tenure.cli.extensions.options import audit_change, with_home
from tenure.cli.extensions.sandbox import permissions_from, sandbox_options
from tenure.cli.output import echo
from tenure.extensions.broker import editor_secrets
from tenure.extensions.broker.logins import Logins, server_login, with_server
from tenure.extensions.broker.policy import AccessPolicy, read_policy
from tenure.extensions.install.scaffold import check_name
from tenure.extensions.outcomes import ToolFailed
from tenure.extensions.profile import ExtensionProfile, Revision
from tenure.extensions.server_settings import ServerSettings, header_parts, names_a_secret
from tenure.extensions.urls import shown
from tenure.kernel.errors import DependencyUnavailable

_SANDBOX_OPTIONS = "read", "write", "host", "network", "memory", "processes"
_LAUNCHERS = "npx", "bunx", "uvx", "pipx"
_warn = partial(echo, err=True)


def _pairs(_: click.Context, option: click.Parameter, typed: tuple[str, ...]) -> dict[str, str]:
    """A header may also be written as for curl. An error quotes nothing, as it may be a key."""
    pairs = {}
    for pair in typed:
        is_curls = option.name == "headers" and ":" in pair.partition("=")[0]
        name, separator, value = pair.partition(":" if is_curls else "=")
        if not separator:
            raise click.BadParameter(f"write {option.metavar}")
        pairs[name.strip()] = value.strip() if option.name != "env" else value
    return pairs


_pairs_option = partial(click.option, multiple=True, callback=_pairs, metavar="NAME=VALUE")


@click.command("add-mcp")
@click.argument("name")
@click.argument("run", nargs=-1, metavar="[-- PROGRAM [ARGUMENTS]...]")
@click.option("--package", "packages", multiple=True, help="A package for its own environment.")
@_pairs_option("--env", help="A variable for the program.")
@_pairs_option("--secret", "secrets", metavar="NAME=REFERENCE", help="One that holds a secret.")
@click.option("--url", help="The address of a remote server, in place of a program.")
@_pairs_option("--header", "headers", help="As in 'Authorization=Bearer env:TOKEN'.")
@click.option("--client-id", help="For OAuth, if the provider registers no clients by itself.")
@click.option(
    "--redirect-port",
    type=click.IntRange(1, 65_535),
    help="For OAuth, if that client has a fixed port.",
)
@click.option("--scope", help="For OAuth, in place of the scopes that the server names.")
@click.option("--no-resource", is_flag=True, help="For OAuth, if the provider refuses `resource`.")
@click.option("--device", is_flag=True, help="For OAuth, log in from another device, with a code.")
@click.option(
    "--shared", is_flag=True, help="Let a tenant's sessions share a server in each worker."
)
@click.option("--per-call", is_flag=True, help="Start the server afresh for each call.")
@click.option("--trust-hints", is_flag=True, help="Believe its read-only and idempotent hints.")
@sandbox_options
@with_home
def add_mcp(
    home: Path,
    name: str,
    run: tuple[str, ...],
    packages: tuple[str, ...],
    trust_hints: bool,
    **options: Any,
) -> None:
    """Add an MCP server as an extension. This runs it once, to list its tools."""
    from tenure.extensions.install import mcp_servers

    check_name(name)
    url = options["url"]
    if bool(run) == bool(url) or (url and packages):
        raise click.UsageError("Give either --url URL, or the server's command after --.")
    server = _server_table(options)
    words = [os.path.abspath(word) if _is_local_file(word) else word for word in run]
    given = permissions_from(**{key: options[key] for key in _SANDBOX_OPTIONS})
    manifest = mcp_servers.draft(
        home,
        name,
        description=f"The MCP server {shown(url) if url else Path(run[0]).name}."[:500],
        run=words,
        sandbox=mcp_servers.asked_for_server(words, given),
        environment={"requirements": list(packages)},
        server=server,
    )
    if url and not any(map(names_a_secret, options["headers"])):
        _log_in_if_asked(home, name, server, options)
    before = ExtensionProfile(home / "extensions").current()
    if run and Path(run[0]).name in _LAUNCHERS and not given.network:
        _warn(f"If {run[0]} must fetch the server, stop this and add --network or --host HOST.")
    try:
        listing = partial(_tools, home)
        added = mcp_servers.add(home, manifest, listing, _warn, trust_hints=trust_hints)
    except ToolFailed as error:  # Nothing is installed, so there is nothing to allow.
        error.message = error.message.replace(f"ext allow {name}", f"ext add-mcp {name} ...")
        raise
    audit_change(home, before, replace(added, summary="install"))
    commands = ExtensionProfile(home / "extensions").manifest(added[name].digest).commands
    named = (f"{key} ({each.tool})" if each.tool else key for key, each in commands.items())
    echo(f"Added {name}, with: {', '.join(named) or 'no tools'}.")
    click.echo(f"Allow it with `tenure ext allow {name}`.")


def updated(home: Path, name: str, operation: str | None) -> Revision | None:
    """Lists the tools of a server that `add-mcp` added, and installs them. None for any other."""
    from tenure.extensions.install import mcp_servers

    if not mcp_servers.was_added(home, ExtensionProfile(home / "extensions").current()[name]):
        return None
    return mcp_servers.refresh(home, name, partial(_tools, home), _warn, operation)


def forget_credentials(home: Path, name: str) -> None:
    """Ends the login of a server that has been removed, and deletes its editor's secrets."""
    from tenure.extensions.install import mcp_servers

    if mcp_servers.is_an_editors(home, name):
        with suppress(DependencyUnavailable):  # Then they were only ever in memory.
            editor_secrets.forget(home, read_policy(home).credentials.store, name)
    if server_login(name) in Logins(home, AccessPolicy()).names():
        logins = Logins(home, read_policy(home), interactive=sys.stdin.isatty())
        if problem := logins.log_out(server_login(name)):
            _warn(f"Its tokens could not all be destroyed. {problem}")


def _server_table(options: dict[str, Any]) -> dict[str, Any]:
    if options["shared"] and options["per_call"]:
        raise click.UsageError("Give --shared or --per-call, not both.")
    for variable in filter(names_a_secret, options["env"]):
        _warn(f"{variable} is kept as plain text. For a secret, use --secret {variable}=env:NAME.")
    lifetime = "tenant" if options["shared"] else "call" if options["per_call"] else "session"
    given = {key: options[key] for key in ("url", "env", "secrets", "headers") if options[key]}
    if "secrets" in given:
        given["secrets"] = {key: _from_anywhere(each) for key, each in given["secrets"].items()}
    if "headers" in given:
        given["headers"] = {key: _from_anywhere(each) for key, each in given["headers"].items()}
    return {"lifetime": lifetime} | given


def _log_in_if_asked(
    home: Path, name: str, server: dict[str, Any], options: dict[str, Any]
) -> None:
    """Logs in to a server that asks for OAuth, and puts its provider in the `server` table."""
    from tenure.extensions.broker.oauth import discover

    if provider := discover(server["url"]):
        chosen = {k: options[k] for k in ("client_id", "redirect_port", "scope") if options[k]}
        server["oauth"] = provider | chosen | {"send_resource": not options["no_resource"]}
        policy = with_server(read_policy(home), name, ServerSettings(**server))
        logins = Logins(home, policy, interactive=sys.stdin.isatty())
        logins.log_in(server_login(name), show_login_url, device=options["device"])


def _tools(home: Path, name: str) -> list[Any]:
    return list(described(home, name, may_build=True)["tools"])


def _is_local_file(word: str) -> bool:
    """Whether `word` is a relative path, which must be made absolute to work from any folder."""
    return os.path.isfile(word) or (word.startswith(("./", "../")) and os.path.exists(word))


def _from_anywhere(value: str) -> str:
    """The value with the path of any `file:` reference made absolute."""
    text, reference = header_parts(value)
    if not (reference and reference.startswith("file:")):
        return value
    return f"{text}file:{Path(reference.removeprefix('file:')).expanduser().absolute()}"
