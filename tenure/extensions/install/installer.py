"""Install, update, roll back and remove: each checks everything first, then publishes once."""

import errno
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from tenure import disk
from tenure.extensions.broker.publishers import is_same_publisher, require_trusted, trusted
from tenure.extensions.changes import new_commands
from tenure.extensions.files import private_folder, try_lock, write_json
from tenure.extensions.install import catalogue
from tenure.extensions.install.download import Download, Progress, get
from tenure.extensions.install.release import Staging, refusal
from tenure.extensions.install.signing import signer_of
from tenure.extensions.listing import KEPT, digest_of_listing, listing_of
from tenure.extensions.locking import locked_packages, needs_lock
from tenure.extensions.manifest import NAME_PATTERN, Manifest, object_schema, read_manifest
from tenure.extensions.profile import ExtensionProfile, Installed, Revision
from tenure.extensions.schemas import check_schemas, checked, from_text
from tenure.extensions.urls import shown
from tenure.kernel.errors import (
    Conflict,
    DependencyUnavailable,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    TenureError,
)


class Installer:
    """Makes one change to a home's extensions.

    Given the `operation` id of a change that was already published, it returns that revision
    and changes nothing, so a caller who never heard the answer can simply ask again.
    """

    def __init__(
        self, home: Path, *, operation: str | None = None, progress: Progress | None = None
    ) -> None:
        self._home = home
        self._root = home / "extensions"
        self._own_servers = (self._root / "servers").resolve()
        self._profile = ExtensionProfile(self._root)
        self._operation = operation or uuid.uuid4().hex
        self._progress = progress
        self._staged: dict[str, Path] = {}

    def install(
        self,
        source: str,
        *,
        digest: str | None = None,
        settings: Mapping[str, str] = {},
        trust_hints: bool = False,
    ) -> Revision:
        def change(base: Revision, scratch: Path) -> Revision:
            new, manifest = self._stage(source, digest, scratch)
            old = base.extensions.get(new.name)
            new = replace(
                self._following(old, new, manifest) if old else new, trust_hints=trust_hints
            )
            return _revision_with(base, _configured(new, manifest, old, settings), "install")

        return self._apply(change)

    def update(
        self,
        name: str,
        source: str | None = None,
        *,
        digest: str | None = None,
        settings: Mapping[str, str] = {},
    ) -> Revision:
        """Fetch `name` again. With only `settings`, keep its release and change those."""

        def change(base: Revision, scratch: Path) -> Revision:
            old = base[name]
            if settings and source is None and digest is None:
                new, manifest = old, self._profile.manifest(old.digest)
            else:
                new, manifest = self._stage(source or old.source, digest, scratch)
                if new.name != old.name:
                    raise refusal(f"it is {new.name}, not {old.name}")
                new = self._following(old, new, manifest)
                _refuse_older(old, new)
            new = replace(new, trust_hints=old.trust_hints)
            return _revision_with(base, _configured(new, manifest, old, settings), "update")

        return self._apply(change)

    def rollback(self, number: int | None = None, name: str | None = None) -> Revision:
        return self._apply(lambda base, _: self.rolled_back(base, number, name))

    def rolled_back(self, base: Revision, number: int | None, name: str | None) -> Revision:
        """What `rollback` would publish: an earlier revision, or only its entry for `name`."""
        target = self._earlier(base, number, name)
        keys = {key for each in trusted(self._home).values() for key in each}
        for entry in target.extensions.values():
            if entry != base.extensions.get(entry.name) and entry.publisher not in {None, *keys}:
                raise PermissionDenied(
                    f"{entry.name} {entry.version} is signed by a key that this home does not "
                    "trust any more.",
                    "Ask its publisher to sign that release with a key that you trust.",
                )
        return target

    def _earlier(self, base: Revision, number: int | None, name: str | None) -> Revision:
        if name is None:
            if number is None and base.number < 2:
                raise NotFound("There is no earlier revision.", "Use `tenure ext remove NAME`.")
            target = self._profile.revision(base.number - 1 if number is None else number)
            return replace(target, summary=f"roll back to revision {target.number}")
        if number is not None:
            return _revision_with(base, self._profile.revision(number)[name], "roll back to")
        for revision in reversed(self._profile.history()):
            if (entry := revision.extensions.get(name)) != base[name]:
                if entry is None:
                    break
                return _revision_with(base, entry, "roll back to")
        raise NotFound(
            f"No earlier release or settings of {name} are kept.",
            f"Install the release that you want, or use `tenure ext remove {name}`.",
        )

    def remove(self, name: str) -> Revision:
        """The caller first withdraws its grants, or they would serve whatever takes the name."""

        def change(base: Revision, _: Path) -> Revision:
            gone = base[name]
            kept = {key: entry for key, entry in base.extensions.items() if entry is not gone}
            return Revision(summary=f"remove {name}", extensions=kept)

        return self._apply(change)

    def _following(self, old: Installed, new: Installed, manifest: Manifest) -> Installed:
        """`new` as the successor of `old`, which must be of the same publisher."""
        if not is_same_publisher(self._home, old.publisher, new.publisher):
            raise _other_publisher(old)
        if new.digest == old.digest:
            return replace(new, new_commands=old.new_commands)
        try:
            before = self._profile.manifest(old.digest)
        except TenureError:
            return replace(new, new_commands=list(manifest.commands))
        # A server from `add-mcp` starts with no commands, and its first ones are no update.
        is_first = not before.commands and Path(old.source).parent == self._own_servers
        added = {*old.new_commands, *([] if is_first else new_commands(before, manifest))}
        return replace(new, new_commands=[name for name in manifest.commands if name in added])

    def _apply(self, change: Callable[[Revision, Path], Revision]) -> Revision:
        try:
            if (published := self._profile.published_by(self._operation)) is not None:
                return self._profile.revision(published)
            base = self._profile.current()
            with _scratch(self._root) as scratch:
                draft = change(base, scratch)
                if draft.extensions == base.extensions and not self._restores_files():
                    for entry in base.extensions.values():
                        if entry.digest in self._staged:
                            self._profile.check_files(entry)
                    return replace(base, summary="nothing to change")
                revision = replace(draft, number=base.number + 1, operation=self._operation)
                with self._profile.write_lock():
                    self._activate(revision, base)
                    self._profile.publish(revision)
                return revision
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            raise DependencyUnavailable(
                f"Could not change the extensions in {self._home}: {error}.",
                "Free some space (`tenure ext gc`), then try again."
                if full
                else "Check the path and its permissions, then try again.",
            ) from None

    def _stage(self, source: str, digest: str | None, scratch: Path) -> tuple[Installed, Manifest]:
        location, listed = source, None
        if re.fullmatch(NAME_PATTERN, source):  # never a folder that happens to have that name
            listed = catalogue.newest(self._home, source)
            location, digest = listed.source, digest or listed.digest
        elif "://" not in source:
            location = source = str(Path(source).expanduser().resolve())
        staging = Staging(private_folder(scratch / "release"))
        is_local_folder = self._fetch(location, scratch, staging)
        found = digest_of_listing(listing := listing_of(staging.folder))
        if digest is not None and digest != found:
            raise refusal(f"its digest is {found}, not {digest}")
        publisher = None if is_local_folder else signer_of(staging.folder, found)
        if publisher:
            require_trusted(self._home, publisher)
        try:
            manifest = read_manifest(staging.folder)
        except InvalidArgument as error:
            message = error.message.replace(str(staging.folder), shown(location))
            raise InvalidArgument(message, error.suggestion) from None
        if listed and (listed.name, listed.version) != (manifest.name, manifest.version):
            raise refusal(f"it is {manifest.name} {manifest.version}, not what the catalogue says")
        if manifest.server.is_operators and Path(location).parent != self._own_servers:
            raise refusal("its [server] table has more than `lifetime`, as only add-mcp's may")
        check_schemas(manifest)
        if locked_packages(staging.folder, manifest) is None and publisher and needs_lock(manifest):
            raise refusal("its requirements are not locked, so its signature does not cover them")
        write_json(staging.folder / KEPT, listing)
        self._staged[found] = staging.folder
        entry = Installed(
            manifest.name, manifest.version, manifest.description, found, shown(source), publisher
        )
        return entry, manifest

    def _fetch(self, source: str, scratch: Path, staging: Staging) -> bool:
        """Fill `staging`. True if the source is a local folder, which needs no signature."""
        archive = scratch / "release.tar.gz"
        if source.startswith("git+"):
            from tenure.extensions.install.git import export

            export(source, scratch, staging, self._progress)
            return False
        if source.startswith("oci://"):
            from tenure.extensions.install.oci import pull

            pull(source, archive, self._progress)
        elif "://" in source:
            with archive.open("wb") as file:
                get(source, Download(file, self._progress))
        elif Path(source).is_dir():
            staging.add_folder(Path(source))
            return True
        elif not (archive := Path(source)).is_file():
            raise NotFound(
                f"There is no folder or archive at {source}.",
                "Give a folder, a .tar.gz, https://..., oci://... or git+https://....",
            )
        staging.add_archive(archive)
        return False

    def _restores_files(self) -> bool:
        return any(not self._profile.folder(digest).exists() for digest in self._staged)

    def _activate(self, revision: Revision, base: Revision) -> None:
        """Put the files of each newly bound release in place, if its publisher is still trusted."""
        for entry in revision.extensions.values():
            staged = self._staged.get(entry.digest)
            if entry == base.extensions.get(entry.name) and not staged:
                continue
            if entry.publisher:
                require_trusted(self._home, entry.publisher)
            folder = self._profile.folder(entry.digest)
            if staged and not folder.exists():
                for path in (*staged.rglob("*"), staged):
                    disk.flush(path)
                disk.publish(staged, private_folder(folder.parent) / folder.name)
            self._profile.check_files(entry)


