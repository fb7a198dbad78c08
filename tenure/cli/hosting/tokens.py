"""`tenure token`: creates, lists and revokes clients' tokens."""

from __future__ import annotations

import time
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click

from tenure.api.service import DEFAULT_TENANT
from tenure.cli.options import amounts, home_option, json_value, one_of
from tenure.cli.output import json_option, print_json, tabulate, wants_json
from tenure.host.settings import load_settings
from tenure.host.storage.stores import opened, store_for_tokens
from tenure.kernel.command_table import Role
from tenure.kernel.errors import Conflict, NotFound
from tenure.kernel.events import Payload
from tenure.protocol.grants import ROLES, SIGNAL_PREFIX, Grant
from tenure.protocol.methods import METHODS
from tenure.protocol.server import tokens

_ID_LENGTH = 12


@click.group()
def token() -> None:
    """Make, list and revoke the tokens that clients present."""


@token.command()
@home_option
@click.option("--role", type=one_of(ROLES), default="client", show_default=True)
@click.option("--tenant", default=DEFAULT_TENANT, show_default=True)
@click.option("--all-tenants", is_flag=True, help="Any tenant, and the host's metrics and tree.")
@click.option("--session", metavar="ID", help="Limit it to one session, as an end user.")
@click.option("--staff", is_flag=True, help="With --session: it is staff all the same.")
@click.option(
    "--allow",
    multiple=True,
    metavar="METHOD",
    help="Let an end user call this too, or send signal:NAME.",
)
@click.option("--agent", metavar="NAME", help="The agent of the sessions that it makes.")
@click.option("--metadata", callback=json_value, metavar="JSON", help="Their metadata.")
@click.option(
    "--budget", multiple=True, callback=amounts, metavar="UNIT=AMOUNT", help="Their budget."
)
@click.option("--ttl", type=click.FloatRange(0, 10**9, min_open=True), metavar="SECONDS")
@click.option("--name", help="Whom events are to name as the actor.  [default: the token's id]")
@click.option("--for-settings", is_flag=True, help="Store nothing, and print a TENURE_TOKENS line.")
@json_option
def create(
    home: Path | None,
    role: Role,
    tenant: str,
    all_tenants: bool,
    session: str | None,
    staff: bool,
    allow: tuple[str, ...],
    ttl: float | None,
    name: str | None,
    for_settings: bool,
    **creation: Any,
) -> None:
    """Make a token and print it, this once. Only its hash is kept."""
    staff = staff or session is None
    if allow and staff:
        raise click.UsageError("--allow is for an end user, and this token would be staff.")
    if unknown := sorted(
        {each for each in allow if not each.startswith(SIGNAL_PREFIX)} - METHODS.keys()
    ):
        raise click.UsageError(f"There is no method {unknown[0]!r}. Use: {', '.join(METHODS)}.")
    secret = tokens.new_token()
    digest = tokens.digest_of(secret)
    name = name or f"token-{digest[:_ID_LENGTH]}"
    expires_at = None if ttl is None else round(time.time() + ttl, 3)
    grant = Grant(
        tenant, role, name, session, expires_at, all_tenants, staff=staff, allow=allow, **creation
    )
    entry = tokens.entry(digest, grant)
    if not for_settings:
        with store_for_tokens(load_settings({"home": home})) as store:
            store.set_token(digest, entry.encode())
    if wants_json():
        print_json({"token": secret, "id": digest[:_ID_LENGTH], "entry": entry} | asdict(grant))
    else:
        click.echo(f"{secret}\nTENURE_TOKENS='{entry}'" if for_settings else secret)


@token.command("list")
@home_option
@json_option
def list_tokens(home: Path | None) -> None:
    """List the tokens in the store and in the settings."""
    places = {"settings": _in_settings(home)}
    try:
        with opened(load_settings({"home": home}), "read") as (store, *_):
            places["store"] = dict(tokens.read_entry(body.decode()) for _, body in store.tokens())
    except NotFound:
        if not places["settings"]:
            raise
    rows: list[Payload] = [
        {"id": digest[:_ID_LENGTH]} | asdict(grant) | {"kept_in": place}
        for place, grants in places.items()
        for digest, grant in grants.items()
    ]
    headings = "ID", "TENANT", "ROLE", "NAME", "SESSION", "STAFF", "EXPIRES", "KEPT IN"
    tabulate(headings, map(_cells, rows), rows)


def _cells(row: Payload) -> list[str]:
    at = row["expires_at"] and datetime.fromtimestamp(row["expires_at"], UTC)
    return [
        row["id"],
        "all" if row["all_tenants"] else row["tenant"],
        row["role"],
        row["name"],
        row["session"] or "any",
        "yes" if row["staff"] else "no",
        f"{at:%Y-%m-%d %H:%M} UTC" if at else "never",
        row["kept_in"],
    ]


@token.command()
@click.argument("id")
@home_option
def revoke(id: str, home: Path | None) -> None:
    """End a token, given its id or itself. Its open connections close within seconds."""

    def matches(digest: str) -> bool:
        return id == digest[:_ID_LENGTH] or tokens.digest_of(id) == digest

    if any(map(matches, _in_settings(home))):
        raise Conflict("That token is in the settings.", "Remove it there, and restart the hosts.")
    with opened(load_settings({"home": home})) as (store, *_):
        found = next((digest for digest, _ in store.tokens() if matches(digest)), None)
        if found is None:
            raise NotFound("There is no such token.", "`tenure token list` shows their ids.")
        store.set_token(found, None)
    click.echo(f"Revoked {found[:_ID_LENGTH]}.")


def _in_settings(home: Path | None) -> dict[str, Grant]:
    return tokens.configured(load_settings({"home": home}).tokens)
