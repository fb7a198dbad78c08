"""A real server that gets killed, and an official client that Node runs against it."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support import npm
from tests.support.servers import program


class Server:
    """The test holds the listening socket, so that a restarted server has the same address."""

    def __init__(self, listener, workers=0, **env):
        self._env = {"WORKERS": str(workers), **env}
        self._fd, self.url = listener.fileno(), f"http://127.0.0.1:{listener.getsockname()[1]}"

    def start(self):
        command = [sys.executable, "-m", "tests.integrations.front_ends.chat_app", str(self._fd)]
        self._process = subprocess.Popen(command, pass_fds=[self._fd], env=os.environ | self._env)

    def kill(self):
        self._process.kill()
        self._process.wait()


class Browser:
    def __init__(self, process, url):
        self._process, self._url = process, url

    def start(self, say=None, page="first", user="ann", **parameters):
        run = {"page": page, "url": f"{self._url}/{user}", "say": say, **parameters}
        print(json.dumps(run), file=self._process.stdin, flush=True)

    def hear(self):
        return json.loads(self._process.stdout.readline())

    def hear_of(self, text):
        while self.hear()["delta"] != text:
            pass

    def finish(self):
        deltas = []
        while "delta" in (heard := self.hear()):
            deltas.append(heard["delta"])
        return heard | {"deltas": deltas}

    def run(self, say=None, **how):
        self.start(say, **how)
        ended = self.finish()
        assert ended["error"] is None
        return ended

    def answer(self, asked, payload, status="resolved", **how):
        entry = {"interruptId": asked["asks"][0]["id"], "status": status, "payload": payload}
        return self.run(resume=[entry], **how)


@pytest.fixture
def server(world, request):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = Server(listener, getattr(request, "param", 0))
        server.start()
        yield server
        server.kill()


@contextmanager
def browsing(script, packages, url):
    command = [program("node"), Path(__file__).with_name(script), npm.installed(*packages)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as node:
        try:
            yield Browser(node, url)
        finally:
            node.kill()
