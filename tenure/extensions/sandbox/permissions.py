"""What an extension may reach beyond its own folders: the `[sandbox]` table, and its grant."""

# ruff: noqa: RUF012 (pydantic copies mutable defaults)

import ipaddress
import os
import re
import shlex
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, field_validator

from tenure.extensions.documents import Table

MAX_ENTRIES = 64

_HOST = re.compile(r"(?P<name>\[[0-9a-f:.]+\]|[a-z0-9_-]+(\.[a-z0-9_-]+)*)(:(?P<port>\d{1,5}))?")
WEB_PORTS = 80, 443


def _path(text: str) -> str:
    if not (text.startswith(("/", "~/")) or text == "~") or not text.isprintable():
        raise ValueError(f"{text!r} must start with / or ~/")
    if ".." in text.split("/"):
        raise ValueError(f"{text!r} must be written without ..")
    return os.path.normpath(text)


def addresses_of(host: str) -> list[tuple[str, int]]:
    """The name and port of `NAME:PORT`. A name by itself stands for the ports 80 and 443."""
    found = _HOST.fullmatch(host.lower())
    if not found or not 0 < int(found["port"] or 80) < 1 << 16:
        raise ValueError(f'{host!r} is not a host: write "example.com" or "example.com:5432"')
    name = found["name"].strip("[]")
    if ":" in name and not ipaddress.ip_address(name).is_loopback:
        raise ValueError(f"give {host} by its name or its IPv4 address")
    return [(name, port) for port in ([int(found["port"])] if found["port"] else WEB_PORTS)]


def host_of(url: str) -> str:
    """The `NAME:PORT` that an HTTP address leads to."""
    parts = urlsplit(url)
    name = (parts.hostname or "").encode("idna").decode().rstrip(".")
    port = parts.port or WEB_PORTS[parts.scheme == "https"]
    return f"[{name}]:{port}" if ":" in name else f"{name}:{port}"


_Paths = Annotated[list[Annotated[str, AfterValidator(_path)]], Field(max_length=MAX_ENTRIES)]


class Permissions(Table):
    """The paths, network and limits of a sandbox. The default is the least that any one has."""

    read: _Paths = []
    write: _Paths = []
    network: bool | list[str] = False
    memory: Annotated[int, Field(ge=16, le=1 << 20)] = 2048
    """In MiB, for all of its processes together."""
    processes: Annotated[int, Field(ge=1, le=32_768)] = 256

    @field_validator("network", mode="before")
    @classmethod
    def _hosts(cls, network: Any) -> Any:
        if isinstance(network, bool):
            return network
        if not isinstance(network, list) or len(network) > MAX_ENTRIES:
            raise ValueError(f"write true, false or a list of up to {MAX_ENTRIES} hosts")
        for host in network:
            if not isinstance(host, str):
                raise ValueError(f"{host!r:.80} is not a host: write it in quotes")
            addresses_of(host)
        return [host.lower() for host in network]

    @property
    def hosts(self) -> list[str]:
        return self.network if isinstance(self.network, list) else []

    @property
    def stated(self) -> dict[str, Any]:
        """Only the keys that were given."""
        return self.model_dump(exclude_unset=True)

    def plus(self, other: "Permissions") -> Self:
        """With the paths and hosts of `other` too, and with any limit that it states."""
        has_all = self.network is True or other.network is True
        both = {
            "read": sorted({*self.read, *other.read}),
            "write": sorted({*self.write, *other.write}),
            "network": has_all or sorted({*self.hosts, *other.hosts}) or False,
        }
        return self.model_copy(update=other.stated | both)

    def within(self, other: "Permissions") -> Self:
        """The part of this that `other` covers."""
        hosts = [host for host in self.hosts if host in other.hosts] or False
        if other.network is True or self.network is True:
            network = self.network if other.network is True else other.network
        else:
            network = hosts
        return self.model_copy(
            update={
                "read": [path for path in self.read if path in (*other.read, *other.write)],
                "write": [path for path in self.write if path in other.write],
                "network": network,
                "memory": min(self.memory, other.memory),
                "processes": min(self.processes, other.processes),
            }
        )

    def beyond(self, other: "Permissions") -> list[str]:
        """What this has and `other` lacks, as options of `tenure ext allow`."""
        covered = self.within(other)
        return [
            *(f"--read {shlex.quote(path)}" for path in self.read if path not in covered.read),
            *(f"--write {shlex.quote(path)}" for path in self.write if path not in covered.write),
            *(["--network"] if self.network is True and other.network is not True else []),
            *(f"--host {host}" for host in self.hosts if host not in covered.hosts),
            *([f"--memory {self.memory}"] if self.memory > other.memory else []),
            *([f"--processes {self.processes}"] if self.processes > other.processes else []),
        ]


class SandboxGrant(Table):
    """What `tenure ext allow` has given to an extension's sandbox."""

    asked: Permissions = Permissions()
    """What its manifest asked for at that time."""
    added: Permissions = Permissions()
    """What the operator gave besides."""
    is_off: bool = False

    @property
    def options(self) -> list[str]:
        """All that it gives, as options of `tenure ext allow`."""
        return ["--no-sandbox"] if self.is_off else self.given(self.asked).beyond(Permissions())

    def withheld(self, asking: Permissions) -> list[str]:
        """What a release asks for and no `allow` has seen, as options of that command."""
        return [] if self.is_off else asking.beyond(self.asked.plus(self.added))

    def given(self, asking: Permissions) -> Permissions:
        """What a release gets. An update cannot widen it, but may narrow it.

        Hosts that the operator has listed take the place of a whole network that it asks for.
        """
        granted = asking.within(self.asked)
        if granted.network is True and self.added.hosts:
            granted = granted.model_copy(update={"network": False})
        return granted.plus(self.added)
