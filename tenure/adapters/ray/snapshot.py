"""A gateway's folder as it was at its start, which is what the nodes get at every join."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

from ray._private import ray_constants
from ray._private.runtime_env.packaging import create_package, unzip_package


@contextmanager
def as_at_start(runtime_env: dict[str, Any], snapshot: IO[bytes]) -> Iterator[dict[str, Any]]:
    """Yields the runtime environment with a copy of its folder. An empty `snapshot` is filled.

    Ray gets a folder and not the archive. It names an archive by its bytes, which include the
    files' times, so gateways with equal code would not share their shards.
    """
    if "working_dir" not in runtime_env:
        yield runtime_env
        return
    with TemporaryDirectory(prefix="tenure-code-") as scratch:
        archive, folder = Path(scratch, "code.zip"), Path(scratch, "code")
        if snapshot.seek(0, os.SEEK_END):
            snapshot.seek(0)
            with archive.open("wb") as file:
                shutil.copyfileobj(snapshot, file)
        else:
            _pack(runtime_env, archive)
            with archive.open("rb") as file:
                shutil.copyfileobj(file, snapshot)
            snapshot.flush()
        unzip_package(str(archive), str(folder), remove_top_level_directory=False, unlink_zip=True)
        yield {"working_dir": str(folder)}


def _pack(runtime_env: dict[str, Any], archive: Path) -> None:
    """Leaves out the same files that `ray.init` would."""
    create_package(
        runtime_env["working_dir"],
        archive,
        include_gitignore=os.environ.get(ray_constants.RAY_RUNTIME_ENV_IGNORE_GITIGNORE) != "1",
        excludes=[*ray_constants.get_runtime_env_default_excludes(), *runtime_env["excludes"]],
    )
