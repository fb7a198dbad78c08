import asyncio
from contextlib import asynccontextmanager

import tenure
from tests.protocol.hosts import CONTRACT_APP, ROOMY, sidecar
from tests.support import npm
from tests.typescript.package import project


@asynccontextmanager
async def runtime(request, folder, **settings):
    """Each call goes through the TypeScript client, installed from its tarball."""
    bridge, socket = project() / "bridge.js", folder / "socket"
    async with sidecar(CONTRACT_APP, folder / "home", **ROOMY | settings) as host:
        node = await asyncio.create_subprocess_exec(
            *("node", bridge, socket, host.url, host.token),
            stdout=asyncio.subprocess.PIPE,
            env=npm.environment(),
        )
        try:
            assert await node.stdout.readline() == b"ready\n"
            async with tenure.connect(f"unix:{socket}", reconnect_timeout=1) as runtime:
                yield runtime
        finally:
            node.kill()
            await node.wait()
