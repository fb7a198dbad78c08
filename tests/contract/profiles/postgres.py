from contextlib import asynccontextmanager

import tenure
from tests.contract.agents import AGENTS
from tests.support.servers import new_database


@asynccontextmanager
async def runtime(request, folder, **settings):
    with new_database(request.getfixturevalue("postgres_server")) as url:
        async with tenure.open(AGENTS, home=folder / "home", store=url, **settings) as runtime:
            yield runtime
