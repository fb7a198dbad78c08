"""The default `app_version`: a digest of the app's own source.

That is the package or module that each agent comes from, and all that it imports from outside the
standard library and the installed libraries. Imports are read from the text, so the digest does not
depend on what a process has imported so far, or on the folder that the code is in.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from hashlib import blake2b
from importlib.machinery import PathFinder, SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from tenure.turn.port import Agent, Agents

MAX_SCRIPT_BYTES = 1 << 20
"""How much is read of a file that no host has imported, and so a sandbox may have written."""

_IMPORT = re.compile(rb"\n[ \t]*(?:from[ \t]+(\w+)|import[ \t]+([\w., \t]+))")
_LIBRARY_FOLDERS = frozenset({"site-packages", "dist-packages"})
_NO_SOURCE = frozenset({"__pycache__", "node_modules"})
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


class _FromLifespan(dict[str, Agent]):
    lifespan: object


def made_by(lifespan: object, agents: Agents) -> dict[str, Agent]:
    """The same agents, whose version also covers the code of the lifespan that yielded them."""
    marked = _FromLifespan(agents)
    marked.lifespan = lifespan
    return marked


def lifespan_of(agents: Agents) -> object:
    return agents.lifespan if isinstance(agents, _FromLifespan) else None


def app_version_of(agents: Agents) -> str:
    """The version of these agents' code. Call it in the process that has imported them."""
    code = [*agents.values(), *filter(None, [lifespan_of(agents)])]
    modules = {module for each in code for module in _modules_of(each)}
    modules = modules or {*_callers()} or {*filter(_is_own, [sys.modules["__main__"]])}
    parts = {part for module in modules for part in _digests(module)}
    return blake2b(b"".join(sorted(parts)), digest_size=6).hexdigest()


@contextmanager
def without_cached_bytecode() -> Iterator[None]:
    """Has the app's own files compiled from their text, which is what their version stands for.

    Python trusts cached bytecode if the file's size and second are the same, as they are after a
    quick edit, or in a build that fixes all times.
    """
    path_stats = SourceFileLoader.path_stats

    def unless_own(loader: SourceFileLoader, path: str) -> Mapping[str, Any]:
        if _is_installed(path) or _is_tenure_or_standard(loader.name):
            return path_stats(loader, path)
        raise OSError  # This is how a loader says that it can use no cache.

    SourceFileLoader.path_stats = unless_own  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        SourceFileLoader.path_stats = path_stats  # type: ignore[method-assign]


def own_source() -> set[str]:
    """The app's files and packages: those that this process has imported, and those they import."""
    places: set[str] = set()
    for module in filter(_is_own, list(sys.modules.values())):
        package = sys.modules.get((module.__package__ or "").partition(".")[0])
        places |= {*getattr(package, "__path__", [getattr(module, "__file__", None) or ""])}
    return _with_their_imports(frozenset(filter(os.path.exists, places)))


def source_of_scripts(places: set[str], folders: list[str]) -> set[str]:
    """Files and packages that have not been imported, and those in `folders` that they import."""
    return {*places, *(place for place, _, _ in _read_source(places, folders))}


@cache
def _with_their_imports(places: frozenset[str]) -> set[str]:
    return {*map(os.path.abspath, {*places, *(place for place, _, _ in _read_source(places))})}


def _modules_of(agent: object) -> Iterator[ModuleType]:
    """The module that defines an agent, and for one that was put together, those that hold it."""
    code = agent
    while isinstance(code, partial | MethodType) or hasattr(code, "__wrapped__"):
        names = ("func",) if isinstance(code, partial) else ("__func__", "__wrapped__")
        code = next(getattr(code, name) for name in names if hasattr(code, name))
    home = sys.modules.get(getattr(code, "__module__", None) or "")
    if home and not _is_tenure_or_standard(home.__name__):
        yield home
        if _holds(home, agent):
            return
    yield from (
        each for each in list(sys.modules.values()) if _is_own(each) and _holds(each, agent)
    )


def _holds(module: ModuleType, agent: object) -> bool:
    return any(
        value is agent or (type(value) is dict and any(each is agent for each in [*value.values()]))
        for value in list(vars(module).values())
    )


def _callers() -> Iterator[ModuleType]:
    """The app's modules on the stack, which stand in for a framework's agent that none holds."""
    frame: FrameType | None = sys._getframe()
    while frame:
        module = sys.modules.get(frame.f_globals.get("__name__", ""))
        if module and _is_own(module):
            yield module
        frame = frame.f_back


