"""Finds the user's agent from `module:name` or `path/to/file.py:name`."""

from __future__ import annotations

import sys
import traceback
from functools import reduce
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from tenure.host.host import named_agents
from tenure.kernel.errors import CannotStart, InvalidArgument
from tenure.turn.port import Agent

_FORM = "Write APP as module:name or path/to/file.py:name."


def load_app(app: str) -> dict[str, Agent]:
    place, _, name = app.rpartition(":")
    if not place or not name:
        raise CannotStart(f"{app!r} does not name an agent.", _FORM)
    try:
        module = _from_file(Path(place)) if place.endswith(".py") else _from_module(place)
    except CannotStart:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        where = f" (line {frames[-1].lineno} of {frames[-1].filename})"
        raise CannotStart(
            f"Importing {place} raised {type(error).__name__}: {error}"
            f"{'' if isinstance(error, SyntaxError) else where}.",
            "Mend that, and run it again.",
        ) from error
    try:
        return named_agents(reduce(getattr, name.split("."), module))  # type: ignore[arg-type]
    except AttributeError:
        own = [k for k, v in vars(module).items() if getattr(v, "__module__", 0) == module.__name__]
        raise CannotStart(
            f"{place} has no {name!r}.", f"It defines: {', '.join(own)}." if own else _FORM
        ) from None
    except InvalidArgument as error:
        raise CannotStart(f"{app}: {error.message}", error.suggestion) from None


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
