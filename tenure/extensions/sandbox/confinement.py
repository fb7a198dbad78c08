"""The reaper's side of a sandbox: builds it from the host's description, and watches over it."""

import fcntl
import json
import os
import shutil
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, NoReturn

from tenure.extensions.sandbox import attributes, git, landlock, linux, seccomp
from tenure.extensions.sandbox.covers import Covers
from tenure.extensions.sandbox.forwarding import Forwarder
from tenure.extensions.sandbox.layout import Mode, mode_in
from tenure.extensions.sandbox.placeholders import occupied
from tenure.extensions.sandbox.planted import Planted
from tenure.extensions.sandbox.usage import Usage

NAMESPACES = "--unshare-all", "--unshare-user", "--cap-drop", "ALL"
"""The options of bubblewrap that every sandbox has."""

_INTERNET = socket.AF_INET, socket.AF_INET6, 16  # The last is netlink, for looking up interfaces.
_FIRST_SPARE_DESCRIPTOR = 32


class Blueprint(NamedTuple):
    """A sandbox as the host describes it to the reaper."""

    name: str
    bubblewrap: str | None
    """The path of that program. Without one, the sandbox is made with Landlock."""
    modes: dict[str, Mode]
    links: dict[str, str]
    guarded: list[str]
    placeholders: list[str]
    forbidden: list[str]
    """Missing paths that can have no placeholder. One that appears is set aside."""
    app_folders: list[str]
    """The writable folders that the app imports from."""
    libraries: list[str]
    temporary: str
    network: bool
    hosts: list[tuple[str, int]]
    closed: list[tuple[str, int]]
    memory: int
    processes: int


class Unconfined:
    """How a child is started and followed when it has no sandbox. Subclasses add one."""

    check_seconds: float | None = None

    def __init__(self) -> None:
        self.held = ExitStack()

    def prepare(self) -> None:
        """Runs before the fork."""

    def become(self, argv: list[str], env: dict[str, str], cwd: str) -> NoReturn:
        """Runs in the child."""
        os.chdir(cwd)
        os.execve(argv[0], argv, env)

    def release(self, child: int) -> int:
        """Lets the child go on, and returns the process group that a request to stop goes to."""
        return child

    def breach(self) -> str | None:
        """A reason to kill the child, if there is one."""
        return None

    def tidy(self) -> str | None:
        """Undoes what the child should not have left, and says what that was."""
        return None

    def exit_status(self, status: int) -> int | None:
        """The program's own status, given the child's. None if the program never started."""
        return status


def confinement_for(described: dict[str, Any] | None) -> Unconfined:
    if described is None:
        return Unconfined()
    blueprint = Blueprint(**described)
    return _Bubblewrap(blueprint) if blueprint.bubblewrap else _Landlock(blueprint)


class _Confined(Unconfined):
    check_seconds = 0.2
    _own_processes = 0

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self._blueprint, self._usage = blueprint, Usage()
        self._planted = Planted(blueprint.forbidden, blueprint.app_folders, blueprint.libraries)

    def prepare(self) -> None:
        os.makedirs(self._blueprint.temporary, 0o700)
        self.held.callback(remove_folder, self._blueprint.temporary)

    def breach(self) -> str | None:
        blueprint, (processes, memory) = self._blueprint, self._usage.measure()
        allow = f"`tenure ext allow {blueprint.name}"
        if memory > blueprint.memory:
            return f"it used over {blueprint.memory} MiB; {allow} --memory MIB` raises that limit"
        if processes - self._own_processes > blueprint.processes:
            return (
                f"it ran over {blueprint.processes} processes; {allow} --processes N` raises that"
            )
        return self.tidy()

    def tidy(self) -> str | None:
        return self._planted.set_aside()

    def _restrict(self, families: tuple[int, ...]) -> None:
        # If memory runs out between two checks, the host is not the victim.
        with suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
            score.write("1000")
        linux.forbid_new_privileges()
        if self._blueprint.network:
            landlock.restrict_network({port for _, port in self._blueprint.closed})
        seccomp.restrict(families)


class _Landlock(_Confined):
    def prepare(self) -> None:
        super().prepare()
        self._modes: dict[str, Mode] = {**self._blueprint.modes, self._blueprint.temporary: "write"}
        self._ours, theirs = socket.socketpair()
        self._theirs = socket.socket(fileno=spare(theirs.detach()))

    def become(self, argv: list[str], env: dict[str, str], cwd: str) -> NoReturn:
        blueprint = self._blueprint
        self._restrict(_INTERNET if blueprint.network else ())
        socket.send_fds(self._theirs, [b"!"], [seccomp.stand_in_for_namespaces(attributes.CALLS)])
        landlock.restrict_files(self._modes)
        linux.drop_capabilities()
        super().become(argv, env | {"TMPDIR": blueprint.temporary}, cwd)

    def release(self, child: int) -> int:
        self._theirs.close()
        names = {number: name for name, number in seccomp.numbers().items()}
        for listener in socket.recv_fds(self._ours, 1, 1)[1]:
            serving = listener, names, self._modes
            threading.Thread(target=attributes.serve, args=serving, daemon=True).start()
        return child


