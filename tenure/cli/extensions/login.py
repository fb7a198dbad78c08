"""`tenure login` and `tenure logout`."""

from __future__ import annotations

import os
import sys
import threading
import webbrowser
from datetime import datetime
from pathlib import Path

import click

from tenure.cli.extensions.options import with_home
from tenure.cli.output import echo, json_option, say
from tenure.extensions.broker.logins import Logins, server_login, with_server
from tenure.extensions.broker.policy import STORED, AccessPolicy, read_policy
from tenure.extensions.profile import ExtensionProfile
from tenure.kernel.errors import InvalidArgument, NotFound


@click.command()
@click.argument("name", required=False)
@click.option("--device", is_flag=True, help="Log in from another device, with a code.")
@json_option
@with_home
def login(home: Path, name: str | None, device: bool) -> None:
    """Prove who you are, or store a resource's secret. This allows nothing by itself."""
    policy = _with_servers(home)
    name = _chosen(policy, name)
    logins = Logins(home, policy, interactive=sys.stdin.isatty())
    if name not in policy.logins:
        logins.store_secret(name, _read_secret(name))
        click.echo(f"Stored the secret of {name}.", err=True)
        return
    done = logins.log_in(name, show_login_url, device=device)
    until = datetime.fromtimestamp(done.expires_at)
    sentence = f"Logged in as {done.subject} until {until:%Y-%m-%d %H:%M}."
    say(sentence, {"subject": done.subject, "expires_at": done.expires_at})


@click.command()
@click.argument("name", required=False)
@with_home
def logout(home: Path, name: str | None) -> None:
    """End a login, or all of them, or forget a resource's secret."""
    policy = _with_servers(home)
    logins = Logins(home, policy, interactive=sys.stdin.isatty())
    if name and name not in logins.names():
        is_left_over = server_login(name) in logins.names() and name not in _known(policy)
        name = server_login(name) if is_left_over else _chosen(policy, name)
        if not is_left_over and name not in policy.logins:
            logins.store_secret(name, None)
    for each in [name] if name else logins.names():
        if problem := logins.log_out(each):
            echo(f"Its tokens could not all be destroyed. {problem}", err=True)
    click.echo("Logged out.")


def _with_servers(home: Path) -> AccessPolicy:
    """The policy, with the logins of the remote MCP servers that are installed."""
    policy, profile = read_policy(home), ExtensionProfile(home / "extensions")
    for name, installed in profile.current().extensions.items():
        policy = with_server(policy, name, profile.manifest(installed.digest).server)
    return policy


def _known(policy: AccessPolicy) -> list[str]:
    stored = [key for key, resource in policy.resources.items() if resource.secret == STORED]
    return [*policy.logins, *stored]


def _chosen(policy: AccessPolicy, name: str | None) -> str:
    known = _known(policy)
    if name and name not in known and server_login(name) in known:
        return server_login(name)
    if name in known or (name is None and len(known) == 1):
        return name or known[0]
    raise NotFound(
        f"There is no login called {name!r}." if name else "Say which login.",
        f"This home has: {', '.join(known)}."
        if known
        else "Add [logins.NAME], with `issuer` and `client_id`, to policy.toml in the home.",
    )


def _read_secret(name: str) -> str:
    if sys.stdin.isatty():
        return str(click.prompt(f"Secret for {name}", hide_input=True, err=True)).strip()
    if secret := sys.stdin.read().strip():
        return secret
    raise InvalidArgument("No secret was given.", "Type it at a terminal, or pipe it in.")


def show_login_url(url: str, code: str | None) -> None:
    echo(f"Open {url}" + (f" and enter the code {code}" if code else ""), err=True)
    if code is None and (sys.stderr.isatty() or "BROWSER" in os.environ):
        # Some browsers do not return until they are closed.
        threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
