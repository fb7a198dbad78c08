"""Says which grant would lift a sandbox's refusal.

The kernel tells only the program of one, so this goes by the error that the program reported.
"""

import os
import re
import shlex

from tenure.extensions.sandbox.layout import is_inside, system_paths
from tenure.extensions.sandbox.sandboxes import Sandbox, Sandboxes, gives_working_folder

_OF_A_FILE = re.compile(
    r"no such file|nonexistent|permission denied|read-only file|resource busy|is a directory"
    r"|\bE(NOENT|ACCES|ROFS|BUSY|ISDIR)\b",
    re.IGNORECASE,
)
_OF_THE_NETWORK = re.compile(
    r"name resolution|name or service not known|resolve host|network is unreachable|fetch failed"
    r"|connection refused|operation not permitted|\bE(AI_AGAIN|NOTFOUND|CONNREFUSED|NETUNREACH)\b",
    re.IGNORECASE,
)
_OF_GIT = re.compile(r"(\S+): (?:can only add regular files|unsupported file type)")
_PATH = re.compile(r"'([^'\n]+)'|\"([^\"\n]+)\"|(?<![\w:/])(/[^\s:,'\"]+)")


def hint_for(failure: str, sandbox: Sandbox, sandboxes: Sandboxes) -> str:
    """A sentence to add to a command's failure, or nothing if the sandbox is not a likely cause."""
    if sandbox.is_off:
        return ""
    if found := _OF_GIT.search(failure):
        return (
            f"The sandbox hides {found[1]}, which Git tracks. The `git` on the sandbox's PATH "
            "passes over it in status, diff, add, commit, stash, reset and restore."
        )
    for line in reversed(failure.splitlines()):
        if refusal := _OF_A_FILE.search(line):
            is_write = refusal[0].lower() in ("read-only file", "erofs")
            for found in reversed(_PATH.findall(line)):
                path = os.path.normpath(os.path.join(sandbox.cwd, "".join(found)))
                if path.isprintable() and (hint := _for_path(path, is_write, sandbox, sandboxes)):
                    return hint
    if _OF_THE_NETWORK.search(failure) and sandbox.permissions.network is not True:
        hosts = ", ".join(sandbox.permissions.hosts)
        return (
            f"Its sandbox has {f'only the hosts {hosts}' if hosts else 'no network'}. Give it a "
            f"host with `tenure ext allow {sandbox.extension} --host HOST[:PORT]`, or all with "
            "--network."
        )
    return ""


def _for_path(path: str, is_write: bool, sandbox: Sandbox, sandboxes: Sandboxes) -> str:
    if is_inside(path, [*map(str, sandbox.own), "/proc", "/dev"]):
        return ""
    if sandboxes.is_off_limits(sandbox, path):
        return f"The sandbox guards {path}, and no grant lifts that."
    writable = [os.path.expanduser(each) for each in sandbox.permissions.write]
    readable = [*map(os.path.expanduser, sandbox.permissions.read), *system_paths("")]
    if gives_working_folder(sandbox.cwd):
        (writable if sandbox.writes_cwd else readable).append(sandbox.cwd)
    allow = f"`tenure ext allow {sandbox.extension}"
    shown = shlex.quote(path if os.path.exists(path) else os.path.dirname(path))
    for granted in (*writable, *map(os.path.expanduser, sandbox.permissions.read)):
        if is_inside(path, [granted]) and not os.path.exists(granted):
            return f"{granted} is granted, but does not exist. Make it first."
    if is_inside(path, writable):
        return ""
    if not is_inside(path, readable):
        option = f"--write {shown}`" if is_write else f"--read {shown}`, or --write"
        return f"Its sandbox does not have {path}. Grant it with {allow} {option}."
    if is_write or os.path.isfile(path):
        if is_inside(path, [sandbox.cwd]) and not sandbox.writes_cwd:
            return "A `read` command cannot change the working folder. Give it another `kind`."
        return f"Its sandbox cannot change {path}. Grant that with {allow} --write {shown}`."
    return ""
