from contextlib import asynccontextmanager

import tenure
from tests.protocol.hosts import CONTRACT_APP, ROOMY, certificates, configured_token, sidecar


@asynccontextmanager
async def runtime(request, folder, **settings):
    tls, ca = certificates(folder)
    token, entry = configured_token(role="operator", all_tenants=True)
    async with (
        sidecar(CONTRACT_APP, folder / "home", tokens=entry, **tls | ROOMY | settings) as host,
        tenure.connect(host.url, token=token, ca=ca) as runtime,
    ):
        yield runtime
