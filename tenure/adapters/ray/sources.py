"""The user's modules as a gateway started with them, for the shards of its private cluster.

Those shards work on the gateway's own files and not on a snapshot, since an agent may write there.
Without this, one that restarts would import whatever has been edited since.
"""

from __future__ import annotations

import inspect
import sys
import sysconfig
from contextlib import suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from typing import NoReturn

Sources = dict[str, tuple[str, bytes]]
"""The path and the source of each module, by its name."""


def imported_sources() -> Sources:
    """What this process has imported, other than Python, Tenure and installed packages."""
    sources, stdlib = Sources(), sysconfig.get_path("stdlib")
    for module in list(sys.modules.values()):
        spec = inspect.getattr_static(module, "__spec__", None)
        if not isinstance(spec, ModuleSpec) or type(spec.loader) is not SourceFileLoader:
            continue
        path = Path(spec.loader.path)
        installed = path.is_relative_to(stdlib) or {"site-packages", "dist-packages"} & {
            *path.parts
        }
        if not installed and spec.name.partition(".")[0] != "tenure":
            with suppress(OSError):
                sources[spec.name] = str(path), path.read_bytes()
    return sources


def import_from(sources: Sources) -> None:
    """From now on these modules come from `sources`. Each keeps its own `__file__`."""
    sys.meta_path.insert(0, _Finder(sources))


class _Finder:
    def __init__(self, sources: Sources) -> None:
        self._sources = sources

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in self._sources:
            return None
        file, source = self._sources[name]
        return spec_from_file_location(name, file, loader=_Loader(name, file, source))


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_data(self, path: str) -> bytes:
        return self._source if path == self.path else super().get_data(path)

    def path_stats(self, path: str) -> NoReturn:
        """Without these, Python neither reads nor writes the file's cached bytecode."""
        raise OSError
