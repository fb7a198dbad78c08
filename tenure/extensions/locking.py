"""The lock file, which names each of a release's Python packages by the hashes of its wheels.

It is one of the release's files, so a signature covers the dependencies too.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from tenure.extensions.manifest import Manifest
from tenure.kernel.errors import DependencyUnavailable, InvalidArgument

LOCK = "tenure-extension.lock"
WHEELS = "wheels"

_OLDEST_PYTHON = "3.11"
_INDEX_SETTINGS = ("UV_", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "XDG_CACHE_HOME")
_PINNED = re.compile(
    r"[A-Za-z0-9][\w.-]*==[\w.!+]+(?: ; (?P<marker>[\w .'\"<>=!~()*+]+?))?"
    r"(?: --hash=sha256:[0-9a-f]{64})+",
    re.ASCII,
)


def needs_lock(manifest: Manifest) -> bool:
    """Whether it takes packages from an index. Its own wheels are covered by its digest."""
    return bool(manifest.environment.requirements and manifest.environment.index)


def locked_packages(folder: Path, manifest: Manifest) -> list[str] | None:
    """The lines of a requirements file, or None if no lock was made for these requirements."""
    from packaging.markers import InvalidMarker, Marker

    try:
        lock = json.loads((folder / LOCK).read_text(encoding="utf-8-sig"))
        if lock["requirements"] != sorted(manifest.environment.requirements):
            return None
        # uv would also take options and addresses from such a file, so only pins get through.
        for line in lock["packages"]:
            if not (pinned := _PINNED.fullmatch(line)):
                raise ValueError(line)
            if pinned["marker"]:
                Marker(pinned["marker"])
        return list(lock["packages"])
    except FileNotFoundError:
        return None
    except (ValueError, LookupError, TypeError, RecursionError, InvalidMarker):
        raise InvalidArgument(
            f"{LOCK} of {manifest.name} is damaged.",
            "Its publisher can delete it, and run `tenure ext pack` again.",
        ) from None


def lock(folder: Path, manifest: Manifest) -> bool:
    """Writes the lock file if one is needed, and says whether it did. No package's code runs."""
    if not needs_lock(manifest) or locked_packages(folder, manifest) is not None:
        return False
    requirements = sorted(manifest.environment.requirements)
    options = ["--generate-hashes", "--universal", "--no-header", "--no-annotate"]
    options += ["--python", sys.executable, "--python-version", _OLDEST_PYTHON]
    done = subprocess.run(
        [*uv(), "pip", "compile", *options, *sources(folder, manifest), "-"],
        input="\n".join(requirements),
        env=os.environ | index_settings(),
        capture_output=True,
        text=True,
    )
    packages = [" ".join(line.split()) for line in done.stdout.replace("\\\n", " ").splitlines()]
    if done.returncode or not all(map(_PINNED.fullmatch, packages)):
        problem = " ".join(done.stderr.split())[-600:] if done.returncode else "a hash is missing"
        raise DependencyUnavailable(
            f"The requirements of {manifest.name} cannot be locked: {problem}",
            "Check the package index, and that each package has wheels.",
        )
    (folder / LOCK).unlink(missing_ok=True)
    text = json.dumps({"requirements": requirements, "packages": packages}, indent=1)
    (folder / LOCK).write_text(text + "\n")
    return True


def uv() -> list[str]:
    from uv import find_uv_bin

    return [find_uv_bin(), "--no-config", "--no-python-downloads"]


def sources(folder: Path, manifest: Manifest) -> list[str]:
    """The options that tell uv where a release's wheels come from."""
    own = ["--find-links", str(folder / WHEELS)] if (folder / WHEELS).is_dir() else []
    return ["--only-binary", ":all:", *own, *([] if manifest.environment.index else ["--no-index"])]


def index_settings() -> dict[str, str]:
    """The variables by which uv reaches this machine's package index."""
    settings = {
        key: os.environ[key] for key in os.environ if key.upper().startswith(_INDEX_SETTINGS)
    }
    if index := os.environ.get("PIP_INDEX_URL"):
        settings.setdefault("UV_DEFAULT_INDEX", index)
    return settings
