"""The options of `tenure ext allow` that widen a sandbox, and the words that describe one."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
from pydantic import ValidationError

from tenure.extensions.manifest import Manifest
from tenure.extensions.sandbox.permissions import Permissions, SandboxGrant
from tenure.extensions.server_settings import header_parts
from tenure.extensions.urls import shown
from tenure.kernel.errors import InvalidArgument


def sandbox_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options whose values `permissions_from` takes."""
    path = click.Path(exists=True)
    for option in (
        click.option("--processes", type=int, help="How many processes it may have."),
        click.option("--memory", type=int, metavar="MIB", help="How much memory they may use."),
        click.option("--network", is_flag=True, help="Let it reach any host."),
        click.option("--host", multiple=True, metavar="HOST[:PORT]", help="Let it reach this."),
        click.option("--write", multiple=True, type=path, help="Let it read and write this."),
        click.option("--read", multiple=True, type=path, help="Let it read this."),
    ):
        command = option(command)
    return command


def permissions_from(
    read: tuple[str, ...],
    write: tuple[str, ...],
    host: tuple[str, ...],
    network: bool,
    memory: int | None,
    processes: int | None,
) -> Permissions:
    given: dict[str, Any] = {
        "read": [*map(os.path.abspath, read)] or None,
        "write": [*map(os.path.abspath, write)] or None,
        "network": network or [*host] or None,
        "memory": memory,
        "processes": processes,
    }
    try:
        return Permissions(**{key: value for key, value in given.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        option = str(problem["loc"][0]).replace("network", "host")
        raise InvalidArgument(
            f"--{option}: {problem['msg'].removeprefix('Value error, ')}.",
            "See `tenure ext allow --help`.",
        ) from None


def sandbox_in_words(grant: SandboxGrant, manifest: Manifest, home: Path) -> Iterator[str]:
    """What the extension can reach, and the secrets that it is given."""
    server = manifest.server
    for name, value in (server.secrets | server.headers).items():
        if reference := header_parts(value)[1]:
            yield f"It is given the secret {reference}, as {name}."
    if server.url:
        yield f"Its calls go to {shown(server.url)}. Nothing of it runs on this machine."
        return
    if grant.is_off:
        yield "It runs WITHOUT a sandbox, with all of your own rights on this machine."
        return
    given = grant.given(manifest.sandbox)
    network = "any host" if given.network is True else ", ".join(given.hosts) or "none"
    yield "Its sandbox has its own folders and the caller's working folder, and:"
    for mode, paths in ("read", given.read), ("write", given.write):
        for path in paths:
            yield f"  {mode:<9}{path}{_caveat(Path(path).expanduser(), home)}"
    yield f"  network  {network}"
    yield f"  limits   {given.memory} MiB, {given.processes} processes"


def _caveat(path: Path, home: Path) -> str:
    if path.resolve().is_relative_to(home.resolve()):
        return " (left out: no grant opens the home)"
    return "" if path.exists() else " (left out until it exists)"
