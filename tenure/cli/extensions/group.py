"""The `tenure ext` group, which gathers its commands from the modules beside this one."""

from __future__ import annotations

import click

from tenure.cli.extensions import access, author, calls, install, mcp_servers


@click.group()
def ext() -> None:
    """Write, install and allow extensions."""


for _module in (author, install, access, calls, mcp_servers):
    for _command in vars(_module).values():
        if isinstance(_command, click.Command):
            ext.add_command(_command)
