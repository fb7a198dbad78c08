from contextlib import asynccontextmanager

import tenure
from tests.protocol.hosts import CONTRACT_APP, ROOMY, sidecar


@asynccontextmanager
async def runtime(request, folder, **settings):
    socket = folder / "socket"
    async with (
        sidecar(CONTRACT_APP, folder / "home", socket=socket, **ROOMY | settings),
        tenure.connect(f"unix:{socket}") as runtime,
    ):
        yield runtime
