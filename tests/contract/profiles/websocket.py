from contextlib import asynccontextmanager

import tenure
from tests.protocol.hosts import CONTRACT_APP, ROOMY, sidecar


@asynccontextmanager
async def runtime(request, folder, **settings):
    async with (
        sidecar(CONTRACT_APP, folder / "home", **ROOMY | settings),
        tenure.connect(home=folder / "home") as runtime,
    ):
        yield runtime
