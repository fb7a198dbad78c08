import json
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

import tenure
from tests.faults.crash.app import AGENTS
from tests.support.fixtures import world as world
from tests.support.waiting import DEADLINE


class App:
    """`tests.faults.crash.app`, as a process."""

    def __init__(self, settings):
        command = [sys.executable, "-m", "tests.faults.crash.app", json.dumps(settings)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, text=True, bufsize=1, **pipes)

    def hear(self):
        return self.process.stdout.readline().strip()

    def call(self, agent, method, **arguments):
        print(json.dumps([agent, method, arguments]), file=self.process.stdin)
        return self.hear()

    def send(self, agent, content="go", input_id="m"):
        receipt = self.call(agent, "send", content=content, input_id=input_id)
        assert "Receipt" in receipt and "rejected" not in receipt

    def end(self, how=signal.SIGKILL):
        self.process.send_signal(how)
        return self.process.wait(DEADLINE)


@pytest.fixture(params=["sqlite", "postgres"])
def settings(request, home):
    store = request.getfixturevalue("postgres_url") if request.param == "postgres" else None
    return {"home": str(home), "store": store}


@pytest.fixture
def launch(settings, world):
    """Starts the app, and unless told otherwise waits until it has recovered."""
    with ExitStack() as apps:

        def launch(wait=True, **more):
            app = App(settings | more)
            apps.enter_context(app.process)
            apps.callback(app.end)
            assert not wait or app.hear() == "ready"
            return app

        yield launch


@pytest.fixture
def reopen(settings, world):
    """The app's next start, in the test's own process so that it can be looked into."""
    return lambda **more: tenure.open(AGENTS, **settings | more)