class _Bubblewrap(_Confined):
    _own_processes = 2

    def prepare(self) -> None:
        super().prepare()
        blueprint = self._blueprint
        for path in blueprint.placeholders:
            self.held.enter_context(occupied(path))
        self._covers = Covers({path: blueprint.modes[path] for path in blueprint.guarded})
        self._inner = 0
        self._forwarder = Forwarder(blueprint.hosts, blueprint.closed)
        # bubblewrap reports on this socket, and waits for a byte from it before it starts anything.
        ours, theirs = socket.socketpair()
        self._ours, self._reports, self._theirs = ours, ours.makefile("rb"), spare(theirs.detach())

    def become(self, argv: list[str], env: dict[str, str], cwd: str) -> NoReturn:
        blueprint = self._blueprint
        argv, env = git.set_up(blueprint.modes, blueprint.temporary, argv, env)
        options = [*NAMESPACES, "--die-with-parent", "--new-session", *self._mounts()]
        if blueprint.network:
            options.append("--share-net")
        else:
            options += "--ro-bind-data", _holding(self._forwarder.hosts_file), "/etc/hosts"
        options += "--remount-ro", "/", "--chdir", cwd
        for option in "--json-status-fd", "--block-fd":
            os.set_inheritable(descriptor := spare(os.dup(self._theirs)), True)
            options += option, str(descriptor)
        # A variable such as LD_PRELOAD must not act on bubblewrap itself, which starts outside.
        for name, value in (env | {"TMPDIR": "/tmp"}).items():
            options += "--setenv", name, value
        if any("\0" in option for option in options):
            raise ValueError("embedded null byte")
        listed = _holding(b"".join(os.fsencode(option) + b"\0" for option in options))
        shares_sockets = blueprint.network and landlock.version() < landlock.FOR_SCOPES
        self._restrict(_INTERNET if shares_sockets else (*_INTERNET, socket.AF_UNIX))
        program = str(blueprint.bubblewrap)
        os.execve(program, [program, "--args", listed, "--", *argv], {})

    def release(self, child: int) -> int:
        os.close(self._theirs)
        if not (report := self._reports.readline()):
            return child
        inner = self._inner = int(json.loads(report)["child-pid"])
        try:
            if self._blueprint.hosts:
                self._forwarder.serve(inner)
        except OSError:
            os.kill(inner, signal.SIGKILL)  # It would take a closed socket for leave to start.
            raise
        with suppress(OSError):
            self._ours.sendall(b"!")
        return inner

    def breach(self) -> str | None:
        if path := self._covers.renew(self._inner):
            return f"{path} was removed or replaced from outside, and could be guarded no longer"
        return super().breach()

    def exit_status(self, status: int) -> int | None:
        if status == 1:
            with suppress(ConnectionResetError):
                if any(b'"exit-code"' in report for report in self._reports):
                    return status
            return None
        return 128 - status if 128 < status < 128 + signal.NSIG else status

    def _mounts(self) -> Iterator[str]:
        blueprint = self._blueprint
        modes = {path: mode for path, mode in blueprint.modes.items() if os.path.exists(path)}
        if "/" in modes:
            yield from ("--bind" if modes.pop("/") == "write" else "--ro-bind", "/", "/")
        yield from ("--proc", "/proc", "--dev", "/dev")
        for place in "/tmp", "/dev/shm":
            modes.pop(place, None)
            yield from ("--bind", blueprint.temporary, place)
            # Or else a write to a folder above a shown path would succeed, and be thrown away.
            for path in [each for each in modes if each.startswith(f"{place}/")]:
                top = path.removeprefix(f"{place}/").partition("/")[0]
                modes.setdefault(f"{place}/{top}", "hidden")
        sealed = ["/dev"]
        for path, mode in sorted(modes.items()):
            if mode != "hidden":
                yield from ("--bind" if mode == "write" else "--ro-bind", path, path)
            elif os.path.isdir(path):
                sealed.append(path)
                yield from ("--tmpfs", path)
            else:
                yield from ("--ro-bind", os.devnull, path)  # A device cannot be opened there.
        yield from ("--ro-bind-data", _holding(git.excludes(modes)), git.EXCLUDES)
        for link, target in blueprint.links.items():
            if mode_in(blueprint.modes, link) == "hidden":
                yield from ("--symlink", target, link)
        for path in sealed:
            yield from ("--remount-ro", path)


def spare(descriptor: int) -> int:
    """Moves a descriptor out of the way of the child's streams."""
    moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _FIRST_SPARE_DESCRIPTOR)
    os.close(descriptor)
    return moved


def _holding(content: bytes) -> str:
    """A descriptor from which bubblewrap can read `content`, which no other process sees."""
    os.write(descriptor := os.memfd_create("sandbox", 0), content)
    os.lseek(descriptor, 0, os.SEEK_SET)
    return str(descriptor)


def remove_folder(folder: str) -> None:
    """Removes what a sandbox has left, whatever modes it gave to its folders."""
    with suppress(OSError, RecursionError):
        os.chmod(folder, 0o700)
        for parent, inner, _ in os.walk(folder):
            for path in (os.path.join(parent, name) for name in inner):
                if not os.path.islink(path):
                    os.chmod(path, 0o700)
    with suppress(RecursionError):
        shutil.rmtree(folder, ignore_errors=True)
