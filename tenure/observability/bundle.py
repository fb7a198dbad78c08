"""The diagnostics bundle, which is safe to attach to a public bug report.

No pattern can find every secret or phone number in free text. So the bundle holds none: no
message, exception text, path, address of a store, or name of a tenant or session.
"""

from __future__ import annotations

import json
import os
import platform
import threading
import time
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

from tenure import logs
from tenure.kernel.events import Json, Payload
from tenure.supervision.actor import Node
from tenure.turn.stacks import frames_by_thread

FAILURE_FILE = "failure.json"
CHILDREN_SHOWN = 50

_FRAMES_SHOWN = 30
_WITHHELD = "(withheld)"
_SAFE_SETTINGS = "policy", "approvals", "backend", "plugins"


def make(diagnostics: Payload, tree: Node, host_log: list[Payload]) -> Payload:
    plan = diagnostics["plan"]
    settings = {key: _setting(key, value) for key, value in plan["settings"].items()}
    contents = {
        "made_at": time.time(),
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.release()} {platform.machine()}",
        "diagnostics": diagnostics | {"plan": plan | {"settings": settings}},
        "tree": _node(tree, "/"),
        "host_log": host_log,
        "threads": _threads(),
    }
    return {key: _scrubbed(value) for key, value in contents.items()}


def save(bundle: Payload, path: Path) -> None:
    try:
        with open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            json.dump(bundle, file, indent=1)
    except OSError as error:
        logs.error("bundle.not_saved", path=path, reason=error.strerror)
    else:
        logs.error("bundle.saved", path=path)


def raised_at(error: BaseException) -> list[str]:
    return _places(traceback.walk_tb(error.__traceback__))[-_FRAMES_SHOWN:]


def _setting(key: str, value: Json) -> Json:
    """Withholds the value of any setting but a number, a switch or one of a few choices."""
    harmless = isinstance(value, int | float) or not value or key in _SAFE_SETTINGS
    return value if harmless else _WITHHELD


def _node(node: Node, name: str, nameless: bool = False) -> Payload:
    """Describes an actor. Those below `/sessions` are numbered, as their names are users' ids."""
    nameless = nameless or node.path == "/sessions"
    return {
        "name": name,
        "status": node.status,
        "restarts": node.restarts,
        "mailbox": node.mailbox,
        "uptime": node.uptime,
        "last_error": node.last_error and node.last_error.partition(":")[0],
        "detail": {
            key: value
            for key, value in node.detail.items()
            if isinstance(value, int | float) or key == "state"
        },
        "hidden": node.hidden,
        "children": [
            _node(child, f"#{n}" if nameless else child.path.rpartition("/")[2], nameless)
            for n, child in enumerate(node.children, 1)
        ],
    }


def _threads() -> list[Payload]:
    """Threads that stand at the same place are listed once. Only Tenure's own are named."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    groups: dict[tuple[str, ...], Payload] = {}
    for ident, frame in frames_by_thread().items():
        name = names.get(ident, "")
        name = name if name.startswith(("tenure-", "MainThread")) else "other"
        stack = _places(traceback.walk_stack(frame))[:_FRAMES_SHOWN]
        groups.setdefault((name, *stack), {"name": name, "count": 0, "stack": stack})["count"] += 1
    return list(groups.values())


def _places(frames: Iterable[tuple[FrameType, int]]) -> list[str]:
    """Names frames by module: a file's path can hold a user's name, and its source a secret."""
    return [f"{f.f_globals.get('__name__')}:{line} in {f.f_code.co_name}" for f, line in frames]


def _scrubbed(value: Json) -> Json:
    if isinstance(value, dict):
        return {key: _scrubbed(each) for key, each in value.items() if key != "cause"}
    if isinstance(value, list | tuple):
        return [_scrubbed(each) for each in value]
    return logs.redact(value) if isinstance(value, str) else value
