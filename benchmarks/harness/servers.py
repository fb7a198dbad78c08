"""Private servers on loopback, with their files in the working directory."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, build_opener

from tests.support.isolation import require_isolation

RESTATE_ADMIN = "http://127.0.0.1:9070"

_RESTATE_INGRESS = "http://127.0.0.1:8080"
_ENDPOINT = Path(".tenure", "endpoint.json")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextlib.contextmanager
def postgres() -> Iterator[str]:
    """Yields the URL of a new PostgreSQL. `fsync` and `synchronous_commit` are on by default."""
    initdb = _find("initdb", *sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True))
    data, port = Path("postgres").absolute(), free_port()
    data.mkdir(mode=0o700)
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
    if user:
        data.parent.chmod(0o711)
        shutil.chown(data, user)
    subprocess.run(
        [initdb, "--no-sync", "--auth=trust", "--username=bench", "--encoding=UTF8", data],
        check=True,
        user=user,
    )
    address = ["-h", "127.0.0.1", "-p", str(port)]
    with serving(
        [initdb.with_name("postgres"), "-D", data, *address, "-k", "", "-N", "200"],
        ready=lambda: _succeeds(initdb.with_name("pg_isready"), *address, "-U", "bench"),
        user=user,
    ):
        yield f"postgresql://bench@127.0.0.1:{port}/postgres"


@contextlib.contextmanager
def temporal() -> Iterator[str]:
    """Yields the address of Temporal's dev server, on a SQLite file with full durability."""
    program, port = _find("temporal", Path(sys.prefix, "temporal", "bin")), free_port()
    settings = [
        "--db-filename=temporal.db",
        "--sqlite-pragma=journal_mode=WAL",
        "--sqlite-pragma=synchronous=FULL",
        "--dynamic-config-value=frontend.enableServerVersionCheck=false",  # It would call home.
        "--dynamic-config-value=system.enableActivityEagerExecution=true",
        "--dynamic-config-value=system.enableEagerWorkflowStart=true",
        "--dynamic-config-value=matching.numTaskqueueReadPartitions=1",
        "--dynamic-config-value=matching.numTaskqueueWritePartitions=1",
    ]
    address = f"127.0.0.1:{port}"
    with serving(
        [program, "server", "start-dev", "--headless", "--ip=127.0.0.1", f"-p{port}", *settings],
        ready=lambda: _succeeds(program, "operator", "cluster", "health", f"--address={address}"),
        env=os.environ | {"TEMPORAL_VERSION_CHECK_DISABLED": "1"},
    ):
        yield address


@contextlib.contextmanager
def restate(partitions: int = 1, retention: str = "0s") -> Iterator[str]:
    """Yields the URL of a one-node Restate's ingress. Its log is synced to disk by default.

    `retention` is how long it keeps a finished invocation's journal. Restate's defaults report
    usage and listen on every address, so it runs only in an `isolated` benchmark.
    """
    require_isolation()
    installed = Path(sys.prefix, "restate").glob("node_modules/@restatedev/restate-server-*/bin")
    health = f"{_RESTATE_INGRESS}/restate/health"
    settings = {
        "DO_NOT_TRACK": "1",
        "RESTATE_DISABLE_TELEMETRY": "true",
        "RESTATE_BIND_IP": "127.0.0.1",
        "RESTATE_ADVERTISED_HOST": "127.0.0.1",
        "RESTATE_LISTEN_MODE": "tcp",
        "RESTATE_DEFAULT_NUM_PARTITIONS": str(partitions),
        "RESTATE_DEFAULT_JOURNAL_RETENTION": retention,
        "RESTATE_LOG_FILTER": "warn",
        "RESTATE_DISABLE_PROMETHEUS": "true",
        "RESTATE_ROCKSDB_DISABLE_STATISTICS": "true",
        "RESTATE_ROCKSDB_PERF_LEVEL": "disable",
        "RESTATE_SHUTDOWN_TIMEOUT": "1s",
    }
    with serving(
        [_find("restate-server", *installed), "--no-logo"],
        ready=lambda: _answers(f"{RESTATE_ADMIN}/deployments") and _answers(health),
        env=os.environ | settings,
    ):
        yield _RESTATE_INGRESS


@contextlib.contextmanager
def sidecar(app: str = "benchmarks.systems.tenure:agent") -> Iterator[str]:
    """Yields the URL of `tenure serve APP`, with the default home."""
    command = [sys.executable, "-m", "tenure", "serve", app]
    with serving(command, ready=_ENDPOINT.exists):
        yield endpoint()["url"]


def endpoint() -> dict[str, Any]:
    """The running sidecar's `url`, `token` and `pid`."""
    return dict(json.loads(_ENDPOINT.read_text()))


def _succeeds(*command: str | Path) -> bool:
    return subprocess.run(command, capture_output=True).returncode == 0


def _answers(url: str) -> bool:
    with contextlib.suppress(OSError), build_opener(ProxyHandler({})).open(url):
        return True
    return False


def _find(program: str, *also_in: Path) -> Path:
    found = shutil.which(program, path=os.pathsep.join([*os.get_exec_path(), *map(str, also_in)]))
    if not found:
        raise FileNotFoundError(f"`{program}` is not on the PATH; see docs/performance.md.")
    return Path(found).resolve()


@contextlib.contextmanager
def serving(
    command: Sequence[str | Path], ready: Callable[[], bool], **options: Any
) -> Iterator[None]:
    with subprocess.Popen(command, **options) as server:
        try:
            while not ready():
                if server.poll() is not None:
                    raise ChildProcessError(f"{command[0]} stopped before it was ready.")
                time.sleep(0.05)
            yield
        finally:
            server.send_signal(signal.SIGINT)
