"""Adapters and probes from other distributions, found through their entry points."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.metadata import EntryPoint, distributions
from typing import Any, NamedTuple, TypeVar

from tenure.adapters.secrets import LocalSecrets
from tenure.host.settings import Settings
from tenure.kernel.errors import CannotStart
from tenure.observability.probes import CALL_FEATURES, COMMAND_FEATURES, Probe, cause_of
from tenure.ports.blobs import Blobs
from tenure.ports.cluster import Bus
from tenure.ports.maintenance import Maintenance
from tenure.ports.runtime import Clock, Ids
from tenure.ports.secrets import Secrets
from tenure.ports.store import Store

T = TypeVar("T")

PORTS: dict[str, type] = {
    "store": Store,
    "blobs": Blobs,
    "keeping": Maintenance,
    "bus": Bus,
    "clock": Clock,
    "ids": Ids,
    "secrets": Secrets,
}

_KINDS = {"tenure.adapters": "adapter", "tenure.probes": "probe"}
_BUILT_IN_PROBES = "store", "blobs", "redis", "ray"
_LEAVE_OUT = "Mend or uninstall it, or leave it out with the setting plugins."


class Plugin(NamedTuple):
    """One entry point of an installed distribution: an adapter or a probe."""

    distribution: str
    version: str
    kind: str
    name: str
    """The port that an adapter is for, or the capability that a probe checks."""
    target: str

    def load(self) -> Any:
        return EntryPoint(self.name, self.target, "").load()


def find_plugins(settings: Settings) -> list[Plugin]:
    """The plugins to use. None is imported yet, so two that conflict cannot have done harm."""
    if [name.lower() for name in settings.plugins] == ["none"]:
        return []
    found, wanted = sorted(_installed()), {_normalized(name) for name in settings.plugins}
    if missing := wanted - {plugin.distribution for plugin in found}:
        raise CannotStart(
            f"The setting 'plugins' names {min(missing)}, which is not an installed plugin.",
            "Install it, or take it out of the setting.",
        )
    chosen: dict[tuple[str, str], Plugin] = {}
    for plugin in found:
        if wanted and plugin.distribution not in wanted:
            continue
        _check_name(plugin)
        if (other := chosen.setdefault((plugin.kind, plugin.name), plugin)) is not plugin:
            raise CannotStart(
                f"The plugins {other.distribution} and {plugin.distribution} both give the "
                f"{plugin.kind} for {plugin.name!r}.",
                "Uninstall one, or list the plugins that you want in the setting plugins.",
            )
    return list(chosen.values())


def adapter_for(port: str, plugins: Sequence[Plugin]) -> Plugin | None:
    return next((each for each in plugins if (each.kind, each.name) == ("adapter", port)), None)


def plugged(
    plugins: Sequence[Plugin], settings: Settings, resources: ExitStack, port: str, built_in: T
) -> T:
    """The adapter for a port. A plugin is given the built-in one, to wrap or to ignore."""
    if not (plugin := adapter_for(port, plugins)):
        return built_in
    with _blaming(plugin):
        adapter: T = plugin.load()(settings, built_in)
        if adapter is not built_in and (close := getattr(adapter, "close", None)):
            resources.callback(close)
        methods = [name for part in PORTS[port].__mro__ for name in vars(part) if name[0] != "_"]
        if lacking := [name for name in methods if not hasattr(adapter, name)]:
            raise TypeError(f"its adapter lacks {', '.join(lacking)}")
    return adapter


def open_secrets(
    settings: Settings, resources: ExitStack, plugins: Sequence[Plugin] | None = None
) -> Secrets:
    chosen = find_plugins(settings) if plugins is None else plugins
    return plugged(chosen, settings, resources, "secrets", LocalSecrets())


def plugin_probes(plugins: Sequence[Plugin]) -> dict[str, Probe]:
    return {plugin.name: _probe(plugin) for plugin in plugins if plugin.kind == "probe"}


def _probe(plugin: Plugin) -> Probe:
    with _blaming(plugin):
        given = plugin.load()
        probe = given if isinstance(given, Probe) else Probe(given)
        if not callable(probe.check) or inspect.iscoroutinefunction(probe.check):
            raise TypeError("a probe is a plain function, or a tenure.Probe of one")
        for feature in probe.features:
            if feature not in COMMAND_FEATURES and not feature.startswith(CALL_FEATURES):
                known = *COMMAND_FEATURES, *(f"{kind}NAME" for kind in CALL_FEATURES)
                raise ValueError(f"there is no feature {feature!r}, only {', '.join(known)}")
    return probe


def _installed() -> Iterator[Plugin]:
    """Every installed plugin. `entry_points()` would parse each distribution's file, slowly."""
    seen = set()
    for distribution in distributions():
        if "[tenure." in (distribution.read_text("entry_points.txt") or ""):
            if (name := _normalized(distribution.name)) in seen:
                continue
            seen.add(name)
            for entry in distribution.entry_points:
                if kind := _KINDS.get(entry.group):
                    yield Plugin(name, distribution.version, kind, entry.name, entry.value)


def _check_name(plugin: Plugin) -> None:
    with _blaming(plugin):
        if plugin.kind == "adapter" and plugin.name not in PORTS:
            raise ValueError(f"there is no such port, only {', '.join(PORTS)}")
        if plugin.kind == "probe" and plugin.name in _BUILT_IN_PROBES:
            raise ValueError("Tenure probes that itself")


def _normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


@contextmanager
def _blaming(plugin: Plugin) -> Iterator[None]:
    """Turns any error into a refusal to start that names the plugin."""
    try:
        yield
    except Exception as error:
        raise CannotStart(
            f"The {plugin.kind} for {plugin.name!r} from the plugin {plugin.distribution} cannot "
            f"be used: {cause_of(error).rstrip('.')}.",
            _LEAVE_OUT,
        ) from error
