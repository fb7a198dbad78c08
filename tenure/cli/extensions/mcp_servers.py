"""`tenure ext add-mcp`: makes an extension of an MCP server."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import click

from tenure.cli.extensions.calls import described
from tenure.cli.extensions.options import with_home
from tenure.cli.extensions.sandbox import asked_for_server, permissions_from, sandbox_options
from tenure.cli.output import echo
from tenure.extensions.broker.grants import Grants
from tenure.extensions.install.scaffold import check_name
from tenure.extensions.profile import ExtensionProfile
from tenure.kernel.errors import Conflict


@click.command("add-mcp")
@click.argument("name")
@click.argument("run", nargs=-1, required=True, metavar="-- PROGRAM [ARGUMENTS]...")
@click.option("--package", "packages", multiple=True, help="A package for its own environment.")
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
    """Add a stdio MCP server as an extension. This runs it once, to list its tools."""
    from tenure.extensions.install.installer import Installer
    from tenure.extensions.install.mcp_servers import write_manifest

    check_name(name)
    root = home / "extensions"
    if name in ExtensionProfile(root).current().extensions:
        raise Conflict(f"{name} is installed already.", f"Run `tenure ext remove {name}` first.")
    folder = root / "servers" / name
    words = [os.path.abspath(word) if _is_local_file(word) else word for word in run]
    sandbox = asked_for_server(words, permissions_from(**options))
    write_manifest(folder, words, list(packages), sandbox, [])
    Installer(home).install(str(folder))
    try:
        Grants(root).forget(name)
        Grants(root).allow(name, ["describe", "build"], [], None)
        tools = described(home, name, may_build=True)["tools"]
        write_manifest(folder, words, list(packages), sandbox, tools)
        Installer(home).install(str(folder), trust_hints=trust_hints)
    except BaseException:
        Installer(home).remove(name)
        raise
    finally:
        Grants(root).forget(name)
    echo(f"Added {name}, with: {', '.join(tool['name'] for tool in tools)}.")
    click.echo(f"Allow it with `tenure ext allow {name}`.")


def _is_local_file(word: str) -> bool:
    """Whether `word` is a relative path, which must be made absolute to work from any folder."""
    return os.path.isfile(word) or (word.startswith(("./", "../")) and os.path.exists(word))
