"""Hosts the cases' agents, in an old release or in the present one."""

from contextlib import asynccontextmanager

import tenure
from tests.integrations.model_server import ModelServer
from tests.upgrade import conversations, failures, sessions, waits  # noqa: F401 - they fill CASES
from tests.upgrade.case import CASES


@asynccontextmanager
async def hosted(names, ledger, *, upgraded, **settings):
    """Yields a runtime and the cases that it hosts, by name."""
    with ModelServer() as model:
        model.script = conversations.script(ledger)
        cases = {name: CASES[name](ledger, model.url, upgraded=upgraded) for name in names}
        agents = {name: fn for case in cases.values() for name, fn in case.agents().items()}
        async with tenure.open(agents, **settings) as runtime:
            yield runtime, cases
