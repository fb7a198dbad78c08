"""The host's side of a sandbox: what each extension's processes get, and what none ever does."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from glob import glob
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from tenure.bridge import to_host_thread
from tenure.extensions import author
from tenure.extensions.files import private_folder
from tenure.extensions.sandbox import landlock, seccomp
from tenure.extensions.sandbox.confinement import NAMESPACES, Blueprint
from tenure.extensions.sandbox.data import data_folder
from tenure.extensions.sandbox.layout import Layout, Mode, entries, is_inside, system_paths
from tenure.extensions.sandbox.permissions import WEB_PORTS, Permissions, addresses_of
from tenure.kernel.errors import DependencyUnavailable, UnsupportedCapability

_SETTINGS = ".env", "tenure.toml"
_GIT = "hooks", "config", "commondir", "config.worktree"
_KEYRINGS = "keyrings", "python_keyring", "kwalletd"
_SOCKETS = "/run/user", "/run/dbus", "/run/systemd/private", "/run/postgresql", "/run/docker.sock"
_PROBE_SECONDS = 30


class OffLimits(NamedTuple):
    """What belongs to the host, besides its home. No grant opens it."""

    hidden: Sequence[str] = ()
    source: Sequence[str] = ()
    """The app's modules and packages."""
    python: Sequence[str] = ()
    """The folders of its interpreter and its libraries."""
    addresses: Sequence[tuple[str, int]] = ()


@dataclass(frozen=True)
class Sandbox:
    """What one process of an extension may reach. A process is reused only for an equal one."""

    extension: str
    tenant: str
    permissions: Permissions
    is_off: bool
    own: tuple[Path, ...]
    """Its release and its environment."""
    cwd: str
    writes_cwd: bool


