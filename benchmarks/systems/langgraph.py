"""LangGraph: a session is a thread, a turn is one invocation, and a step is a node.

`durability="sync"` commits each node's checkpoint before the next starts. On SQLite, the savers
turn on WAL and leave `synchronous` at its default, FULL.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypedDict

from langgraph.graph import START, StateGraph

from benchmarks.systems import STEPS, RunTurn, charge

_FILE = "langgraph.db"


class _State(TypedDict):
    number: int


def add_one(state: _State) -> _State:
    return {"number": state["number"] + 1}


async def add_one_async(state: _State) -> _State:
    return {"number": state["number"] + 1}


@contextlib.asynccontextmanager
async def connect(server: str | None, threads: int = 0, pool: int = 0) -> AsyncIterator[RunTurn]:
    """Uses the sync API on so many `threads`, or with none, the async API, which has a `pool`."""
    if threads:
        with _saver(server) as saver, ThreadPoolExecutor(threads) as executor:
            saver.setup()
            graph, loop = _graph(add_one, saver), asyncio.get_running_loop()

            def turn(session: str, number: int) -> int:
                return int(graph.invoke({"number": number}, **_on(session))["number"])

            yield lambda session, number: loop.run_in_executor(executor, turn, session, number)
    else:
        async with _async_saver(server, pool) as saver:
            await saver.setup()
            graph = _graph(add_one_async, saver)

            async def turn_async(session: str, number: int) -> int:
                return int((await graph.ainvoke({"number": number}, **_on(session)))["number"])

            yield turn_async


async def checkout(server: str | None, recovering: bool) -> None:
    with _saver(server) as saver:
        builder = StateGraph(_State).add_node("charge", lambda state: charge() and state)
        graph = builder.add_edge(START, "charge").compile(saver)
        graph.invoke(None if recovering else {"number": 0}, **_on("checkout"))


def _graph(node: Any, saver: Any) -> Any:
    builder = StateGraph(_State).add_sequence([(name, node) for name in STEPS])
    return builder.add_edge(START, STEPS[0]).compile(saver)


def _on(session: str) -> dict[str, Any]:
    return {"config": {"configurable": {"thread_id": session}}, "durability": "sync"}


def _saver(server: str | None) -> contextlib.AbstractContextManager[Any]:
    if server:
        from langgraph.checkpoint.postgres import PostgresSaver

        return PostgresSaver.from_conn_string(server)
    from langgraph.checkpoint.sqlite import SqliteSaver

    return SqliteSaver.from_conn_string(_FILE)


@contextlib.asynccontextmanager
async def _async_saver(server: str | None, pool: int) -> AsyncIterator[Any]:
    if not server:
        from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

        async with AsyncSqliteSaver.from_conn_string(_FILE) as saver:
            yield saver
        return

    from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
    from psycopg.rows import dict_row
    from psycopg_pool import AsyncConnectionPool

    options = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
    connections: Any = AsyncConnectionPool(server, min_size=pool or 1, kwargs=options, open=False)
    async with connections:
        yield AsyncPostgresSaver(connections)
