"""Restate: a session is a virtual object, served by granian over HTTP/2 and called with aiohttp."""

import asyncio
import contextlib
import socket
import sys
import uuid
from collections.abc import AsyncIterator

import aiohttp
import restate
from granian.constants import HTTPModes, Interfaces
from granian.server.embed.asyncio import Server
from restate.serde import JsonSerde

from benchmarks.harness.servers import RESTATE_ADMIN, serving
from benchmarks.systems import STEPS, RunTurn, charge

_PORT = 9080
"""It is free, since the network namespace is new."""
_JSON = JsonSerde()  # The default would inspect the function's signature at every step.
_STEP = restate.RunOptions(serde=_JSON)
_ONE_ATTEMPT = restate.InvocationRetryPolicy(max_attempts=1, on_max_attempts="kill")

_session = restate.VirtualObject("session")


async def add_one(number: int) -> int:
    return number + 1


@_session.handler(input_serde=_JSON, output_serde=_JSON)
async def turn(ctx: restate.ObjectContext, number: int) -> int:
    for name in STEPS:
        number = await ctx.run_typed(name, add_one, _STEP, number)
    return number


@_session.handler()
async def pay(ctx: restate.ObjectContext, order: str) -> None:
    await ctx.run_typed("charge", charge)


@_session.handler(invocation_retry_policy=_ONE_ATTEMPT)
async def pay_once(ctx: restate.ObjectContext, order: str) -> None:
    await ctx.run_typed("charge", charge)


app = restate.app([_session])


@contextlib.asynccontextmanager
async def connect(
    server: str, input_ids: bool = False, embedded: bool = False, workers: int = 1
) -> AsyncIterator[RunTurn]:
    """The service is `embedded` in the caller's process, or else in `workers` of its own."""
    async with _service(embedded, workers), _client(server) as client:
        await _register(client)

        async def run_turn(session_id: str, number: int) -> int:
            key = {"idempotency-key": uuid.uuid4().hex} if input_ids else None
            path, body = f"/session/{session_id}/turn", b"%d" % number
            async with client.post(path, data=body, headers=key) as response:
                return int(await response.read())

        yield run_turn


async def checkout(server: str, recovering: bool, retries: bool = True) -> None:
    """The second call has the first one's key, so it waits for the invocation that was cut off."""
    async with _service(embedded=True), _client(server) as client:
        if not recovering:
            await _register(client)
        path = "/session/checkout/pay" if retries else "/session/checkout/pay_once"
        key = {"idempotency-key": "order"}
        await client.post(path, json="order", headers=key, raise_for_status=retries)


def _client(server: str) -> aiohttp.ClientSession:
    headers = {"content-type": "application/json"}
    return aiohttp.ClientSession(server, headers=headers, raise_for_status=True)


async def _register(client: aiohttp.ClientSession) -> None:
    """Returns once the ingress, which learns of a service after the admin API, has it."""
    await client.post(f"{RESTATE_ADMIN}/deployments", json={"uri": f"http://127.0.0.1:{_PORT}"})
    while not (await client.post("/session/probe/turn", json=0, raise_for_status=False)).ok:
        await asyncio.sleep(0.05)


@contextlib.asynccontextmanager
async def _service(embedded: bool, workers: int = 1) -> AsyncIterator[None]:
    if embedded:
        server = Server(app, port=_PORT, interface=Interfaces.ASGINL, http=HTTPModes.http2)
        running = asyncio.create_task(server.serve())
        try:
            yield
        finally:
            server.stop()
            await running
    else:
        options = ["--interface=asginl", "--http=2", f"--port={_PORT}", f"--workers={workers}"]
        with serving([sys.executable, "-m", "granian", *options, f"{__name__}:app"], _is_listening):
            yield


def _is_listening() -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", _PORT)) == 0
