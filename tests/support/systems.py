"""A `Runtime` on a `System` that has no host around it."""

from contextlib import nullcontext

from tenure import Runtime
from tenure.api.local import LocalService
from tenure.api.service import Caller
from tenure.host.assembly import service_parts


def runtime_of(system):
    async def nothing(*arguments):
        return {}

    parts = service_parts(
        system,
        trace=lambda key, command: nullcontext(),
        on_receipt=lambda receipt: None,
        erase=nothing,
        erase_tenant=nothing,
        diagnostics=nothing,
        reload=nothing,
    )
    return Runtime(LocalService(parts, Caller()))
