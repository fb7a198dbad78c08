"""Gathers what of a host no extension may reach: its store, sockets, secrets and app."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

from tenure.extensions.files import editing, read_json
from tenure.extensions.sandbox.sandboxes import OffLimits, gives_working_folder
from tenure.host.app_search import find_scripts, source_of
from tenure.host.app_version import own_source
from tenure.host.endpoint import find_endpoint
from tenure.host.settings import Settings

_DEFAULT_PORTS = {"postgres": 5432, "postgresql": 5432, "redis": 6379, "rediss": 6379}
_DEFAULT_PORTS |= {"http": 80, "https": 443, "ray": 10001, "gcs": 6379}
_APP = "extensions/app.json"


class HostsOwn:
    """`reveal` gives the value of a setting that may be a reference to a secret."""

    def __init__(self, settings: Settings, reveal: Callable[[str], str]) -> None:
        self._settings, self._reveal, self._home = settings, reveal, settings.home.absolute()
        self._modules_seen = 0

    def off_limits(self) -> OffLimits:
        settings, endpoint = self._settings, find_endpoint(self._home)
        references = (each for each in vars(settings).values() if isinstance(each, str))
        paths = [
            *(settings.socket, settings.tls_key, settings.tls_cert, settings.archives),
            settings.blobs if "://" not in (settings.blobs or "") else None,
            *(each.removeprefix("file:") for each in references if each.startswith("file:")),
            endpoint and endpoint.socket,
            *(host for host, _ in self._services if host.startswith("/")),
        ]
        listening = endpoint and endpoint.url, read_json(self._home / "mcp.json", {}).get("url")
        addresses = [*self._services, *_addresses(listening)]
        return OffLimits(
            [os.path.abspath(os.path.expanduser(path)) for path in paths if path],
            *self._app(),
            [(host, port) for host, port in addresses if port and not host.startswith("/")],
        )

    @cached_property
    def _services(self) -> list[tuple[str, int]]:
        settings = self._settings
        urls = [each and self._reveal(each) for each in (settings.store, settings.redis)]
        if head := settings.ray_address:
            urls.append(head if "://" in head else f"gcs://{head}")
        return list(_addresses(urls))

    def _app(self) -> tuple[list[str], list[str]]:
        if self._modules_seen != len(sys.modules):
            self._modules_seen = len(sys.modules)
            note_app(self._home)
        noted = read_json(self._home / _APP, {})
        source = {*noted.get("source", []), *self._unimported(noted.get("scripts", []))}
        python = {*noted.get("python", []), *_python()}
        return sorted(filter(os.path.exists, source)), [*python]

    def _unimported(self, known: list[str]) -> set[str]:
        """The source of the apps in the working folder, which a host may never have run."""
        folders = [os.getcwd()]
        if self._home.name == ".tenure" and str(self._home.parent) not in folders:
            folders.insert(0, str(self._home.parent))
        scripts = find_scripts([*filter(gives_working_folder, folders)], known)
        if not {*scripts} <= {*known}:
            with editing(self._home / _APP, {}) as noted:
                kept = filter(os.path.exists, noted.get("scripts", []))
                noted["scripts"] = [*dict.fromkeys([*kept, *scripts])]
        return source_of([*filter(os.path.exists, [os.path.abspath("app.py")]), *scripts], folders)


def note_app(home: Path) -> None:
    """Records where this process's app is, for the hosts of `tenure x`, which do not import it."""
    found, known = {"source": own_source(), "python": {*_python()}}, read_json(home / _APP, {})
    if any(not paths <= {*known.get(kind, [])} for kind, paths in found.items()):
        with editing(home / _APP, {}) as noted:
            for kind, paths in found.items():
                noted[kind] = sorted({*filter(os.path.exists, noted.get(kind, [])), *paths})


def _python() -> list[str]:
    libraries = (each for each in sys.path if each.endswith(("site-packages", "dist-packages")))
    return [sys.prefix, sys.base_prefix, *libraries, str(Path(__file__).parents[1])]


def _addresses(urls: Iterable[str | None]) -> Iterator[tuple[str, int]]:
    """The hosts and ports of URLs. PostgreSQL's may list several, or name a socket's folder."""
    for url in map(urlsplit, filter(None, urls)):
        query = dict(parse_qsl(url.query))
        ports = [int(port) for port in query.get("port", "").split(",") if port.isdigit()]
        places = url.netloc.rpartition("@")[2].split(",")
        if url.scheme == "unix":
            yield url.path, 0
        for place in (urlsplit(f"//{each}") for each in places):
            with suppress(ValueError):
                name = unquote(place.netloc.partition(":")[0])
                name = name if name.startswith("/") else place.hostname or "localhost"
                usual = place.port or _DEFAULT_PORTS.get(url.scheme, 0)
                for host in query.get("host", name).split(","):
                    yield from ((host, port) for port in ports or [usual])
