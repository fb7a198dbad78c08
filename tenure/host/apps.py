"""Turns what a user names as their app into agents.

An app is an agent, a mapping of names to agents, or an async context manager function that yields
either. `module:name` or `path/to/file.py:name` names one.
"""

from __future__ import annotations

import inspect
import sys
import traceback
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
)
from functools import reduce
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias, TypeGuard

from tenure.host.agent_names import named_agents
from tenure.host.app_version import made_by, without_cached_bytecode
from tenure.kernel.errors import CannotStart, InvalidArgument
from tenure.turn.port import Agent, Agents

Lifespan: TypeAlias = Callable[[], AbstractAsyncContextManager[Agent | Agents]]
"""Opens what the agents need, such as a pool of connections, yields them, and closes it again."""

App: TypeAlias = Agent | Agents | Lifespan

IMPORTING = "TENUREX_IMPORTING"
"""The variable that is set while a worker imports its app, and so in what that import starts."""

_FORM = "Write APP as module:name or path/to/file.py:name."


def load_app(app: str) -> Agents | Lifespan:
    """Imports the app that a string names. It does not enter a lifespan."""
    place, _, name = app.rpartition(":")
    if not place or not name:
        raise CannotStart(f"{app!r} does not name an agent.", _FORM)
    with _reported(f"Importing {place}"), without_cached_bytecode():
        module = _from_file(Path(place)) if place.endswith(".py") else _from_module(place)
    try:
        found: Any = reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [k for k, v in vars(module).items() if getattr(v, "__module__", 0) == module.__name__]
        raise CannotStart(
            f"{place} has no {name!r}.", f"It defines: {', '.join(own)}." if own else _FORM
        ) from None
    try:
        return found if is_lifespan(found) else named_agents(found)
    except InvalidArgument as error:
        raise CannotStart(f"{app}: {error.message}", error.suggestion) from None


@asynccontextmanager
async def open_app(app: str | App) -> AsyncIterator[dict[str, Agent]]:
    """The agents of an app, by name. Enter it in each process that runs them, on their loop."""
    found: Any = load_app(app) if isinstance(app, str) else app
    async with AsyncExitStack() as resources:
        if not is_lifespan(found):
            yield named_agents(found)
            return
        with _reported("Opening the app"):
            yielded = await resources.enter_async_context(_context_manager(found))
        if yielded is None:
            raise CannotStart("The app yields nothing.", "Yield the agent, or a mapping.")
        yield made_by(found, named_agents(yielded))


def is_lifespan(app: object) -> TypeGuard[Lifespan]:
    """Whether it takes no turn, or is a generator that needs none."""
    if not callable(app) or inspect.iscoroutinefunction(app) or not _accepts(app):
        return False
    return inspect.isasyncgenfunction(inspect.unwrap(app)) or not _accepts(app, None)


def _accepts(function: Callable[..., object], *args: object) -> bool:
    try:
        inspect.signature(function).bind(*args)
    except (TypeError, ValueError):
        return False
    return True


def _context_manager(lifespan: Callable[[], Any]) -> AbstractAsyncContextManager[Any]:
    made = asynccontextmanager(lifespan)() if inspect.isasyncgenfunction(lifespan) else lifespan()
    if not isinstance(made, AbstractAsyncContextManager):
        raise CannotStart(
            "The app takes no turn, and is not an async context manager function.",
            "Write `async def agent(turn)`, or yield that from an `@asynccontextmanager` function.",
        )
    return made


@contextmanager
def _reported(doing: str) -> Iterator[None]:
    """Reports an exception from the user's code as a reason not to start."""
    try:
        yield
    except CannotStart:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        where = f" (line {frames[-1].lineno} of {frames[-1].filename})"
        raise CannotStart(
            f"{doing} raised {type(error).__name__}: {error}"
            f"{'' if isinstance(error, SyntaxError) else where}.",
            "Mend that, and run it again.",
        ) from error


def _from_module(name: str) -> ModuleType:
    sys.path.insert(0, str(Path.cwd()))
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if error.name and f"{name}.".startswith(f"{error.name}."):
            raise CannotStart(f"There is no module {name!r}.", _FORM) from None
        raise


def _from_file(path: Path) -> ModuleType:
    """Imports a file. As with `python file.py`, it may import its neighbours."""
    path = path.expanduser()
    if not path.is_file():
        raise CannotStart(f"There is no file {path}.", _FORM)
    name = f"_app_{path.stem}" if path.stem in sys.modules else path.stem
    spec = spec_from_file_location(name, path.absolute())
    assert spec and spec.loader
    sys.path.insert(0, str(path.absolute().parent))
    module = sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
