"""The grants and revocations of `tenure ext allow` and `revoke`, kept in the store's access log.

An entry says who changed what. If it is about one extension's grants, it also holds them whole.
"""

import socket
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from contextvars import Context
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tenure.extensions.files import read_json
from tenure.extensions.sandbox.permissions import SandboxGrant
from tenure.journal import access as access_log
from tenure.kernel.errors import Conflict, DependencyUnavailable, TenureError
from tenure.kernel.events import LOCAL, Payload
from tenure.ports.store import AccessLog

_REVOKED = "revoked"
_OLD_FILE = "extensions/grants.json"


class GrantStatus(NamedTuple):
    """What has been granted or revoked for one command."""

    revoked: str | None
    """The name that was revoked: the command's, or its extension's."""
    revocations: int
    """Grows at each revocation, so that an answer asked for before one can be recognised."""
    operations: list[str]
    resources: list[str]
    publisher: str | None
    accepted: list[str] | None
    """The command's terms in each release that `allow` has seen. None if it has seen none."""


@dataclass
class _Access:
    """One extension's grants."""

    entries: dict[str, Any] = field(default_factory=dict)
    """By name: the extension, or one command. A command's own entry takes precedence."""
    revocations: int = 0
    accepted: dict[str, list[str]] | None = None
    sandbox: dict[str, Any] = field(default_factory=dict)
    sandbox_publisher: str | None = None

    def status(self, name: str) -> GrantStatus:
        owner = name if name in self.entries else _extension(name)
        entry = self.entries.get(owner, {})
        grant = {} if entry == _REVOKED else entry
        return GrantStatus(
            owner if entry == _REVOKED else None,
            self.revocations,
            grant.get("operations", []),
            grant.get("resources", []),
            grant.get("publisher"),
            None if self.accepted is None else self.accepted.get(name, []),
        )

    def drop_grants(self, name: str) -> None:
        """Drops the entry of `name`, and what was allowed to its commands. They stay revoked."""
        self.entries = {
            key: entry
            for key, entry in self.entries.items()
            if key != name and (_extension(key) != name or entry == _REVOKED)
        }


class Review(NamedTuple):
    """What the operator has seen of a release, and so accepts with an `allow`."""

    publisher: str | None
    terms: Mapping[str, str]
    """Those of each command, by its whole name."""
    sandbox: SandboxGrant


