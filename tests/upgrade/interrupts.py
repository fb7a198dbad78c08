"""Turns that b6b46e2 left at an `interrupt` with a schema, which it asked by approval.

`python -m tests.upgrade.interrupts` writes its home.
"""

import asyncio
import operator
import sys
import tempfile
from pathlib import Path
from typing import Annotated, TypedDict

from langgraph.graph import START, StateGraph
from langgraph.types import interrupt
from pydantic import BaseModel, field_validator

import tenure
import tests.integrations.conftest  # noqa: F401 - it keeps the frameworks from calling home
from tenure.integrations.langgraph import durable
from tests.upgrade.case import parked

HOME = Path(__file__).with_name("interrupts.tar.xz")
SESSIONS = "approved", "misanswered", "denied"


class Even(BaseModel):
    number: int

    @field_validator("number")
    @classmethod
    def is_even(cls, number):
        assert number % 2 == 0, "it is odd"
        return number


class Log(TypedDict):
    log: Annotated[list, operator.add]


def ask(state):
    return {"log": [interrupt("N?", response_schema=Even).number]}


def agent():
    graph = StateGraph(Log).add_node(ask).add_edge(START, "ask").compile()
    return durable(graph, step_nodes=["ask"])


async def leave_waiting(source):
    assert Path(tenure.__file__).is_relative_to(source), tenure.__file__
    async with tenure.open(agent()) as runtime:
        for session in map(runtime.session, SESSIONS):
            await session.send({"log": []}, input_id="m")
            await parked(session)


def write(scratch):
    from tests.upgrade.write import Release, packed, save, unpack_source

    release = Release(unpack_source("b6b46e2", scratch), scratch / "run")
    release.run("tests.upgrade.interrupts", release.source)
    save(HOME, packed(release.folder / "home"))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        from tests.upgrade.old_host import hide_paths

        hide_paths()
        asyncio.run(leave_waiting(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder))
