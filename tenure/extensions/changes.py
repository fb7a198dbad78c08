"""Says how two revisions differ, and which commands of a new release must wait for `allow`."""

from collections.abc import Iterator
from contextlib import suppress

from tenure.extensions.manifest import Manifest
from tenure.extensions.profile import ExtensionProfile, Installed, Revision
from tenure.kernel.errors import TenureError


def new_commands(old: Manifest, new: Manifest) -> list[str]:
    """The commands that were added, or whose terms have changed."""
    terms = {name: command.terms for name, command in old.commands.items()}
    return [name for name, command in new.commands.items() if terms.get(name) != command.terms]


def between(profile: ExtensionProfile, before: Revision, after: Revision) -> Iterator[str]:
    """A line for each difference."""
    for name in sorted(before.extensions | after.extensions):
        old, new = before.extensions.get(name), after.extensions.get(name)
        if old and new:
            yield from (f"{name}: {line}" for line in _of_extension(profile, old, new))
        elif gone := old or new:
            yield f"{name}: {gone.version} is {'removed' if old else 'installed'}"


def _of_extension(profile: ExtensionProfile, old: Installed, new: Installed) -> Iterator[str]:
    if old.digest != new.digest:
        is_same = old.version == new.version
        yield f"other files, still {new.version}" if is_same else f"{old.version} -> {new.version}"
    if old.publisher != new.publisher:
        yield f"signed by {new.publisher or 'no one'}, in place of {old.publisher or 'no one'}"
    for key in sorted(old.settings | new.settings):
        if (was := old.settings.get(key)) != (value := new.settings.get(key)):
            yield f"setting {key}: {was!r} -> {value!r}"
    if old.trust_hints != new.trust_hints:
        yield f"its hints are {'' if new.trust_hints else 'not '}trusted"
    with suppress(TenureError):  # Its files may be gone.
        yield from _of_manifest(profile.manifest(old.digest), profile.manifest(new.digest))


def _of_manifest(old: Manifest, new: Manifest) -> Iterator[str]:
    for name in new_commands(old, new):
        terms, was = new.commands[name].terms, old.commands.get(name)
        yield f"{name} changes: {was.terms} -> {terms}" if was else f"adds {name} ({terms})"
    yield from (f"drops {name}" for name in old.commands if name not in new.commands)
    if more := new.sandbox.beyond(old.sandbox):
        yield f"asks for {' '.join(more)}"
    if less := old.sandbox.beyond(new.sandbox):
        yield f"gives up {' '.join(less)}"
    if set(old.environment.requirements) != set(new.environment.requirements):
        yield f"needs {', '.join(new.environment.requirements) or 'no packages'}"
