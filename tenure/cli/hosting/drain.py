"""`tenure drain`: takes a node out of a Ray cluster."""

from __future__ import annotations

import click

from tenure.cli.output import json_option, say
from tenure.host.ray import gateway
from tenure.host.settings import load_settings


@click.command()
@click.argument("node")
@click.option("--ray-address", metavar="HOST:PORT", help="The head.  [default: the setting]")
@click.option(
    "--timeout",
    type=click.IntRange(1, 86_400),
    default=600,
    show_default=True,
    help="Seconds for running effects to end.",
)
@json_option
def drain(node: str, ray_address: str | None, timeout: int) -> None:
    """Move a Ray node's sessions away, and take it out of the cluster.

    NODE is its name as under /hosts in the tree, or its machine's host name.
    """
    gateway.drain(load_settings({"ray_address": ray_address}), node, timeout)
    say(f"{node} has left the cluster.", {"drained": node})
