"""Finds the new files by which a sandbox could get round what is read-only, and sets them aside.

One is a module beside the app that is named like another, and so would be imported in its place.
The other is a file that sends Git to another folder's hooks. Neither can have a placeholder.
"""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.machinery import all_suffixes

_ALWAYS_IMPORTED = "tenure", "sitecustomize", "usercustomize"
_SUFFIXES = tuple(all_suffixes())


class Planted:
    """Watches the `forbidden` paths, and the `folders` that come before `libraries` in imports."""

    def __init__(
        self, forbidden: Sequence[str], folders: Sequence[str], libraries: Sequence[str]
    ) -> None:
        self._forbidden, self._folders, self._libraries = forbidden, folders, libraries
        self._before = set(self._modules())
        self._taken: set[str] = set()

    def set_aside(self) -> str | None:
        """Renames what has been planted, and says what that was."""
        new = [path for path in self._modules() if path not in self._before]
        planted = [*filter(self._shadows, new), *filter(os.path.lexists, self._forbidden)]
        for path in planted:
            with suppress(OSError):
                os.rename(path, f"{path}.refused-{time.time_ns()}")
        if not planted:
            return None
        return f"it made {planted[0]}, which could take over the app or Git, and has been renamed"

    def _modules(self) -> Iterator[str]:
        for folder in self._folders:
            for name in _names_in(folder):
                path = os.path.join(folder, name)
                is_package = (os.path.lexists(f"{path}/__init__{suffix}") for suffix in _SUFFIXES)
                # A link may come to lead to a package later.
                if name.endswith(_SUFFIXES) or os.path.islink(path) or any(is_package):
                    yield path

    def _shadows(self, path: str) -> bool:
        if not self._taken:
            names = [name for folder in self._libraries for name in _names_in(folder)]
            self._taken = {*map(_stem, names), *sys.stdlib_module_names, *_ALWAYS_IMPORTED}
        neighbours = (
            each for each in self._before if os.path.dirname(each) == os.path.dirname(path)
        )
        is_importable = path.endswith(_SUFFIXES) or os.path.basename(path).isidentifier()
        return is_importable and (
            _stem(path) in self._taken or _stem(path) in map(_stem, neighbours)
        )


def _names_in(folder: str) -> list[str]:
    with suppress(OSError):
        return os.listdir(folder)
    return []


def _stem(path: str) -> str:
    return os.path.basename(path).partition(".")[0]
