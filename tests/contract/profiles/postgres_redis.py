"""Two hosts, with Redis. The tests talk to the one that runs no agent, so everything crosses."""

from contextlib import asynccontextmanager

import tenure
from tests.contract.agents import AGENTS
from tests.support.servers import new_database


@asynccontextmanager
async def runtime(request, folder, **settings):
    with new_database(request.getfixturevalue("postgres_server")) as url:
        settings |= {"store": url, "redis": request.getfixturevalue("redis_url")}
        async with (
            tenure.open(AGENTS, home=folder / "owner", **settings),
            tenure.open({}, home=folder / "gateway", **settings) as gateway,
        ):
            yield gateway
