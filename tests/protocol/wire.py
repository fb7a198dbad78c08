"""A client that shares no code with Tenure's, to say exactly what a test wants said."""

import asyncio
import json
from contextlib import asynccontextmanager
from itertools import count

from websockets.asyncio.client import connect

from tests.support.waiting import DEADLINE


class Wire:
    def __init__(self, send, receive):
        self.send, self._receive = send, receive
        self.heard = []
        """Notifications, in order."""
        self._answers, self._ids = {}, count(1)

    async def next(self):
        return json.loads(await asyncio.wait_for(self._receive(), DEADLINE))

    async def start(self, method, /, **params):
        id = next(self._ids)
        await self.send(request(id, method, **params))
        return id

    async def answer(self, id):
        while id not in self._answers:
            await self._take()
        return self._answers.pop(id)

    async def ask(self, method, /, **params):
        return await self.answer(await self.start(method, **params))

    async def call(self, method, /, **params):
        answer = await self.ask(method, **params)
        assert "error" not in answer, answer
        return answer["result"]

    async def refusal(self, method, /, **params):
        return code_of(await self.ask(method, **params))

    async def initialize(self, **params):
        return await self.call("initialize", **{"protocolVersion": "1.1"} | params)

    async def hear(self, method, **wanted):
        """Waits for a notification with these parameters."""
        while True:
            for note in self.heard:
                if note["method"] == method and wanted.items() <= note["params"].items():
                    return note["params"]
            await self._take()

    async def _take(self):
        message = await self.next()
        if "method" in message:
            self.heard.append(message)
        else:
            self._answers[message["id"]] = message


def request(id, method, /, **params):
    return json.dumps({"jsonrpc": "2.0", "id": id, "method": method, "params": params}).encode()


def code_of(answer):
    return answer["error"]["data"]["code"] if "error" in answer else None


def bearer(token):
    return {"Authorization": f"Bearer {token}"} if token else {}


def lines(reader, writer):
    async def send(frame):
        writer.write(frame + b"\n")
        await writer.drain()

    return Wire(send, reader.readline)


@asynccontextmanager
async def over_unix(path):
    reader, writer = await asyncio.open_unix_connection(path, limit=2**26)
    try:
        wire = lines(reader, writer)
        wire.writer = writer
        yield wire
    finally:
        writer.transport.abort()


@asynccontextmanager
async def over_websocket(url, token, headers=None, **options):
    address = f"ws{url.removeprefix('http')}/rpc"
    headers = bearer(token) | (headers or {})
    options |= {"proxy": None, "max_size": None, "close_timeout": 0.1}
    async with connect(address, additional_headers=headers, **options) as socket:

        async def send(frame):
            await socket.send(frame, text=frame.isascii())

        wire = Wire(send, socket.recv)
        wire.socket = socket
        yield wire
