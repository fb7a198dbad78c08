"""Real servers for tests: PostgreSQL, PgBouncer, Redis and an S3-compatible store.

A shared server comes from a URL in the environment (`TEST_POSTGRES_URL`, `TEST_REDIS_URL`), else
from a container where a Docker engine runs, else from local programs, which are installed when
they are missing. A test that stops or restarts a server starts one of its own, from local programs.

`python -m tests.support.servers` installs the programs ahead of time.
"""

import contextlib
import fcntl
import functools
import json
import os
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
import pytest

from tenure.testing.chaos import servers
from tenure.testing.chaos.servers import PASSWORD, at_port, free_port

_CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "tenure-tests")
_UNPACKED = _CACHE / "debian"
_NO_RETRY = {"max_retries": 0}
_ROOT = os.geteuid() == 0
_NEVER_INSTALLED = {"prometheus"}  # Installing it would start a service.
_PACKAGES = {  # A program's package in Debian, and in conda-forge.
    "initdb": ("postgresql", "postgresql"),
    "pgbouncer": ("pgbouncer", None),
    "redis-server": ("redis-server", "redis-server"),
    "docker-registry": ("docker-registry", None),
    "dbus-daemon": ("dbus-daemon", "dbus"),
    "gnome-keyring-daemon": ("gnome-keyring", None),
    "bwrap": ("bubblewrap", "bubblewrap"),
    "git": ("git", "git"),
    "node": ("nodejs", "nodejs"),
    "npm": ("npm", "nodejs"),
    "chromium": ("chromium", None),
    "firefox-esr": ("firefox-esr", None),
    "promtool": ("prometheus", None),
    "docker-compose": (None, "docker-compose"),
    "systemd-analyze": ("systemd", None),
    "weed": (None, "seaweedfs>=4.18"),
}


# ---- Programs ----