class Sandboxes:
    """Makes the blueprints of a home's sandboxes."""

    def __init__(self, home: Path, off_limits: Callable[[], OffLimits]) -> None:
        self._home, self._off_limits = home, off_limits
        self._mechanism: str | None = None

    async def check(self, sandbox: Sandbox) -> None:
        """Refuses if this machine can make no sandbox. The first call takes a while to find out."""
        if not (sandbox.is_off or self._mechanism):
            await to_host_thread(self._off_limits)
            self._mechanism = await to_host_thread(mechanism)
        if sandbox.is_off or self._mechanism:
            return
        raise UnsupportedCapability(
            f"{sandbox.extension} was not run: this machine has neither a bubblewrap that works "
            "nor Landlock (Linux 6.2), so it cannot make a sandbox.",
            "On Linux, install the package bubblewrap. To run it with all of your own rights, use "
            f"`tenure ext allow {sandbox.extension} --no-sandbox`.",
        )

    def prepare(
        self, sandbox: Sandbox, program: str, id: str
    ) -> tuple[Blueprint | None, str, dict[str, str]]:
        """The blueprint for a run of `program`, the folder that it starts in, and its variables."""
        try:
            data = private_folder(data_folder(self._home, sandbox.extension, sandbox.tenant))
        except OSError as error:
            raise DependencyUnavailable(
                f"The data folder of {sandbox.extension} cannot be made: {error}.",
                "Check the home's permissions and free space.",
            ) from None
        variables = {"TENUREX_DATA": str(data := data.resolve())}
        if sandbox.is_off:
            return None, sandbox.cwd, variables
        permissions, off_limits = sandbox.permissions, self._off_limits()
        try:
            hosts = [address for host in permissions.hosts for address in addresses_of(host)]
        except ValueError as error:
            raise UnsupportedCapability(
                f"The sandbox of {sandbox.extension} cannot reach its resource: {error}.",
                f"Or give it any host, with `tenure ext allow {sandbox.extension} --network`.",
            ) from None
        layout = self._layout(sandbox, program, off_limits, str(data))
        bubblewrap = _bubblewrap(os.environ.get("PATH"))
        if not bubblewrap:
            _check_for_landlock(sandbox, layout)
        if permissions.network is True:
            _check_ports(sandbox.extension, {port for _, port in off_limits.addresses})
        repositories = [path for path in layout.modes if os.path.basename(path) == ".git"]
        redirections = (f"{git}/commondir" for git in repositories)
        imported_from = {os.path.dirname(os.path.realpath(path)) for path in off_limits.source}
        blueprint = Blueprint(
            name=sandbox.extension,
            bubblewrap=bubblewrap,
            modes=layout.modes,
            links=layout.links,
            guarded=layout.guarded,
            placeholders=layout.placeholders,
            forbidden=[path for path in redirections if layout.mode_of(path) == "write"],
            app_folders=[path for path in imported_from if layout.mode_of(path) == "write"],
            libraries=list(off_limits.python),
            temporary=str((self._home / "extensions" / "tmp").resolve() / id),
            network=permissions.network is True,
            hosts=hosts,
            closed=list(off_limits.addresses),
            memory=permissions.memory,
            processes=permissions.processes,
        )
        cwd = os.path.realpath(sandbox.cwd)
        start = str(data) if layout.mode_of(cwd) == "hidden" else cwd
        return blueprint, start, variables | {"HOME": str(data)}

    def has_data(self, sandbox: Sandbox) -> bool:
        """Whether the data folder that `prepare` made is still there."""
        return data_folder(self._home, sandbox.extension, sandbox.tenant).exists()

    def is_off_limits(self, sandbox: Sandbox, path: str) -> bool:
        """Whether `path` would stay hidden or read-only, even if it were granted."""
        layout = Layout()
        layout.modes[path := os.path.realpath(path)] = layout.modes["/"] = "write"
        self._guard(layout, sandbox, self._off_limits())
        return layout.mode_of(path) != "write"

    def _layout(self, sandbox: Sandbox, program: str, off_limits: OffLimits, data: str) -> Layout:
        permissions, layout = sandbox.permissions, Layout()
        system = system_paths(program)
        wanted: dict[str, Mode] = dict.fromkeys([*system, author.__file__], "read")
        wanted |= dict.fromkeys(map(os.path.expanduser, permissions.read), "read")
        if gives_working_folder(sandbox.cwd):
            wanted[sandbox.cwd] = "write" if sandbox.writes_cwd else "read"
        wanted |= dict.fromkeys(map(os.path.expanduser, permissions.write), "write")
        layout.show(wanted, fixed=system)
        self._guard(layout, sandbox, off_limits)
        layout.pin()
        own: dict[str, Mode] = dict.fromkeys(map(os.path.abspath, sandbox.own), "read")
        own[data] = "write"
        layout.show(own)
        return layout

    def _guard(self, layout: Layout, sandbox: Sandbox, off_limits: OffLimits) -> None:
        granted = map(os.path.expanduser, (*sandbox.permissions.read, *sandbox.permissions.write))
        working = {sandbox.cwd, os.getcwd()}
        if self._home.name == ".tenure":  # Its hosts start beside it, wherever this one has.
            working.add(str(self._home.absolute().parent))
        # Callers' sockets are in the temporary folder. What was shown inside it stays so.
        for folder in {os.path.realpath(tempfile.gettempdir()), "/tmp"}:
            if layout.mode_of(folder) != "hidden":
                layout.modes[folder] = "hidden"
        for path in (*off_limits.python, *off_limits.source):
            layout.guard(path, "read")
        for folder in {os.path.dirname(path) for path in off_limits.source if os.path.isfile(path)}:
            layout.guard(os.path.join(folder, "__pycache__"), "read", even_if_missing=True)
        for folder in {*working, *granted}:
            if os.path.isdir(git := os.path.join(folder, ".git")):
                for name in _GIT:
                    layout.guard(os.path.join(git, name), "read", even_if_missing=name == "hooks")
                for name in "modules", "worktrees":  # They hold the same for other checkouts.
                    layout.guard(os.path.join(git, name), "read")
            else:
                layout.guard(git, "read")
            for name in (*_SETTINGS, ".tenure", *glob(".env*.local", root_dir=folder)):
                is_reserved = folder in working and name in _SETTINGS
                layout.guard(os.path.join(folder, name), "hidden", even_if_missing=is_reserved)
        for path in (str(self._home), str(self._home / "extensions"), *off_limits.hidden):
            layout.guard(os.path.abspath(path), "hidden")
        for path in _keyrings():
            layout.guard(path, "hidden")


