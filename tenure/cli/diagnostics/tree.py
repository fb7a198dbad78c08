"""`tenure tree` and `tenure kill`: the live supervision tree."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import click
from rich.text import Text

from tenure.api.runtime import Runtime
from tenure.cli.blockers import NO_HOST, has_no_host
from tenure.cli.describe import STYLES, clip, duration, one_line, print_lines
from tenure.cli.options import with_runtime
from tenure.cli.output import json_option, print_json, say, wants_json
from tenure.kernel.errors import NotFound
from tenure.supervision.actor import Node

CHILDREN_SHOWN = 20

HEADINGS = ("ACTOR", "STATUS", "UPTIME", "RESTARTS", "MAILBOX", "")


@click.command()
@click.option("--filter", "text", help="Only actors with this in path, status, state or error.")
@click.option("--troubled", is_flag=True, help="Only restarted, down, failed or quarantined ones.")
@click.option(
    "--limit",
    type=click.IntRange(0),
    help=f"Fold a branch after so many children.  [default: {CHILDREN_SHOWN}; with --json, never]",
)
@click.option("--all", "unfolded", is_flag=True, help="Fold nothing.")
@json_option
@with_runtime
async def tree(
    runtime: Runtime, text: str | None, troubled: bool, limit: int | None, unfolded: bool
) -> None:
    """Print the supervision tree. Idle and waiting sessions have no actor."""
    if limit is None and not wants_json():
        limit = CHILDREN_SHOWN
    limit = None if unfolded else limit

    def wanted(node: Node) -> bool:
        stuck = node.detail.get("state") == "FAILED" or node.detail.get("quarantined")
        in_trouble = bool(node.restarts or node.status != "running" or stuck)
        return matches(node, text or "") and (in_trouble or not troubled)

    if text or troubled:
        whole = await runtime.tree()
        root = filter_tree(whole, wanted, limit) or replace(whole, children=[])
    else:
        root = await runtime.tree(limit=limit)
    if has_no_host(runtime):
        click.echo(NO_HOST.format(what="actors"), err=True)
    if wants_json():
        print_json(root)
    else:
        print_lines(tree_lines(root))


@click.command()
@click.argument("path")
@json_option
@with_runtime
async def kill(runtime: Runtime, path: str) -> None:
    """End an actor, so that its supervisor restarts it.

    PATH is as in the tree, such as /journal or /sessions/default/ID.
    """
    if not path.startswith("/"):
        raise NotFound(
            f"{path!r} is not an actor's path.", f"A session is at /sessions/default/{path}."
        )
    if has_no_host(runtime):
        raise NotFound(
            "No host is listening on this home.",
            "Name one with --home or --url. An embedded host listens if it has the setting listen.",
        )
    await runtime.kill(path)
    say(f"Killed {path}. Its supervisor restarts it.", {"killed": path})


def matches(node: Node, text: str) -> bool:
    fields = (node.path, node.status, node.last_error, node.detail.get("state"))
    return any(text.casefold() in field.casefold() for field in fields if field)


def filter_tree(node: Node, wanted: Callable[[Node], bool], limit: int | None) -> Node | None:
    """The wanted actors, and the supervisors above them."""
    kept = [found for child in node.children if (found := filter_tree(child, wanted, limit))]
    if not kept and not wanted(node):
        return None
    return replace(node, children=kept[:limit], hidden=len(kept) - len(kept[:limit]))


def tree_lines(root: Node) -> Iterator[Text]:
    rows = [[Text(heading, "bold") for heading in HEADINGS], *(row for _, row in tree_rows(root))]
    widths = [max(cell.cell_len for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        for cell, width in zip(row[:-1], widths, strict=False):
            cell.pad_right(width - cell.cell_len)
        line = Text("  ").join(row)
        line.rstrip()
        yield line


def tree_rows(
    node: Node, parent: str = "", branch: str = "", below: str = ""
) -> Iterator[tuple[str | None, list[Text]]]:
    """Each row's cells, with its actor's path. The row that stands for folded actors has none."""
    name = one_line(node.path.removeprefix(parent) or node.path)
    cells = [
        Text.assemble((branch, "dim"), (name, "bold" if node.strategy else "")),
        Text(one_line(node.status), STYLES.get(node.status, "")),
        Text(duration(node.uptime)),
        Text(str(node.restarts), "red" if node.restarts else "dim"),
        Text(str(node.mailbox), "" if node.mailbox else "dim"),
        _notes(node),
    ]
    yield node.path, cells
    prefix = f"{node.path.rstrip('/')}/"
    for child in node.children:
        last = child is node.children[-1] and not node.hidden
        fork, stem = ("└─ ", "   ") if last else ("├─ ", "│  ")
        yield from tree_rows(child, prefix, below + fork, below + stem)
    if node.hidden:
        folded = Text(f"{below}└─ … {node.hidden:,} more", "dim")
        yield None, [folded, *(Text() for _ in HEADINGS[1:])]


def _notes(node: Node) -> Text:
    detail, notes = node.detail, []
    if node.strategy:
        notes.append(Text(node.strategy, "dim"))
    if state := detail.get("state"):
        notes.append(Text(state, STYLES.get(state, "")))
        if detail["turn_seconds"] is not None:
            notes[-1].append(f" for {duration(detail['turn_seconds'])}")
        if detail["queued"]:
            notes.append(Text(f"{detail['queued']} queued"))
    else:
        for key, value in detail.items():
            if value not in (None, False):
                value = f"{value / 2**20:,.0f} MiB" if key == "memory" else value
                words = f"{key.replace('_', ' ')}{'' if value is True else f': {value}'}"
                notes.append(Text(clip(words), "red" if key == "read_only" else "dim"))
    if node.last_error:
        notes.append(Text(f"last error: {clip(node.last_error)}", "red"))
    return Text(", ").join(notes)
