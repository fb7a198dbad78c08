"""Real sidecar processes, and what it takes to be let in to one."""

import asyncio
import os
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import trustme

import tenure
from tenure.host.endpoint import find_endpoint
from tenure.protocol.server import tokens
from tests.support.waiting import DEADLINE, eventually

ROOT = Path(__file__).parents[2]
TENURE = [sys.executable, "-m", "tenure"]
APP = "tests.protocol.app:AGENTS"
CONTRACT_APP = "tests.contract.agents:AGENTS"
ROOMY = {"frame_max_bytes": 64 * 1024 * 1024}
"""So that a content's own limit is the first that a test meets, as it is embedded."""


def environment(**settings):
    variables = {f"TENURE_{key.upper()}": str(value) for key, value in settings.items()}
    return os.environ | {"PYTHONPATH": str(ROOT)} | variables


class Sidecar:
    def __init__(self, app, home, settings):
        self.app, self.home, self.settings = app, home, settings
        self.log = home.with_name(f"{home.name}.log")
        self.process = None

    async def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [*TENURE, "serve", self.app, "--home", self.home],
                env=environment(**self.settings),
                stdin=subprocess.DEVNULL,
                stderr=log,
            )

        def listening():
            assert self.process.poll() is None, self.log.read_text()
            return find_endpoint(self.home)

        endpoint = await eventually(listening)
        self.url, self.token = endpoint.url, endpoint.token

    async def stop(self):
        self.process.terminate()
        return await asyncio.to_thread(self.process.wait, DEADLINE)

    def kill(self):
        self.process.kill()
        self.process.wait()

    async def crash_and_restart(self):
        self.kill()
        await self.start()


@asynccontextmanager
async def sidecar(app, home, **settings):
    host = Sidecar(app, home, settings)
    try:
        await host.start()
        yield host
    finally:
        host.kill()


def configured_token(**grant):
    """A token, and its entry for the setting `tokens`."""
    token = tokens.new_token()
    return token, tokens.entry(tokens.digest_of(token), tenure.Grant(**grant))


def certificates(folder):
    """TLS settings for 127.0.0.1, and the file of the authority that signed them."""
    authority = trustme.CA()
    leaf = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    leaf.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    leaf.private_key_pem.write_to_path(folder / "key.pem")
    return {"tls_cert": folder / "cert.pem", "tls_key": folder / "key.pem"}, folder / "ca.pem"
