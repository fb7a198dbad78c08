"""A runtime for one call from the shell or over MCP: the home's own host, or else a brief one."""

from __future__ import annotations

import asyncio
import fcntl
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO

from tenure.api.runtime import Runtime
from tenure.api.service import Caller
from tenure.extensions.files import private_folder
from tenure.host.client import connect
from tenure.host.endpoint import find_endpoint
from tenure.host.host import Host
from tenure.host.settings import load_settings
from tenure.kernel.errors import Conflict

_PATIENCE_SECONDS = 10.0
_LOOK_SECONDS = 0.02


@asynccontextmanager
async def lodging(home: Path, caller: Caller) -> AsyncIterator[Runtime]:
    """A brief host takes in the calls that come meanwhile, and stays until they have ended.

    Guests share a lock that the host must have alone before it stops, so none arrives too late.
    """
    give_up = time.monotonic() + _PATIENCE_SECONDS
    while True:
        async with AsyncExitStack() as held:
            guests = held.enter_context((private_folder(home / "extensions") / "guests").open("a"))
            await _lock(guests, fcntl.LOCK_SH)
            if find_endpoint(home):
                way = connect(home=home, tenant=caller.tenant, user=caller.name)
                yield await held.enter_async_context(way)
                return
            socket = Path(held.enter_context(tempfile.TemporaryDirectory()), "socket")
            settings = load_settings({"home": home, "socket": socket})
            host = Host({}, replace(settings, listen=None), takes_tool_calls=True)
            try:
                await held.enter_async_context(host)
            except Conflict as taken:  # perhaps by a host that is only just starting
                if time.monotonic() > give_up:
                    raise Conflict(
                        f"{taken.message} It is not listening, so it cannot take this call.",
                        "Start it with the setting listen, such as TENURE_LISTEN=127.0.0.1:0.",
                    ) from None
            else:
                try:
                    yield host.runtime(caller)
                finally:
                    fcntl.flock(guests, fcntl.LOCK_UN)
                    await _lock(guests, fcntl.LOCK_EX)
                return
        await asyncio.sleep(_LOOK_SECONDS)


async def _lock(file: IO[str], kind: int) -> None:
    while True:
        try:
            return fcntl.flock(file, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            await asyncio.sleep(_LOOK_SECONDS)  # flock cannot be awaited