def _revision_with(base: Revision, entry: Installed, verb: str) -> Revision:
    summary = f"{verb} {entry.name} {entry.version}"
    return Revision(summary=summary, extensions=base.extensions | {entry.name: entry})


def _configured(
    entry: Installed, manifest: Manifest, old: Installed | None, typed: Mapping[str, str]
) -> Installed:
    """`entry` with the settings that the operator chose, now or earlier. Defaults stay out."""
    earlier = old.settings if old else {}
    chosen: dict[str, Any] = {key: earlier[key] for key in earlier if key in manifest.settings}
    chosen |= {key: from_text(text, manifest.settings.get(key)) for key, text in typed.items()}
    fix = "Give each as `--set KEY=VALUE`."
    checked(chosen, object_schema(manifest.settings), f"settings for {entry.name}", fix)
    return replace(entry, settings=chosen)


def _refuse_older(old: Installed, new: Installed) -> None:
    if catalogue.version_key(new.version) < catalogue.version_key(old.version):
        raise Conflict(
            f"The source has {old.name} {new.version}, which is older than {old.version}.",
            "To go back on purpose, use `tenure ext install` or `tenure ext rollback`.",
        )


def _other_publisher(old: Installed) -> PermissionDenied:
    return PermissionDenied(
        f"The installed {old.name} came from {old.publisher or 'a local folder'}; this does not.",
        "If the publisher has a new key, trust it under the same name as the old one. "
        f"To change publisher, run `tenure ext remove {old.name}` first.",
    )


@contextmanager
def _scratch(root: Path) -> Iterator[Path]:
    """A folder on the home's own disk, locked so that `gc` can tell it from a crash's leftover."""
    with ExtensionProfile(root).write_lock():
        folder = Path(tempfile.mkdtemp(dir=private_folder(root / "staging")))
        lock = try_lock(folder / "lock")
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        if lock:
            lock.close()
