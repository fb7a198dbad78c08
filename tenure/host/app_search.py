"""Finds the source of the apps in a folder by its text, since no host may have imported them."""

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice

from tenure.extensions.sandbox.layout import is_inside
from tenure.host.app_version import MAX_SCRIPT_BYTES, source_of_scripts

MAX_ENTRIES = 10_000
MAX_SCRIPTS = 100

_OF_AN_APP = re.compile(
    rb"^[ \t]*(?:(?:from[ \t]+|import[ \t]+(?:[\w. \t]+,[ \t]*)*)tenure\b"
    rb"|(?:async[ \t]+)?def[ \t]+\w+\(\s*(?:self,\s*)?turn\b)",
    re.MULTILINE,
)
_TEST = re.compile(r"test_.*\.py|.*_test\.py|conftest\.py")
_NOT_OWN = "node_modules", "site-packages", "dist-packages", "__pycache__"


def find_scripts(folders: Sequence[str], known: Iterable[str]) -> list[str]:
    """The files that import `tenure` or define a function of a `turn`, apart from tests.

    The `known` come first, so that a sandbox cannot push one past a limit by making more files.
    """
    here = (file for file in known if is_inside(file, folders))
    files = dict.fromkeys(chain(here, *map(_python_files, folders)))
    return [*islice(filter(_is_of_an_app, files), MAX_SCRIPTS)]


def source_of(scripts: Iterable[str], folders: Sequence[str]) -> set[str]:
    """These files or their packages, and what they import from beside them or from `folders`."""
    places = {_with_its_package(script, folders) for script in scripts}
    return source_of_scripts(places, sorted({*map(os.path.dirname, places), *folders}))


def _with_its_package(place: str, folders: Sequence[str]) -> str:
    while (parent := os.path.dirname(place)) not in (place, *folders):
        if not os.path.isfile(os.path.join(parent, "__init__.py")):
            break
        place = parent
    return place


def _python_files(top: str) -> Iterator[str]:
    for entry in islice(_nearest_first(top), MAX_ENTRIES):
        if entry.name.endswith(".py") and not _TEST.fullmatch(entry.name):
            yield entry.path


def _nearest_first(top: str) -> Iterator[os.DirEntry[str]]:
    left = deque([top])
    while left:
        with suppress(OSError), os.scandir(left.popleft()) as entries:
            for entry in entries:
                yield entry
                if entry.is_dir(follow_symlinks=False) and _is_own(entry):
                    left.append(entry.path)


def _is_own(folder: os.DirEntry[str]) -> bool:
    if folder.name.startswith(".") or folder.name in _NOT_OWN:
        return False
    return not os.path.exists(os.path.join(folder, "pyvenv.cfg"))


def _is_of_an_app(file: str) -> bool:
    with suppress(OSError):
        found = os.stat(file)
        return os.path.isfile(file) and _reads_as_an_app(file, found.st_ctime_ns, found.st_size)
    return False


@lru_cache(MAX_ENTRIES)
def _reads_as_an_app(file: str, *version: int) -> bool:
    with open(file, "rb") as opened:
        text = opened.read(MAX_SCRIPT_BYTES).removeprefix(b"\xef\xbb\xbf")
    return (b"tenure" in text or b"turn" in text) and bool(_OF_AN_APP.search(text))
