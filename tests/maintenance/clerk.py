"""An agent that does as each input says, and what tests ask of the store that it ran on."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

import apsw

import tenure
from tests.cli import commands
from tests.support.servers import sql
from tests.support.world import World

LARGE = "x" * 100_000


async def clerk(turn):
    world, (verb, _, what) = World("."), turn.text.partition(" ")
    turn.state["turns"] = turn.state.get("turns", 0) + 1
    if verb == "ask" and await turn.approve("write", preview=what):
        await turn.effect("write", world.write, what)
    elif verb == "doubt":
        await turn.effect("write", _write_unsurely, world, what)
    elif verb == "recall":
        return [past.inputs for past in await turn.history()]
    elif verb == "delegate":
        return await turn.child("default", what)
    return turn.state["turns"]


def _write_unsurely(world, what):
    world.write(what)
    raise tenure.Uncertain


async def command(*arguments, status=0):
    """Beside a runtime on this loop."""
    return await asyncio.to_thread(commands.command, *map(str, arguments), status=status)


async def reported(*arguments):
    return await asyncio.to_thread(commands.reported, *map(str, arguments))


def stored_bytes():
    """Every value of every table, and every blob."""
    if url := os.environ.get("TENURE_STORE"):
        tables = sql(url, "SELECT tablename FROM pg_tables WHERE schemaname = 'tenure'")
        rows = [row for (table,) in tables for row in sql(url, f"SELECT * FROM tenure.{table}")]
    else:
        db = apsw.Connection(".tenure/tenure.db", apsw.SQLITE_OPEN_READONLY)
        tables = list(
            db.execute("SELECT name FROM sqlite_schema WHERE type = 'table' AND rootpage")
        )
        rows = [row for (table,) in tables for row in db.execute(f"SELECT * FROM {table}")]
        db.close()
    return repr([rows, *_contents(".tenure/blobs").values()])


def files_with(*words):
    """The home's files that hold any of the words."""
    files = _contents(".tenure").items()
    return [path for path, data in files if any(word.encode() in data for word in words)]


def _contents(folder):
    """The bytes of each file below a folder, from which a host may be removing some."""
    found = {}
    for parent, _, names in os.walk(folder):
        for path in filter(Path.is_file, (Path(parent, name) for name in names)):
            with suppress(FileNotFoundError):
                found[str(path)] = path.read_bytes()
    return found
