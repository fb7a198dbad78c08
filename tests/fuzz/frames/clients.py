"""The protocol, on a real host with SQLite: each answer is JSON-RPC, and no internal error."""

import asyncio
import json
from contextlib import AsyncExitStack, contextmanager
from itertools import count
from tempfile import TemporaryDirectory
from typing import Literal, get_args, get_origin
from unittest.mock import patch

from tenure import logs
from tenure.host.host import Host
from tenure.protocol import frames
from tenure.protocol.channel import LineChannel
from tenure.protocol.grants import Grant
from tenure.protocol.registry import METHODS, camel
from tenure.protocol.server.connection import Connection
from tenure.testing.runtime import scratch_settings
from tests.fuzz.mutation import lines

_INPUTS_A_HOST = 200
_DRAIN_SECONDS = 0.1
_VALUES = {
    **dict.fromkeys(["turn", "after_turn", "last", "before", "limit", "from_seq", "offset"], 1),
    **dict.fromkeys(
        ["since", "until", "after_time", "after_updated_at", "after_requested_at"], 2.5
    ),
    **dict.fromkeys(["budget", "session_budget", "amounts"], {"usd": 5}),  # noqa: RUF024
    **dict.fromkeys(["metadata", "client", "if_schedule"], {"a": "b"}),  # noqa: RUF024
    "session_id": "s",
    "new_id": "t",
    "agent": "echo",
    "policy": "queue",
    "delay": 0,
    "priority": 1,
    "after_seq": 1,
    "cron": "0 9 * * 1",
    "every": None,
    "tz": "Asia/Tokyo",
    "data": "aGk=",
    "media_type": "text/plain",
    "state": "IDLE",
    "outcome": "succeeded",
    "order": "id",
    "path": "/sessions",
    "kind": "approval",
    "decision": "allow",
}


def seeds():
    """Each method, with every parameter, after a session has been sent an input."""
    hello = {"protocolVersion": frames.VERSION, "capabilities": {"batches": True}}
    start = [_request("initialize", hello), _request("session.sendMessage", _SEND)]
    yield lines([start[0], [start[1], _request("session.result", _IDS | _COMMON)]])
    for name, method in METHODS.items():
        params = {camel(each.name): _value(each) for each in method.parameters}
        yield lines([*start, _request(name, params)])
    yield lines([*start, _request("session.list", {"order": "recent", "afterUpdatedAt": 9e9})])
    every = {"sessionId": "s", "name": "n", "content": 1, "every": 60}
    yield lines([*start, _request("schedule.set", every)])


_IDS = {"sessionId": "s", "inputId": "a"}
_SEND = _IDS | {"content": "hi"}
_COMMON = {"requestId": "r", "traceparent": f"00-{'1' * 32}-{'1' * 16}-01", "ifSession": {}}


def _request(method, params):
    return {"jsonrpc": "2.0", "id": method, "method": method, "params": params}


def _value(parameter):
    if get_origin(parameter.annotation) is Literal:
        return get_args(parameter.annotation)[0]
    return False if parameter.annotation is bool else _VALUES.get(parameter.name, "a")


@contextmanager
def fuzzing():
    async def echo(turn):
        return turn.inputs

    async def serve(data):
        nonlocal context
        if (number := next(numbers)) % _INPUTS_A_HOST == 0:
            await stack.aclose()
            settings = scratch_settings(stack.enter_context(TemporaryDirectory()), {})
            host = await stack.enter_async_context(Host({"echo": echo}, settings))
            context = host.server_context()
        reader, sent = asyncio.StreamReader(), _Writer()
        reader.feed_data(data)
        reader.feed_eof()
        channel = LineChannel(reader, sent, context.limits.frame_max_bytes)
        connection = Connection(context, Grant(f"t{number}", "operator"), channel)
        await connection.serve(drain_timeout=_DRAIN_SECONDS)
        return sent

    def feed(data):
        errors.clear()
        with patch.object(logs, "error", lambda event, **fields: errors.append(fields)):
            sent = loop.run_until_complete(serve(data))
        for error in errors:
            raise error.get("exc_info") or error.get("exception") or AssertionError(error)
        for batch in map(frames.parse, sent):
            for frame in batch if isinstance(batch, list) else [batch]:
                assert len(frame.keys() & {"result", "error", "method"}) == 1
                code = frame.get("error", {}).get("data", {}).get("code")
                assert code != "INTERNAL_ERROR", json.dumps(frame)

    stack, context, numbers, errors = AsyncExitStack(), None, count(), []
    with asyncio.Runner() as runner:
        (loop := runner.get_loop()).set_exception_handler(lambda _, error: errors.append(error))
        yield feed
        runner.run(stack.aclose())


class _Writer(list):
    write = list.append

    async def drain(self):
        pass
