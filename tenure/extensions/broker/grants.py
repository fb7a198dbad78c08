"""The grants and revocations of `tenure ext allow` and `revoke`, shared by all processes."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from tenure.extensions.files import locked, read_json, write_json
from tenure.extensions.sandbox.permissions import SandboxGrant
from tenure.kernel.errors import Conflict

_REVOKED = "revoked"


class GrantStatus(NamedTuple):
    """What has been granted or revoked for one command."""

    revoked: bool
    revocations: int
    """Grows at each revocation, so that an answer asked for before one can be recognised."""
    operations: list[str]
    resources: list[str]
    publisher: str | None


class Grants:
    """Grants by name: an extension, or one command. A command's own entry takes precedence."""

    def __init__(self, root: Path) -> None:
        self._file = root / "grants.json"

    def status(self, command: str) -> GrantStatus:
        stored, extension = self._read(), _extension(command)
        entry = stored["entries"].get(command) or stored["entries"].get(extension) or {}
        grant = {} if entry == _REVOKED else entry
        return GrantStatus(
            entry == _REVOKED,
            stored["revocations"].get(extension, 0),
            grant.get("operations", []),
            grant.get("resources", []),
            grant.get("publisher"),
        )

    def sandbox(self, extension: str, publisher: str | None) -> SandboxGrant:
        found = self._read().get("sandboxes", {}).get(extension)
        is_theirs = found and found["publisher"] == publisher
        return SandboxGrant.model_validate(found["grant"] if is_theirs else {})

    def set_sandbox(self, extension: str, publisher: str | None, grant: SandboxGrant) -> None:
        with self._changing(None) as stored:
            entry = {"publisher": publisher, "grant": grant.model_dump(exclude_unset=True)}
            stored.setdefault("sandboxes", {})[extension] = entry

    def summary(self, extension: str) -> str:
        entries = self._read()["entries"]
        if any(name.startswith(f"{extension}.") for name in entries):
            return "by command"
        if extension not in entries:
            return "by policy only"
        return _REVOKED if entries[extension] == _REVOKED else "allowed"

    def allow(
        self, name: str, operations: Iterable[str], resources: Iterable[str], publisher: str | None
    ) -> None:
        """Adds to what `name` has. Resources that an update asks for later are not covered.

        Only a grant of `run` lifts a revocation, or replaces what was said of single commands.
        """
        operations, resources = set(operations), sorted(resources)
        with self._changing(name if "run" in operations else None) as stored:
            if "run" not in operations and self.status(name).revoked:
                raise Conflict(
                    f"{name} is revoked, and this would not lift that.",
                    f"First run `tenure ext allow {name}`, perhaps with --by-policy.",
                )
            for each in {name, *(key for key in stored["entries"] if _extension(key) == name)}:
                had = self.status(each)
                if each == name or not had.revoked:
                    kept = had.operations if had.publisher == publisher else []
                    stored["entries"][each] = {
                        "operations": sorted({*kept, *operations}),
                        "resources": resources,
                        "publisher": publisher,
                    }

    def revoke(self, name: str) -> None:
        with self._changing(name) as stored:
            stored["entries"][name] = _REVOKED
            extension = _extension(name)
            stored["revocations"][extension] = stored["revocations"].get(extension, 0) + 1

    def forget(self, name: str) -> None:
        """Leave `name` to the policy file alone."""
        with self._changing(name) as stored:
            stored["entries"].pop(name, None)

    def withdraw(self, extension: str) -> None:
        """Drop what was allowed, and keep what was revoked."""
        with self._changing(None) as stored:
            stored.get("sandboxes", {}).pop(extension, None)
            stored["entries"] = {
                name: entry
                for name, entry in stored["entries"].items()
                if _extension(name) != extension or entry == _REVOKED
            }

    @contextmanager
    def _changing(self, name: str | None) -> Iterator[dict[str, Any]]:
        """Edits the file under its lock. An entry for an extension replaces its commands' own."""
        with locked(self._file.with_suffix(".lock")):
            stored = self._read()
            for key in [key for key in stored["entries"] if key != name == _extension(key)]:
                del stored["entries"][key]
            yield stored
            write_json(self._file, stored)

    def _read(self) -> dict[str, Any]:
        return dict(read_json(self._file, {"entries": {}, "revocations": {}}))


def _extension(command: str) -> str:
    return command if command.startswith("effect:") else command.partition(".")[0]
