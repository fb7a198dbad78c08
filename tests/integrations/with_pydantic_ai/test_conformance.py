"""pydantic-ai's own suite for durable engines.

To recover a run, a new runtime starts on a home that holds the first one's commits up to a unit.
"""

from contextlib import closing
from itertools import count

import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

import tenure
from tenure.adapters.sqlite.store import SqliteStore
from tenure.host.storage.stores import STORE_FILE
from tenure.integrations.pydantic_ai import TenureDurability, durable
from tenure.integrations.transcript import NOTE
from tests.support.sessions import log


def is_unit(event):
    return event.payload.get("kind") in ("step", "effect") and event.payload["name"] != NOTE


class Engine:
    name = "Tenure"

    def __init__(self, folder, commits, stream):
        self._homes = (folder / f"home-{number}" for number in count())
        self._commits, self._stream = commits, stream

    def durability(self):
        return TenureDurability(stream=self._stream)

    async def run(self, agent, prompt):
        self._agent, self._prompt = durable(agent), prompt
        run = await self._finish(next(self._homes))
        self._first_commits, self._first_units = self._commits[:], self._units
        return run

    async def recover(self, run, *, after=None):
        last_seq, home = self._first_units[:after][-1].seq, next(self._homes)
        home.mkdir(mode=0o700)
        with closing(SqliteStore(home / STORE_FILE)) as store:
            for commit in self._first_commits:
                if commit.after.last_seq < last_seq:
                    assert store.append([commit]) == [True]
        return await self._finish(home)

    async def _finish(self, home):
        async with tenure.open(self._agent, home=home) as runtime:
            session = runtime.session("s")
            receipt = await session.send(self._prompt, input_id="m")
            result = await session.result("m")
            events = await log(session)
        assert receipt.duplicate == any(event.type == "turn.resumed" for event in events)
        self._units = [e for e in events if e.type == "item.completed" and is_unit(e)]
        output = result.output if result.error is None else RuntimeError(result.error)
        return EngineRun("s", output, [unit.payload["name"] for unit in self._units])


@pytest.fixture
def commits(monkeypatch):
    seen, append = [], SqliteStore.append

    def watched(store, appends):
        seen.extend(appends)
        return append(store, appends)

    monkeypatch.setattr(SqliteStore, "append", watched)
    return seen


class TestTenure(DurableEngineSuite):
    @pytest.fixture
    def engine(self, tmp_path, commits, request):
        # The suite's model for that one test cannot stream.
        return Engine(tmp_path, commits, stream="concurrent" not in request.node.name)
