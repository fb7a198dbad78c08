"""PostgreSQL, Ray and gateways in a network namespace. Tests reach in by Unix sockets."""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, asynccontextmanager, contextmanager
from pathlib import Path

import tenure
from tenure.host.endpoint import find_endpoint
from tests.protocol.hosts import ROOT, TENURE, environment
from tests.support.isolation import beside, isolated
from tests.support.servers import program
from tests.support.waiting import eventually

PATIENCE = 240
"""Ray starts several Python processes for a node, which a loaded machine makes slow."""


class Rig:
    def __init__(self, servers, folder, resources):
        self._servers, self.folder, self._resources = servers, folder, resources
        about = json.loads(servers.stdout.readline())
        self.pid, self.store, self.address = servers.pid, about["store"], about["address"]
        self.variables = about["variables"]

    def tell(self, method, *arguments):
        """Calls a method of the `PrivateCluster`."""
        print(json.dumps([method, *arguments]), file=self._servers.stdin, flush=True)
        answer = self._servers.stdout.readline()
        assert answer, f"The cluster failed at {method}."
        return json.loads(answer)

    def start_cluster(self, *others):
        self.tell("start_head")
        self.tell("add", *others)

    def environment(self, **settings):
        usual = {"store": self.store, "backend": "ray", "ray_address": self.address}
        return environment(**usual | settings) | self.variables

    def run(self, *command, env=None):
        return subprocess.run(
            beside(self.pid, *map(str, command)),
            env=env or self.environment(),
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )

    def sql(self, query):
        ask = "import sys, json, psycopg; c = psycopg.connect(sys.argv[1]); "
        ask += "print(json.dumps(c.execute(sys.argv[2]).fetchall()))"
        return json.loads(self.run(sys.executable, "-c", ask, self.store, query).stdout)

    async def gateway(self, app, **settings):
        gateway = Gateway(self, app, settings)
        self._resources.callback(gateway.kill)

        def serving():
            assert gateway.process.poll() is None, gateway.log.read_text()
            return "Serving at" in gateway.log.read_text()

        await eventually(serving, PATIENCE)
        return gateway


class Gateway:
    def __init__(self, rig, app, settings):
        self._rig, self.home = rig, Path(tempfile.mkdtemp(prefix=".", dir=rig.folder))
        self.log = self.home / "log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                beside(rig.pid, *TENURE, "serve", app),
                env=rig.environment(home=self.home, socket=self.home / "socket", **settings),
                cwd=rig.folder,
                stdin=subprocess.DEVNULL,
                stderr=log,
            )

    def connect(self):
        return tenure.connect(f"unix:{self.home / 'socket'}")

    async def is_ready(self):
        get = "import sys, http.client as h; c = h.HTTPConnection(sys.argv[1]); "
        get += "c.request('GET', '/readyz'); print(c.getresponse().status)"
        place = find_endpoint(self.home).url.removeprefix("http://")
        answer = await asyncio.to_thread(self._rig.run, sys.executable, "-Ic", get, place)
        return {200: True, 503: False}[int(answer.stdout)]

    async def stop(self):
        self.process.terminate()
        return await asyncio.to_thread(self.process.wait, PATIENCE)

    def kill(self):
        self.process.kill()
        self.process.wait()


@contextmanager
def rig():
    """Ray is not started yet."""
    program("initdb")  # Nothing can be installed from inside.
    with ExitStack() as resources:
        folder = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="tenure-")))
        servers = subprocess.Popen(
            isolated(sys.executable, "-m", "tests.on_ray.servers"),
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        yield Rig(resources.enter_context(servers), folder, resources)


@asynccontextmanager
async def on_three_nodes(app, **settings):
    with rig() as cluster:
        await asyncio.to_thread(cluster.start_cluster, "second", "third")
        async with (await cluster.gateway(app, **settings)).connect() as runtime:
            yield runtime