def _is_own(module: object) -> bool:
    if type(module) is not ModuleType or _is_tenure_or_standard(vars(module).get("__name__", "")):
        return False
    file = vars(module).get("__file__")
    return not _is_installed(file) if file else module.__name__ == "__main__"


def _is_tenure_or_standard(name: str) -> bool:
    top = name.partition(".")[0]
    return top == "tenure" or (top in sys.stdlib_module_names and top != "__main__")


def _is_installed(path: str) -> bool:
    return path.startswith(_STANDARD_LIBRARY) or not _LIBRARY_FOLDERS.isdisjoint(path.split(os.sep))


@cache
def _digests(module: ModuleType) -> frozenset[bytes]:
    """One for each file. They are kept, since a file may change while its old code is running."""
    package = sys.modules.get((module.__package__ or "").partition(".")[0])
    if package and hasattr(package, "__path__"):
        return _digests(package) if package is not module else _with_imports(package.__path__)
    file = getattr(module, "__file__", None)
    if file and os.path.isfile(file):
        return _with_imports([file])
    return frozenset({blake2b(repr([*_compiled(vars(module), module.__name__)]).encode()).digest()})


def _with_imports(places: Iterable[str]) -> frozenset[bytes]:
    texts = (os.fsencode(name) + text for _, name, text in _read_source(places))
    return frozenset(blake2b(text).digest() for text in texts)


def _read_source(
    places: Iterable[str], folders: Sequence[str] = ()
) -> Iterator[tuple[str, str, bytes]]:
    """The place, name and text of each file in these places, and in those that they import."""
    left, seen, files = [*places], set[str](), set[str]()
    while left:
        for name, file in _source_files(Path(place := left.pop())):
            if file in files or not os.path.isfile(file):
                continue
            files.add(file)
            try:
                with open(file, "rb", buffering=0) as opened:
                    text = opened.read(MAX_SCRIPT_BYTES if folders else None)
            except OSError:
                continue  # Python cannot import it either.
            text = b"\n" + text.removeprefix(b"\xef\xbb\xbf").replace(b"\r", b"")
            yield place, name, text
            for imported in _imported_by(text) - seen:
                seen.add(imported)
                for folder in folders or (None,):
                    left += _own_places(imported, folder)


def _source_files(place: Path) -> Iterator[tuple[str, str]]:
    """A module's file, or all of a package's, each with its path from the top of the package."""
    if not place.is_dir():
        yield place.name, str(place)
    for folder, folders, names in os.walk(place):
        folders[:] = [name for name in folders if name.isidentifier() and name not in _NO_SOURCE]
        top = Path(folder).relative_to(place.parent).as_posix()
        for name in names:  # A `Path` for each file would take as long as reading it.
            if name.endswith(".py"):
                yield f"{top}/{name}".removeprefix("./"), os.path.join(folder, name)


def _imported_by(text: bytes) -> set[str]:
    listed = (
        each for first, several in _IMPORT.findall(text) for each in (first or several).split(b",")
    )
    return {words[0].decode() for each in listed if (words := each.replace(b".", b" ").split())}


def _own_places(name: str, folder: str | None) -> list[str]:
    """Where a top-level module or package is, unless it is a library. Nothing is imported."""
    if _is_tenure_or_standard(name) or name == "__main__":
        return []
    try:
        spec = PathFinder.find_spec(name, [folder]) if folder else find_spec(name)
    except (ImportError, ValueError):
        return []
    if spec is None:
        return []
    places = spec.submodule_search_locations or [spec.origin or ""] * spec.has_location
    return [place for place in places if place and not _is_installed(place)]


def _compiled(names: dict[str, object], module: str) -> Iterator[object]:
    """The functions and classes of a module that has no file, such as a notebook's."""
    for name, value in list(names.items()):
        if isinstance(value, FunctionType) and value.__module__ == module:
            yield name, _instructions(value.__code__)
        elif isinstance(value, type) and value.__module__ == module:
            methods = {k: v for k, v in vars(value).items() if isinstance(v, FunctionType)}
            yield name, [*getattr(value, "__annotations__", ())], [*_compiled({**methods}, module)]


def _instructions(value: object) -> object:
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, [*map(_instructions, value.co_consts)]
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value
