"""Python environments, each built once from wheels and shared by all who need the same one."""

import asyncio
import os
import shutil
import sys
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from tenure import disk
from tenure.bridge import to_host_thread
from tenure.extensions import locking
from tenure.extensions.files import private_folder, try_lock, write_json
from tenure.extensions.profile import ExtensionProfile
from tenure.extensions.run.process import Spawner, bare_environment
from tenure.kernel.errors import Conflict, DependencyUnavailable
from tenure.kernel.identity import digest

READY = "ready"
_COMPILE = "import compileall, sys; compileall.compile_dir(sys.argv[1], quiet=2)"
"""A sandbox cannot cache bytecode. uv's own option would run the packages' `.pth` files."""


def folder_for(profile: ExtensionProfile, release_digest: str) -> Path | None:
    """Where a release's environment belongs, or None if it needs none."""
    release, needs = profile.folder(release_digest), profile.manifest(release_digest).environment
    if not needs.requirements:
        return None
    # A release's own wheels could be anything, whatever their names, so they are never shared.
    own_wheels = release.name if (release / locking.WHEELS).is_dir() else None
    wanted = [sorted(needs.requirements), needs.index, own_wheels]
    if packages := _locked(profile, release_digest):
        wanted.append(packages)
    return profile.root / "environments" / digest([wanted, sys.base_prefix, sys.version_info[:2]])


@lru_cache(maxsize=256)
def _locked(profile: ExtensionProfile, release_digest: str) -> list[str] | None:
    return locking.locked_packages(profile.folder(release_digest), profile.manifest(release_digest))


def is_ready(folder: Path) -> bool:
    return (folder / READY).exists()


@dataclass
class _Build:
    task: asyncio.Task[None]
    waiters: int = 0


class Environments:
    """Builds environments. Calls that need the same one share its build."""

    def __init__(self, profile: ExtensionProfile, spawner: Spawner) -> None:
        self._profile, self._spawner = profile, spawner
        self._builds: dict[Path, _Build] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def prepare(self, folder: Path, release_digest: str) -> None:
        """Waits until `folder` is usable. Its build stops when the last one waiting gives up."""
        if (build := self._builds.get(folder)) is None:
            task = asyncio.create_task(self._build(folder, release_digest))
            build = self._builds[folder] = _Build(task)
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        build.waiters += 1
        try:
            await asyncio.shield(build.task)
        finally:
            build.waiters -= 1
            if not build.waiters:
                del self._builds[folder]
                build.task.cancel()

    async def close(self) -> None:
        """Lets the builds that were given up finish cleaning."""
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _build(self, folder: Path, release_digest: str) -> None:
        while (lock := try_lock(folder.with_suffix(".lock"))) is None:
            await asyncio.sleep(0.1)  # Another process is building it; flock cannot be awaited.
        with lock:
            if is_ready(folder):
                return
            if folder.exists():
                raise Conflict(
                    f"A build that never finished left {folder} behind.",
                    f"Look at {folder.with_suffix('.log')}, then clear it with `tenure ext gc`.",
                )
            await self._install(private_folder(folder), release_digest)

    async def _install(self, folder: Path, release_digest: str) -> None:
        release, manifest = (
            self._profile.folder(release_digest),
            self._profile.manifest(release_digest),
        )
        environment, uv = manifest.environment, locking.uv()
        install = [
            *uv,
            "pip",
            "install",
            "--python",
            str(folder),
            *locking.sources(release, manifest),
        ]
        folder.with_suffix(".log").write_bytes(b"")
        try:
            await self._run([*uv, "venv", "--python", sys.executable, str(folder)], folder, release)
            wanted = ["--", *environment.requirements]
            if (packages := _locked(self._profile, release_digest)) is not None:
                (pinned := folder / "requirements.txt").write_text("\n".join(packages))
                wanted = ["--require-hashes", "--requirements", str(pinned)]
            await self._run([*install, *wanted], folder, release)
            await self._run(
                [sys.executable, "-I", "-S", "-c", _COMPILE, str(folder)], folder, release
            )
            await to_host_thread(_flush_all, folder)
            write_json(folder / READY, environment.requirements)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    async def _run(self, argv: list[str], folder: Path, release: Path) -> None:
        # Only uv runs here, so the index's address and password reach none of a publisher's code.
        env = locking.index_settings()
        log_file = folder.with_suffix(".log")
        with open(os.devnull) as nothing, log_file.open("ab") as log:
            process = await self._spawner.spawn(
                argv,
                env=bare_environment() | env,
                cwd=str(folder.parent),
                streams=[nothing.fileno(), log.fileno(), log.fileno()],
                command="an environment's build",
                uses=[folder.name, release.name],
                sandbox=None,
            )
        try:
            await asyncio.shield(process.ended)
        finally:
            process.kill()
            await process.ended
        if process.status != 0:
            detail = process.start_error or " ".join(log_file.read_text(errors="replace").split())
            raise DependencyUnavailable(
                f"The environment could not be built from wheels: {detail[-600:]}",
                f"The whole log is in {log_file}.",
            )


def _flush_all(folder: Path) -> None:
    for path in folder.rglob("*"):
        if not path.is_symlink():
            disk.flush(path)
