"""Searches catalogues, which list where releases are. Nothing in a catalogue is trusted."""

import io
import re
from codecs import BOM_UTF8
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from tenure.extensions.broker.policy import read_policy
from tenure.extensions.install.download import Download, get
from tenure.extensions.manifest import Name, Version
from tenure.extensions.urls import shown
from tenure.kernel.errors import DependencyUnavailable, NotFound, TenureError

MAX_CATALOGUE_BYTES = 16 << 20


class _Listing(BaseModel):
    name: Name
    version: Version
    description: str = ""
    # Never a local path: a folder would be installed with no signature.
    source: Annotated[str, Field(pattern=r"^(https?|oci|git\+(https?|ssh|git))://")]
    digest: Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$")]

    def has_all(self, words: str) -> bool:
        text = f"{self.name} {self.description}".lower()
        return all(word in text for word in words.lower().split())


class _Index(BaseModel):
    extensions: list[_Listing]


def search(home: Path, words: str = "") -> tuple[list[_Listing], list[str]]:
    """The listings that have all the words, and why each optional catalogue is missing."""
    if not (catalogues := read_policy(home).catalogue):
        raise NotFound(
            "No catalogue is set up.",
            "Add a [[catalogue]] with a `url` to policy.toml in the home, "
            "or give `tenure ext install` an address, or a folder as ./NAME.",
        )
    with ThreadPoolExecutor(8) as pool:
        reads = [pool.submit(_read, catalogue.url) for catalogue in catalogues]
    listings, unreachable = [], []
    for catalogue, read in zip(catalogues, reads, strict=True):
        try:
            listings += [listing for listing in read.result() if listing.has_all(words)]
        except TenureError as error:
            if catalogue.required:
                raise
            unreachable.append(error.message)
    return listings, unreachable


def newest(home: Path, name: str) -> _Listing:
    found, unreachable = search(home, name)
    listings = [listing for listing in found if listing.name == name]
    if not listings:
        raise NotFound(
            " ".join([f"No catalogue lists {name!r}.", *unreachable]),
            "Try `tenure ext search`.",
        )
    return max(listings, key=lambda listing: version_key(listing.version))


def version_key(version: str) -> tuple[object, ...]:
    """Orders versions as SemVer does, but `rc10` comes after `rc9`, and `1.0` equals `1.0.0`."""
    parts = re.fullmatch(r"([\d.]*\d)[-.]?([^+]*).*", version)
    assert parts, "a Version starts with a number"
    numbers = [*map(int, parts[1].split(".")), 0, 0, 0][:4]
    words = re.findall(r"\d+|[a-z]+", parts[2].lower())
    return numbers, not words, [(0, int(word)) if word.isdigit() else (1, word) for word in words]


def _read(url: str) -> list[_Listing]:
    content = io.BytesIO()
    get(url, Download(content, None, MAX_CATALOGUE_BYTES))
    try:
        return _Index.model_validate_json(content.getvalue().removeprefix(BOM_UTF8)).extensions
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise DependencyUnavailable(
            f"{shown(url)} is not a catalogue: {where}: {problem['msg']}.",
            "Tell whoever keeps it.",
        ) from None
