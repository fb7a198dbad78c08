"""examples/chat.py, with the real client against a small server that speaks its protocol."""

import json
import runpy
import threading
from functools import reduce
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import tenure
from tests.conftest import ROOT


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
        self.server.asked.append([message["content"] for message in messages[1:]])
        choices = [{"delta": {"content": word}} for word in ("You ", "said ")]
        if len(self.server.asked) > self.server.breaks:
            choices += [{"delta": {"content": messages[-1]["content"]}, "finish_reason": "stop"}]
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for choice in choices:
            self.wfile.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())


@pytest.fixture
def model(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as server:
        server.asked, server.breaks = [], 0
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.shutdown()


async def talk(text):
    """In a runtime of its own. Returns what was streamed, and the result."""
    example = runpy.run_path(str(ROOT / "examples/chat.py"))
    async with example["client"], tenure.open(example["chat"]) as runtime:
        session = runtime.session("s")
        id = (await session.send(text)).input_id
        deltas = [delta async for delta in session.stream(id)]
        streamed = reduce(lambda so_far, delta: delta.apply(so_far), deltas, "")
        return streamed, (await session.result(id)).output


async def test_it_streams_and_remembers_across_a_restart(model):
    assert await talk("one") == ("You said one", "You said one")
    await talk("two")
    assert model.asked == [["one"], ["one", "You said one", "two"]]


async def test_a_reply_that_breaks_off_is_asked_for_again_and_not_shown_twice(model):
    model.breaks = 1
    assert await talk("one") == ("You said one", "You said one")
    assert len(model.asked) == 2
