"""Searches catalogues, which list where releases are. Nothing in a catalogue is trusted."""

import io
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from tenure.extensions.broker.policy import CatalogueConfig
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


class _Index(BaseModel):
    extensions: list[_Listing]


class _Found(NamedTuple):
    listings: list[_Listing]
    unreachable: list[str]
    """Why each optional catalogue is missing. If there are any, the results are partial."""


def search(catalogues: list[CatalogueConfig], words: str = "") -> _Found:
    if not catalogues:
        raise NotFound(
            "No catalogue is set up.",
            suggestion="Add a [[catalogue]] with a `url` to policy.toml in the home, "
            "or give `tenure ext install` an address, or a folder as ./NAME.",
        )
    with ThreadPoolExecutor(8) as pool:
        reads = [pool.submit(_read, catalogue.url) for catalogue in catalogues]
    found = _Found([], [])
    for catalogue, read in zip(catalogues, reads, strict=True):
        try:
            found.listings.extend(
                listing
                for listing in read.result()
                if all(
                    word in f"{listing.name} {listing.description}".lower()
                    for word in words.lower().split()
                )
            )
        except TenureError as error:
            if catalogue.required:
                raise
            found.unreachable.append(error.message)
    return found


def newest(catalogues: list[CatalogueConfig], name: str) -> _Listing:
    found = search(catalogues, name)
    listings = [listing for listing in found.listings if listing.name == name]
    if not listings:
        raise NotFound(
            " ".join([f"No catalogue lists {name!r}.", *found.unreachable]),
            suggestion="Try `tenure ext search`.",
        )
    return max(listings, key=lambda listing: version_key(listing.version))


def version_key(version: str) -> tuple[int, ...]:
    return tuple([*map(int, version.split(".")), 0, 0, 0][:4])


def _read(url: str) -> list[_Listing]:
    content = io.BytesIO()
    get(url, Download(content, None, MAX_CATALOGUE_BYTES))
    try:
        return _Index.model_validate_json(
            content.getvalue().removeprefix(b"\xef\xbb\xbf")
        ).extensions
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise DependencyUnavailable(
            f"{shown(url)} is not a catalogue: {where}: {problem['msg']}.",
            suggestion="Tell whoever keeps it.",
        ) from None
