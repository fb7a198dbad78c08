import json
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from tenure.host.host import Host
from tenure.host.settings import load_settings
from tenure.host.storage.stores import opened
from tests.observability.app import agent
from tests.protocol.hosts import TENURE
from tests.support.waiting import DEADLINE, eventually

APP = "tests.observability.app:agent"
QUICK = {"probe_interval": 0.05, "probe_timeout": 30}
"""Probes are frequent, and none runs out of time on a loaded machine."""


def host_of(home, adapt=None, **settings):
    return Host({"default": agent}, load_settings({"home": home} | QUICK | settings), adapt)


async def ask(runtime, text, session="s"):
    receipt = await runtime.session(session).send(text)
    return await runtime.session(session).result(receipt.input_id)


async def becomes(host, state):
    await eventually(lambda: host.lifecycle.state == state)


def host_log(home):
    with opened(load_settings({"home": home})) as stores:
        return [{"seq": seq} | json.loads(body) for seq, body in stores.store.host_log(1000)]


def logged(caplog, event):
    lines = [json.loads(record.message) for record in caplog.records if record.name == "tenure"]
    return [line for line in lines if line["event"] == event]


def command(*arguments, **options):
    line = [*TENURE, *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=DEADLINE, **options)


async def get(url, token=None, **headers):
    headers |= {"Authorization": f"Bearer {token}"} if token else {}
    async with httpx.AsyncClient(trust_env=False, verify=False, timeout=DEADLINE) as client:
        return await client.get(url, headers=headers)


@contextmanager
def web_service():
    """It answers with its `status`, and keeps what was `posted`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(server.status)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def do_POST(self):
            server.posted.append((self.path, self.rfile.read(int(self.headers["Content-Length"]))))
            self.do_GET()

        def log_message(self, *line):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status, server.posted = 200, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