def gives_working_folder(cwd: str) -> bool:
    """Whether a caller's folder is given unasked. One that holds all of the user's files is not."""
    return not is_inside(os.path.realpath(os.path.expanduser("~")), [os.path.realpath(cwd)])


def mechanism() -> str | None:
    """What this machine makes sandboxes with, if it can."""
    if sys.platform != "linux" or os.uname().machine not in seccomp.ARCHITECTURES:
        return None
    if _bubblewrap(os.environ.get("PATH")):
        return "bubblewrap"
    return "Landlock" if landlock.version() >= landlock.FOR_FILES else None


@cache
def _bubblewrap(search_path: str | None) -> str | None:
    """The program's path, if it works here. A container's seccomp profile may forbid it."""
    if program := shutil.which("bwrap", path=search_path):
        trial = [program, *NAMESPACES, "--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev"]
        with suppress(OSError, subprocess.SubprocessError):
            subprocess.run(
                [*trial, program, "--version"],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_PROBE_SECONDS,
                check=True,
            )
            return os.path.abspath(program)
    return None


def _check_for_landlock(sandbox: Sandbox, layout: Layout) -> None:
    name, permissions = sandbox.extension, sandbox.permissions
    why = "and Landlock, the only sandbox on this machine, cannot"
    fix = "Or make bubblewrap work here."
    if permissions.hosts:
        raise UnsupportedCapability(
            f"{name} may reach only {', '.join(permissions.hosts)}, {why} filter hosts.",
            f"Give it the whole network with `tenure ext allow {name} --network`. {fix}",
        )
    folders = [each for each in layout.guarded if layout.modes[each] == "hidden"]
    for path in (*permissions.read, *permissions.write):
        granted = [os.path.realpath(os.path.expanduser(path))]
        for folder in folders:
            if is_inside(folder, granted) and folder not in granted and entries(folder):
                raise UnsupportedCapability(
                    f"{name} was granted {path}, {why} hide {folder} inside it.",
                    f"Move that out, or grant narrower paths with `tenure ext allow {name} --reset "
                    f"--write PATH`. {fix}",
                )


def _check_ports(name: str, closed: set[int]) -> None:
    """Refuses the whole network if the ports of the host and its store cannot be kept out of it."""
    if web := closed & {*WEB_PORTS}:  # Landlock closes a port on every machine.
        why = f"port {min(web)} cannot be closed without closing the web"
        fix = "Or move the host or its store to another port, behind a proxy if need be."
    elif closed and landlock.version() < landlock.FOR_PORTS:
        why = "this kernel cannot close a port"
        fix = "Or use Linux 6.7 or later, with Landlock on."
    else:
        return
    raise UnsupportedCapability(
        f"{name} was not run: with the whole network it could reach this host or its store, "
        f"since {why}.",
        f"Give it only the hosts that it needs, with `tenure ext allow {name} --reset --host "
        f"HOST`. {fix}",
    )


def _keyrings() -> list[str]:
    """Where keyrings keep their files, and the sockets of services that could open any sandbox."""
    shared = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    bus = os.environ.get("DBUS_SESSION_BUS_ADDRESS", "").partition("path=")[2].partition(",")[0]
    paths = *_SOCKETS, os.environ.get("XDG_RUNTIME_DIR", ""), unquote(bus)
    return [*(os.path.join(shared, name) for name in _KEYRINGS), *filter(os.path.isabs, paths)]
