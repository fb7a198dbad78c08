"""`tenure ext`: its table of commands."""

from __future__ import annotations

import click

from tenure.cli import ext_access, ext_author, ext_calls, ext_install


@click.group()
def ext() -> None:
    """Write, install and allow extensions."""


for _module in (ext_author, ext_install, ext_access, ext_calls):
    for _command in vars(_module).values():
        if isinstance(_command, click.Command):
            ext.add_command(_command)