class Grants:
    """The grants as of the last `refresh`. That and every change block, and any thread may call.

    A change is logged as made `by` that user. If `read_only`, nothing is ever written.
    """

    def __init__(
        self, log: AccessLog, home: Path, by: str = LOCAL, *, read_only: bool = False
    ) -> None:
        self._log, self._home, self._by, self._read_only = log, home, by, read_only
        self._lock = threading.RLock()
        self._last: tuple[int, bytes] | None = None
        self._latest: dict[str, tuple[float, _Access]] = {}
        self._noted: dict[tuple[str, str], str] = {}
        self._has_read = False
        self._reading: tuple[threading.Thread, float] | None = None
        """The last thread of `refresh_within`, and until when it is waited for."""

    def refresh(self) -> None:
        """Reads what has been logged since the last call, by any process."""
        with self._lock:
            self._read()
            if (self._home / _OLD_FILE).exists():
                self._migrate()
            self._has_read = True

    def refresh_within(self, seconds: float) -> None:
        """Like `refresh`, but if the store is slow or down, the grants that were last read serve.

        All callers together wait `seconds` for one read, unless there has never been another.
        """

        def read() -> None:
            with suppress(TenureError):
                self.refresh()
            self._has_read = True

        if not (self._reading and self._reading[0].is_alive()):
            thread = threading.Thread(target=read, name="tenure-grants", daemon=True)
            Context().run(thread.start)
            self._reading = thread, time.monotonic() + seconds
        thread, until = self._reading
        thread.join(until - time.monotonic() if self._has_read else None)

    def status(self, command: str) -> GrantStatus:
        return self._access(command).status(command)

    def sandbox(self, extension: str) -> tuple[str | None, SandboxGrant]:
        """The publisher whose release was granted a sandbox, and that grant."""
        found = self._access(extension)
        return found.sandbox_publisher, SandboxGrant.model_validate(found.sandbox)

    def revoked_commands(self, extension: str) -> list[str]:
        entries = self._access(extension).entries
        return sorted(name for name in entries if name != extension and entries[name] == _REVOKED)

    def summary(self, extension: str) -> str:
        return self._who_may(extension) + ", NO SANDBOX" * self.sandbox(extension)[1].is_off

    def _who_may(self, extension: str) -> str:
        entries = self._access(extension).entries
        if entries.keys() - {extension}:
            return "by command"
        if extension not in entries:
            return "by policy only"
        return _REVOKED if entries[extension] == _REVOKED else "allowed"

    def changes(self) -> list[Payload]:
        return access_log.changes(self._log)

    def allow(
        self,
        name: str,
        operations: Iterable[str],
        resources: Iterable[str],
        publisher: str | None,
        review: Review | None = None,
    ) -> None:
        """Adds to what `name` has. Resources that an update asks for later are not covered.

        Only a grant of `run` lifts a revocation, and only that of `name` itself.
        """
        operations, resources = set(operations), sorted(resources)

        def change(access: _Access) -> None:
            if "run" not in operations and access.status(name).revoked:
                raise Conflict(
                    f"{name} is revoked, and this would not lift that.",
                    f"First run `tenure ext allow {name}`, perhaps with --by-policy.",
                )
            for each in {name, *(key for key in access.entries if _extension(key) == name)}:
                had = access.status(each)
                if each == name or not had.revoked:
                    kept = had.operations if had.publisher == publisher else []
                    access.entries[each] = {
                        "operations": sorted({*kept, *operations}),
                        "resources": resources,
                        "publisher": publisher,
                    }
            _accept(access, review)

        self._change("allow", name, f"for {', '.join(sorted(operations))}{_said(review)}", change)

    def revoke(self, name: str) -> None:
        def change(access: _Access) -> None:
            access.drop_grants(name)
            access.entries[name] = _REVOKED
            access.revocations += 1

        self._change("revoke", name, "", change)

    def forget(self, name: str, review: Review | None = None) -> None:
        """Leaves `name` to the policy file alone."""

        def change(access: _Access) -> None:
            access.drop_grants(name)
            _accept(access, review)

        self._change("allow", name, f"by policy{_said(review)}", change)

    def withdraw(self, extension: str) -> None:
        """Drops what was allowed, and keeps what was revoked."""

        def change(access: _Access) -> None:
            access.entries = {k: v for k, v in access.entries.items() if v == _REVOKED}
            access.accepted, access.sandbox, access.sandbox_publisher = None, {}, None

        self._change("withdraw", extension, "all that was allowed", change)

    def note(self, kind: str, name: str, detail: str) -> None:
        """Logs a change that was made in this home, such as an install."""
        self._change(kind, name, detail, None)

    def note_state(self, kind: str, name: str, state: str, *, unless_first: bool) -> None:
        """Logs `state` if it is not what was last logged of this kind for this home."""
        with self._lock:
            self.refresh()
            noted = self._noted.get((kind, self._place))
            if noted != state and not (self._read_only or (noted is None and unless_first)):
                self.note(kind, name, state)

    @property
    def _place(self) -> str:
        return f"{socket.gethostname()}:{self._home.absolute()}"

    def _access(self, name: str) -> _Access:
        found = self._latest.get(_extension(name))
        return found[1] if found else _Access()

    def _read(self) -> None:
        last, latest, noted = self._last, self._latest, self._noted
        rows = self._log.access_log(last[0] if last else 1)
        if last and rows[:1] != [last]:  # The store has gone back to an older copy.
            rows, last, latest, noted = self._log.access_log(1), None, {}, {}
        if new := rows[1:] if last else rows:
            latest = latest.copy()
            for entry in access_log.entries(new, last[0] if last else 0):
                noted[entry["change"], entry["home"]] = entry["detail"]
                _apply(entry, latest)
            last = new[-1]
        self._last, self._latest, self._noted = last, latest, noted

    def _change(
        self, kind: str, name: str, detail: str, change: Callable[[_Access], None] | None
    ) -> None:
        with self._lock:
            self.refresh()
            self._append(kind, name, detail, change)

    def _append(
        self, kind: str, name: str, detail: str, change: Callable[[_Access], None] | None
    ) -> None:
        is_logged = False
        while not is_logged:
            before, changed = deepcopy(self._latest.get(_extension(name), (0.0, _Access())))
            more: Payload = {"time": max(time.time(), before + 1e-3)}
            if change:
                change(changed)
                more["access"] = asdict(changed)
            if self._read_only:
                self._latest = self._latest | {_extension(name): (more["time"], changed)}
                return
            body = access_log.encode(kind, name, detail, self._by, self._place, **more)
            is_logged = access_log.append(self._log, self._last[0] if self._last else 0, body)
            self._read()

    def _migrate(self) -> None:
        """Takes in a home's file of grants. Each host had one, and any one's revocation holds."""
        file = self._home / _OLD_FILE
        try:
            entries = dict(read_json(file, {"entries": {}})["entries"])
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise DependencyUnavailable(
                f"The grants in {file} cannot be read: {error}.",
                "Restore that file, or delete it and allow and revoke again.",
            ) from None
        for extension in sorted(set(map(_extension, entries))):
            own = {name: entries[name] for name in entries if _extension(name) == extension}

            def change(access: _Access, own: dict[str, Any] = own) -> None:
                revoked = {name: entry for name, entry in own.items() if entry == _REVOKED}
                if not (access.entries or access.revocations):
                    access.entries = dict(own)
                elif revoked:
                    for name in revoked:
                        access.drop_grants(name)
                    access.entries |= revoked
                    access.revocations += 1

            self._append("migrate", extension, f"from {file}", change)
        if not self._read_only:
            with suppress(FileNotFoundError):  # Another process has done the same.
                file.rename(file.with_suffix(".migrated"))


def _accept(access: _Access, review: Review | None) -> None:
    if review:
        accepted = access.accepted = access.accepted or {}
        for command, terms in review.terms.items():
            accepted[command] = sorted({*accepted.get(command, ()), terms})
        access.sandbox = review.sandbox.model_dump(exclude_unset=True)
        access.sandbox_publisher = review.publisher


def _said(review: Review | None) -> str:
    options = review.sandbox.options if review else []
    return f", with {' '.join(options)}" if options else ""


def _apply(entry: Payload, latest: dict[str, tuple[float, _Access]]) -> None:
    """It goes by time, so that an import of older entries does not undo newer ones."""
    name, at = _extension(entry["name"]), entry["time"]
    if entry["change"] == access_log.REPAIR:
        for each, (since, had) in latest.items():
            if at > since:
                revoked = {k: v for k, v in had.entries.items() if v == _REVOKED}
                latest[each] = at, _Access(revoked | {each: _REVOKED}, had.revocations + 1)
    elif "access" in entry and at > latest.get(name, (0,))[0]:
        latest[name] = at, _Access(**entry["access"])
    elif entry["change"] in ("install", "update"):  # So that a repair knows of it.
        latest.setdefault(name, (0, _Access()))


def _extension(command: str) -> str:
    return command if command.startswith("effect:") else command.partition(".")[0]
