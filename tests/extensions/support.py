"""What the extension tests share: small extensions, and servers on loopback."""

import os
import re
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from http.server import ThreadingHTTPServer
from pathlib import Path

import psutil
from click.testing import CliRunner

from tenure.cli.main import tenure
from tenure.extensions.broker.grants import Grants, Review
from tenure.extensions.install import scaffold, signing
from tenure.extensions.install.installer import Installer
from tenure.extensions.install.release import pack
from tenure.extensions.manifest import MANIFEST, read_manifest
from tenure.extensions.profile import ExtensionProfile
from tenure.extensions.sandbox.permissions import Permissions, SandboxGrant
from tenure.host.settings import load_settings
from tenure.host.storage.stores import store_for_tokens

HERE = Path(__file__).parent
REPOSITORY = HERE.parent.parent
KIT = HERE / "kit"
TENURE = [sys.executable, "-m", "tenure"]
TIMEOUT = 60


def hello(folder, version="0.1.0", greeting="Hello"):
    """What `tenure ext init` makes, at another version if asked."""
    for name in (MANIFEST, "main.py"):
        (folder / name).unlink(missing_ok=True)
    scaffold.create(folder)
    edit(folder / MANIFEST, "0.1.0", version)
    edit(folder / "main.py", "Hello", greeting)
    return folder


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def signed_archive(folder, key, archive):
    signing.sign(folder, key)
    pack(folder, archive)
    return archive


def install(home, folder, *also, write=(), **options):
    """Installs the extension in `folder`, and allows it."""
    Installer(home).install(str(folder), **options)
    manifest = read_manifest(folder)
    resources = {command.resource for command in manifest.commands.values()} - {None}
    sandbox = SandboxGrant(asked=manifest.sandbox, added=Permissions(write=[*write]))
    terms = {f"{manifest.name}.{name}": each.terms for name, each in manifest.commands.items()}
    review = Review(None, terms, sandbox)
    grants_of(home).allow(manifest.name, ["run", "build", *also], resources, None, review)


class StoreOf:
    """A home's store, which is opened for each call."""

    def __init__(self, home):
        self._settings = load_settings({"home": home})

    def __getattr__(self, name):
        def call(*arguments):
            with store_for_tokens(self._settings) as store:
                return getattr(store, name)(*arguments)

        return call


def grants_of(home):
    return Grants(StoreOf(home), home)


def current(home):
    return ExtensionProfile(home / "extensions").current()


def set_policy(home, text):
    (home / "policy.draft").write_text(text)
    (home / "policy.draft").replace(home / "policy.toml")


def environment(home, **more):
    return {**os.environ, "TENURE_HOME": str(home or ""), **more}


def cli(home, *args, input="", check=True, env=None, **options):
    done = subprocess.run(
        [*TENURE, *map(str, args)],
        input=input,
        capture_output=True,
        text=isinstance(input, str),
        env=environment(home, **(env or {})),
        timeout=TIMEOUT * 2,
        **options,
    )
    assert not check or done.returncode == 0, done.stderr
    return done


def printed(home, *args):
    """What a command that runs no extension prints, without the cost of a new process."""
    invoke = partial(CliRunner().invoke, tenure, [*map(str, args)], env={"TENURE_HOME": str(home)})
    with ThreadPoolExecutor() as pool:  # It may run an event loop of its own.
        result = pool.submit(invoke).result()
    assert result.exit_code == 0, result.output
    return result.stdout


def ext(home, *args):
    return printed(home, "ext", *args)


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


def is_alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def outer_pid(pid, folder):
    """Our id for the process that works in `folder`, and has the id `pid` in its sandbox."""
    for process in psutil.process_iter(["cwd"]):
        with suppress(OSError):
            status = Path(f"/proc/{process.pid}/status").read_text()
            if process.info["cwd"] == str(folder) and re.search(rf"NSpid:.*\d\t{pid}\n", status):
                return process.pid
    raise LookupError(f"no sandbox has a process {pid}")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def running(argv, **options):
    with subprocess.Popen(list(map(str, argv)), **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def serving(handler, tls=None):
    server = handler if isinstance(handler, ThreadingHTTPServer) else None
    server = server or ThreadingHTTPServer(("127.0.0.1", 0), handler)
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