@functools.cache
def program(name):
    debian, conda = _PACKAGES[name]
    _CACHE.mkdir(parents=True, exist_ok=True)
    with open(_CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if debian and not _find(name):
            _from_debian(debian, unpack=not conda)
        if conda and not _find(name):
            _from_conda(conda)
    found = _find(name)
    assert found, f"The tests need `{name}` on the PATH. It comes with {conda or debian}."
    return Path(found)


def _find(name):
    ours = [*_UNPACKED.glob("usr/*bin"), *_CACHE.glob("*/bin")]
    places = [*servers.places(), "/usr/sbin", *ours]
    return shutil.which(name, path=os.pathsep.join(map(str, places)))


def _from_debian(package, unpack):
    if not shutil.which("apt-get"):
        return
    apt = ["apt-get", "-o", "DPkg::Lock::Timeout=120", "--no-install-recommends"]
    if _ROOT:
        subprocess.run([*apt, "-qq", "update"])
    if _ROOT and package not in _NEVER_INSTALLED:
        env = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
        subprocess.run([*apt, "-qq", "install", "-y", package], env=env)
    elif unpack:
        plan = subprocess.run([*apt, "-s", "install", package], capture_output=True, text=True)
        names = [line.split()[1] for line in plan.stdout.splitlines() if line.startswith("Inst ")]
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(["apt-get", "-qq", "download", *names], cwd=folder)
            for file in Path(folder).glob("*.deb"):
                subprocess.run(["dpkg", "-x", file, _UNPACKED], check=True)


def _from_conda(package):
    if tool := next(filter(shutil.which, ("micromamba", "mamba", "conda")), None):
        prefix = _CACHE / package.partition(">")[0]
        subprocess.run([tool, "create", "-q", "-y", "-p", prefix, "-c", "conda-forge", package])


# ---- Local servers ----


class _Installing:
    find = staticmethod(program)

    def restart(self):
        self.stop()
        self.start()

    def environment(self):
        libraries = os.pathsep.join(map(str, _UNPACKED.glob("usr/lib/*-linux-gnu")))
        return os.environ | ({"LD_LIBRARY_PATH": libraries} if libraries else {})


class Server(_Installing, servers.PrivateServer):
    pass


class Postgres(_Installing, servers.Postgres):
    pass


class Redis(_Installing, servers.Redis):
    pass


class PgBouncer(Server):
    """In transaction mode, with few server connections, so that clients do change hands."""

    user = Postgres.user

    def __init__(self, server_url):
        super().__init__()
        self._server_url, server = server_url, urlsplit(server_url)
        (self.folder / "users").write_text(f'"{server.username}" "{server.password}"\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host={server.hostname} port={server.port or 5432}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = plain\nauth_file = users\npool_mode = transaction\n"
            "default_pool_size = 3\nserver_round_robin = 1\nmax_client_conn = 300\n"
            "server_login_retry = 1\n"
        )

    def before(self, url):
        """The URL of the same database, through this pooler."""
        return at_port(url, self.port)

    def command(self):
        return [program("pgbouncer"), "pgbouncer.ini"]


class S3(Server):
    """SeaweedFS, which checks signatures. `env` holds what a client needs."""

    def __init__(self):
        super().__init__()
        keys = {"accessKey": "tenure", "secretKey": PASSWORD}
        identity = {"name": "tenure", "credentials": [keys], "actions": ["Admin", "Read", "Write"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self._ports = [
            f"-{part}.port{kind}={free_port()}"
            for part in ("master", "volume", "filer")
            for kind in ("", ".grpc")
        ]
        self._ports += [f"-s3.port={self.port}", f"-s3.port.grpc={free_port()}"]
        self.env = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": "tenure",
            "AWS_SECRET_ACCESS_KEY": PASSWORD,
        }

    def command(self):
        address = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", *self._ports]
        small = ["-master.volumeSizeLimitMB=64", "-volume.max=100", "-volume.minFreeSpace=0"]
        s3 = ["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-master.telemetry=false"]
        sockets = [f"-{part}.localSocket={self.folder}/{part}.sock" for part in ("filer", "s3")]
        return [program("weed"), "server", "-dir=.", *s3, *address, *small, *sockets]

    def is_up(self):
        from obstore.exceptions import BaseError
        from obstore.store import S3Store

        config = {name.lower(): value for name, value in self.env.items()}
        options = {"allow_http": True, "timeout": "5s"}
        store = S3Store("tenure", config=config, client_options=options, retry_config=_NO_RETRY)
        try:
            store.put("ping", b"ping")  # An administrator's first write makes the bucket.
        except (BaseError, OSError):
            return False
        return True


@contextlib.contextmanager
def new_database(server_url):
    """Yields the URL of an empty database."""
    name = f"test_{uuid.uuid4().hex}"
    sql(server_url, f"CREATE DATABASE {name}")
    try:
        yield urlsplit(server_url)._replace(path=f"/{name}").geturl()
    finally:
        sql(server_url, f"DROP DATABASE {name} WITH (FORCE)")


def sql(url, statement, *parameters):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement, parameters or None)
        return cursor.fetchall() if cursor.description else None


# ---- Fixtures ----


@functools.cache
def _docker_runs():
    if not shutil.which("docker"):
        return False
    return subprocess.run(["docker", "info"], capture_output=True).returncode == 0


@pytest.fixture(scope="session")
def bubblewrap():
    """Puts it on the PATH, where hosts look for it."""
    with pytest.MonkeyPatch.context() as patch:
        if (folder := str(program("bwrap").parent)) not in os.get_exec_path():
            patch.setenv("PATH", os.environ["PATH"] + os.pathsep + folder)
        yield


@pytest.fixture(scope="session")
def postgres_server():
    """The URL of the server that this run's tests share, as a user who may create databases."""
    if url := os.environ.get("TEST_POSTGRES_URL"):
        yield url
    elif _docker_runs():
        from testcontainers.postgres import PostgresContainer

        container = PostgresContainer("postgres:17", "tenure", PASSWORD, driver=None)
        with container.with_command("-c fsync=off -c max_connections=300"):
            yield container.get_connection_url()
    else:
        with Postgres() as server:
            yield server.url


@pytest.fixture(scope="session")
def redis_url():
    if url := os.environ.get("TEST_REDIS_URL"):
        yield url
    elif _docker_runs():
        from testcontainers.redis import RedisContainer

        with RedisContainer("redis:7", password=PASSWORD) as container:
            host, port = container.get_container_host_ip(), container.get_exposed_port(6379)
            yield f"redis://:{PASSWORD}@{host}:{port}"
    else:
        with Redis() as server:
            yield server.url


@pytest.fixture(scope="session")
def pgbouncer(postgres_server):
    with PgBouncer(postgres_server) as server:
        yield server


@pytest.fixture(scope="session")
def s3_server():
    with S3() as server:
        yield server


@pytest.fixture
def postgres_url(postgres_server):
    """An empty database."""
    with new_database(postgres_server) as url:
        yield url


@pytest.fixture
def pgbouncer_url(pgbouncer, postgres_url):
    """The same database as `postgres_url`, through PgBouncer."""
    return pgbouncer.before(postgres_url)


if __name__ == "__main__":
    for name in _PACKAGES:
        print(program(name))
