"""DBOS: a turn is a workflow, called directly, since a queue would add writes and polling."""

import asyncio
import contextlib
import sqlite3
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor

from dbos import DBOS, SetWorkflowID

from benchmarks.systems import STEPS, RunTurn, charge


@DBOS.step()
def add_one(number: int) -> int:
    return number + 1


@DBOS.workflow()
def turn(number: int) -> int:
    for _ in STEPS:
        number = add_one(number)
    return number


@DBOS.step()
async def add_one_async(number: int) -> int:
    return number + 1


@DBOS.workflow()
async def turn_async(number: int) -> int:
    for _ in STEPS:
        number = await add_one_async(number)
    return number


@contextlib.asynccontextmanager
async def connect(
    server: str | None, threads: int = 0, pool: int = 20, wal: bool = True
) -> AsyncIterator[RunTurn]:
    """Uses the sync API on so many `threads`, or with none, the async API."""
    loop = asyncio.get_running_loop()
    with _launched(server, pool, wal), ThreadPoolExecutor(threads or 1) as executor:
        if threads:
            yield lambda _, number: loop.run_in_executor(executor, turn, number)
        else:
            yield lambda _, number: turn_async(number)


@contextlib.contextmanager
def _launched(server: str | None, pool: int = 20, wal: bool = True) -> Iterator[None]:
    if wal and not server:
        # DBOS leaves the journal mode as it finds it, and `synchronous` at its default, FULL.
        with contextlib.closing(sqlite3.connect("dbos.db")) as database:
            database.execute("PRAGMA journal_mode=WAL")
    DBOS(
        config={
            "name": "bench",
            "system_database_url": server or "sqlite:///dbos.db",
            "sys_db_pool_size": pool,
            "application_version": "1",
            "enable_otlp": False,
            "log_level": "WARNING",
        }
    )
    DBOS.launch()
    try:
        yield
    finally:
        DBOS.destroy()


@DBOS.workflow()
def pay() -> str:
    return DBOS.run_step({"name": "charge"}, charge)


async def checkout(server: str | None, recovering: bool) -> None:
    def run() -> None:
        with _launched(server):
            if recovering:  # Launching resumes pending workflows.
                DBOS.retrieve_workflow("checkout").get_result(polling_interval_sec=0.05)
            else:
                with SetWorkflowID("checkout"):
                    pay()

    await asyncio.to_thread(run)
