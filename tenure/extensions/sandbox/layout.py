"""Which files a sandbox shows: a mode for each of some paths, of which the deepest one counts."""

import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

Mode = Literal["hidden", "read", "write"]

_SYSTEM = "/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store", "/sys/devices/system"
_IN_ETC = (
    *("alternatives", "ld.so.cache", "ld.so.conf", "ld.so.conf.d", "os-release", "fonts"),
    *("passwd", "group", "localtime", "timezone", "locale.alias", "terminfo", "mime.types"),
    *("nsswitch.conf", "hosts", "host.conf", "resolv.conf", "gai.conf", "services", "protocols"),
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "ca-certificates", "crypto-policies"),
    *("pki/tls/certs", "pki/tls/cert.pem", "pki/tls/openssl.cnf", "pki/ca-trust", "gitconfig"),
)
"""Not the whole of /etc, where root could read passwords and keys."""
_IN_A_PREFIX = "bin", "lib", "lib64", "libexec", "ssl", "versions", "pyvenv.cfg"
_KERNEL = "/proc", "/dev"
_MAX_LINKS = 40


class Layout:
    """The modes of a sandbox's paths, and what must be done to keep them while it runs."""

    def __init__(self) -> None:
        self.modes: dict[str, Mode] = {}
        self.links: dict[str, str] = {}
        """The symbolic links by which shown paths are reached."""
        self.guarded: list[str] = []
        """The paths that were taken back out of a shown folder."""
        self.placeholders: list[str] = []
        """Those of them that the sandbox could make, unless something is put in their place."""

    def mode_of(self, path: str) -> Mode:
        return mode_in(self.modes, path)

    def show(self, wanted: Mapping[str, Mode], fixed: Iterable[str] = ()) -> None:
        """Shows those of the paths that exist. The `fixed` stay read-only in a writable folder.

        One that is reached through a link in a writable folder is left out, because an extension
        could have put that link there.
        """
        found = {path: _resolve(path) for path in wanted if os.path.exists(path)}
        writable = [found[path][0] for path in found if wanted[path] == "write"]
        for path, (target, links) in sorted(found.items(), key=lambda pair: pair[1][0]):
            if is_inside(target, _KERNEL) or any(is_inside(link, writable) for link in links):
                continue
            self.links |= links
            has = self.mode_of(target)
            is_covered = has == "write" or (has == "read" and is_inside(target, _SYSTEM))
            if wanted[path] == "write" or not is_covered:
                self.modes[target] = wanted[path]
        for path in found.keys() & set(fixed):
            if is_inside(found[path][0], writable):
                self.guard(path, "read")

    def guard(self, path: str, mode: Mode, *, even_if_missing: bool = False) -> None:
        """Hides `path` or makes it read-only, with all that is in it, whatever has been shown."""
        if not (even_if_missing or os.path.lexists(path)):
            return
        path, links = _resolve(path)
        for link in links:
            self._freeze(os.path.dirname(link))
        for inner in [each for each in self.modes if each.startswith(f"{path}/")]:
            if mode == "hidden" or self.modes[inner] == "write":
                del self.modes[inner]
        before = self.mode_of(path)
        if before in (mode, "hidden") or not os.path.isdir(os.path.dirname(path)):
            return
        self.modes[path] = mode
        self.guarded.append(path)
        if before == "write" and even_if_missing:
            self.placeholders.append(path)

    def pin(self) -> None:
        """Gives each writable folder above a guarded path a mode, so that it cannot be renamed."""
        self.guarded = [path for path in self.guarded if path in self.modes]
        self.placeholders = [path for path in self.placeholders if path in self.modes]
        for path in self.guarded:
            for parent in map(str, Path(path).parents):
                if self.mode_of(parent) == "write":
                    self.modes[parent] = "write"

    def _freeze(self, folder: str) -> None:
        """Fixes the names in a folder, as nothing else keeps a link from being replaced."""
        if self.mode_of(folder) == "write":
            for entry in entries(folder):
                self.modes.setdefault(entry, "write")
            self.modes[folder] = "read"
            self.guarded.append(folder)


def mode_in(modes: Mapping[str, Mode], path: str) -> Mode:
    while path not in modes and path != (path := os.path.dirname(path)):
        pass
    return modes.get(path, "hidden")


def is_inside(path: str, folders: Iterable[str]) -> bool:
    """Whether `path` is one of the folders, or lies in one."""
    return any(f"{path}/".startswith(folder.rstrip("/") + "/") for folder in folders)


def entries(folder: str) -> list[str]:
    """What is in a folder, without its symbolic links."""
    with suppress(OSError), os.scandir(folder) as found:
        return [entry.path for entry in found if not entry.is_symlink()]
    return []


def system_paths(program: str) -> list[str]:
    """The system's programs and libraries, the host's Python, and what `program` came with."""
    folders = [
        each for each in os.get_exec_path() if os.path.isabs(each) and _is_for_programs(each)
    ]
    paths = [*_SYSTEM, *(f"/etc/{name}" for name in _IN_ETC), *folders, sys.base_prefix]
    paths += map(str, Path("/etc").glob("java*"))
    paths += filter(os.path.isabs, (os.environ.get(f"SSL_CERT_{x}", "") for x in ("FILE", "DIR")))
    if os.path.dirname(program) in (*folders, os.path.dirname(sys.executable)):
        paths += installation_of(program)
    return paths


def installation_of(program: str) -> list[str]:
    """The paths that a program or a script needs: itself, and the libraries installed with it."""
    paths = [program]
    for path in Path(program), Path(program).resolve():
        if packages := [each for each in path.parents if each.name == "node_modules"]:
            paths.append(str(packages[-1]))
        elif _is_for_programs(str(path.parent)):
            parts = (path.parent.parent / name for name in (path.parent.name, *_IN_A_PREFIX))
            paths += (str(part) for part in parts if part.exists())
    return list(dict.fromkeys(paths))


def _is_for_programs(folder: str) -> bool:
    return os.path.basename(folder.rstrip("/")) in ("bin", "sbin", "shims", ".bin")


def _resolve(path: str) -> tuple[str, dict[str, str]]:
    """Where an absolute path leads, and each symbolic link on the way, with its target."""
    here, ahead, links, followed = "", path.split("/"), {}, 0
    while ahead:
        if (name := ahead.pop(0)) == "..":
            here = here.rpartition("/")[0]
        elif name not in ("", "."):
            step = f"{here}/{name}"
            if followed < _MAX_LINKS and os.path.islink(step):
                links[step] = target = os.readlink(step)
                here = "" if os.path.isabs(target) else here
                ahead, followed = [*target.split("/"), *ahead], followed + 1
            else:
                here = step
    return here or "/", links
