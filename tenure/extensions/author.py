"""Write a managed command as a typed function.

    from tenure.extensions.author import command, serve

    @command
    def greet(name: str) -> str:
        return f"Hello, {name}!"

    serve()

This file needs only the standard library. Tenure starts an extension's Python through it, which
makes the import above work in an environment that does not have Tenure. It is imported at every
call, so it imports little.
"""

from __future__ import annotations

import json
import os
import sys
from _thread import allocate_lock, start_new_thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    _Function = TypeVar("_Function", bound=Callable[..., Any])

CHANNEL_VARIABLE = "TENUREX_CHANNEL"
PROTOCOL = 1

_commands: dict[str, Callable[..., Any]] = {}


class Failed(Exception):
    """Ends the command with a message and no traceback.

    Pass `done=False` only if it is certain that nothing was changed.
    """

    def __init__(self, message: str, *, done: bool | None = None) -> None:
        super().__init__(message)
        self.done = done


class Access:
    """The address and credential of the command's resource, valid from admission."""

    def __init__(self, url: str, credential: str | None) -> None:
        self.url = url
        self.credential = credential


class Call:
    """The running call. A command gets it by having a parameter named `call`."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._reader = os.fdopen(descriptor, "rb")
        self._writer = os.fdopen(os.dup(descriptor), "wb")
        self._writing, self._asking, self._waiting = (allocate_lock() for _ in range(3))
        self._waiting.acquire()  # released once for each reply
        self._reply: dict[str, Any] = {}
        self._send({"type": "ready", "protocol": PROTOCOL})
        self._start = json.loads(self._reader.readline() or sys.exit(1))
        self.action_id: str | None = self._start["action_id"]
        """The remote side's idempotency key. In a `reconcile` read, that of the action."""
        self.settings: dict[str, Any] = self._start["settings"]
        start_new_thread(self._listen, ())

    def admit(self) -> Access:
        """Call just before using the resource. Raises `Failed` if the broker says no."""
        reply = self._request({"type": "admit"})
        return Access(reply["url"], reply["credential"])

    def ask(self, question: str) -> str:
        """Ask the person at the terminal. Raises `Failed` if there is none."""
        return str(self._request({"type": "ask", "question": question})["answer"])

    def progress(self, message: str, fraction: float | None = None) -> None:
        self._send({"type": "progress", "message": message, "fraction": fraction})

    def _end(self, message: dict[str, Any]) -> None:
        if not sys.stdout.closed:
            try:  # Soon after the last message the process is killed, and a pipe may be slow.
                sys.stdout.flush()
            except BrokenPipeError:
                os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        self._send(message)

    def _request(self, message: dict[str, Any]) -> dict[str, Any]:
        with self._asking:
            self._send(message)
            self._waiting.acquire()
            reply = self._reply
        if reply["type"] == "refused":
            raise Failed(reply["message"])
        return reply

    def _send(self, message: dict[str, Any]) -> None:
        line = json.dumps(message, allow_nan=False, default=_as_json).encode() + b"\n"
        with self._writing:
            self._writer.write(line)
            self._writer.flush()

    def _listen(self) -> None:
        for line in self._reader:
            message = json.loads(line)
            if message["type"] == "ping":
                self._send({"type": "pong"})
            else:
                self._reply = message
                self._waiting.release()


def command(function: _Function) -> _Function:
    """Offer `function` as the manifest's command of the same name (`-` is written `_`)."""
    _commands[function.__name__] = function
    return function


def serve() -> None:
    """Run the one command that Tenure asked for, and report how it went."""
    if CHANNEL_VARIABLE not in os.environ:
        sys.exit("This program is a Tenure extension. Install it, then run it with `tenure x`.")
    call = Call(int(os.environ.pop(CHANNEL_VARIABLE)))
    try:
        value = _run(call, call._start["command"], call._start["input"])
        call._end({"type": "result", "value": value})
    except Failed as error:
        call._end({"type": "error", "message": str(error), "done": error.done})
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        call._end({"type": "error", "message": f"{type(error).__name__}: {error}"})


def _run(call: Call, name: str | None, values: dict[str, Any]) -> Any:
    if name is None:
        return _describe()
    function = _commands.get(_identifier(name))
    if function is None:
        raise Failed(f"The program has no @command function for {name}.", done=False)
    arguments = {_identifier(key): value for key, value in values.items()}
    inner = function
    while hasattr(inner, "__wrapped__"):
        inner = inner.__wrapped__
    code = inner.__code__
    if "call" in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
        arguments["call"] = call
    value = function(**arguments)
    if hasattr(value, "__await__"):
        import asyncio

        return asyncio.run(value)
    return value


def _describe() -> dict[str, Any]:
    import inspect

    return {
        "python": sys.version.split()[0],
        "commands": {
            name: {"signature": str(inspect.signature(function)), "help": inspect.getdoc(function)}
            for name, function in _commands.items()
        },
    }


def _identifier(name: str) -> str:
    return name.replace("-", "_").replace(".", "_")


def _as_json(value: Any) -> Any:
    import dataclasses

    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    raise TypeError(f"a {type(value).__name__} cannot be sent as JSON")


def _launch(script: str) -> None:
    """Run `script` as Python would, with this module importable by its usual name."""
    sys.modules["tenure.extensions.author"] = sys.modules[__name__]
    sys.path.insert(0, os.path.dirname(script))
    main = sys.modules["__main__"] = type(sys)("__main__")
    main.__file__ = script
    with open(script, "rb") as source:
        code = compile(source.read(), script, "exec", dont_inherit=True)
    exec(code, vars(main))


if __name__ == "__main__":
    del sys.argv[0]
    _launch(sys.argv[0])
