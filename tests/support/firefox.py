"""The system's Firefox, driven over WebDriver BiDi. Playwright needs a build of its own."""

import asyncio
import json
import os
import re
from contextlib import asynccontextmanager

from websockets.asyncio.client import connect

from tests.support.servers import program
from tests.support.waiting import DEADLINE, eventually

ENTER = "\ue007"


@asynccontextmanager
async def firefox(profile):
    """Gives its one tab. It looks up no name, so it can reach only an address that it is given."""
    profile.mkdir()
    (profile / "user.js").write_text('user_pref("network.dns.disabled", true);\n')
    options = "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port=0"
    with (log := profile / "log").open("w") as output:
        process = await asyncio.create_subprocess_exec(
            program("firefox-esr"), *options, stderr=output, env=os.environ | {"HOME": str(profile)}
        )
    try:
        address = await eventually(lambda: re.search(r"(ws://\S+)\n", log.read_text()))
        async with connect(f"{address[1]}/session", proxy=None, open_timeout=DEADLINE) as socket:
            yield await Tab(socket).open()
    finally:
        process.terminate()
        await process.wait()


class Tab:
    def __init__(self, socket):
        self._socket, self._context = socket, None
        self.errors = []
        """What the page has thrown, or logged as an error."""

    async def open(self):
        await self._call("session.new", capabilities={})
        await self._call("session.subscribe", events=["log.entryAdded"])
        self._context = (await self._call("browsingContext.create", type="tab"))["context"]
        return self

    async def go_to(self, url):
        await self._call(
            "browsingContext.navigate", context=self._context, url=url, wait="complete"
        )

    async def find(self, xpath):
        """Waits for an element that matches, also through a load of the page."""

        async def found():
            query = {"context": self._context, "locator": {"type": "xpath", "value": xpath}}
            answer = await self._exchange("browsingContext.locateNodes", query)
            return answer.get("result", {}).get("nodes")

        return (await eventually(found))[0]

    async def click(self, xpath):
        origin = {"type": "element", "element": {"sharedId": (await self.find(xpath))["sharedId"]}}
        press = [{"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp")]
        await self._act(
            "pointer", [{"type": "pointerMove", "x": 0, "y": 0, "origin": origin}, *press]
        )

    async def type(self, text):
        kinds = "keyDown", "keyUp"
        await self._act("key", [{"type": kind, "value": key} for key in text for kind in kinds])

    async def _act(self, device, actions):
        source = {"type": device, "id": device, "actions": actions}
        await self._call("input.performActions", context=self._context, actions=[source])

    async def _call(self, method, **params):
        answer = await self._exchange(method, params)
        assert answer["type"] == "success", answer
        return answer["result"]

    async def _exchange(self, method, params):
        await self._socket.send(json.dumps({"id": 1, "method": method, "params": params}))
        async with asyncio.timeout(DEADLINE):
            while (frame := json.loads(await self._socket.recv()))["type"] == "event":
                if frame["params"]["level"] == "error":
                    self.errors.append(frame["params"]["text"])
        return frame
