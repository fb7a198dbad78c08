"""Pinned packages from npm and PyPI, each installed once into `.cache`."""

import fcntl
import os
import subprocess
import sys
from pathlib import Path

from tests.support.servers import program

_CACHE = Path(__file__).parents[2] / ".cache"


def from_npm(package):
    """The folder that has `package` in its `node_modules`."""

    def install(folder):
        flags = ["--no-package-lock", "--no-audit", "--no-fund", "--ignore-scripts"]
        npm = program("npm")
        env = os.environ | {"PATH": f"{npm.parent}{os.pathsep}{os.environ['PATH']}"}
        subprocess.run([npm, "install", "--prefix", folder, *flags, package], env=env, check=True)

    return _once(package, install)


def from_pypi(*packages):
    """A Python environment that has `packages`."""

    def install(folder):
        uv, env = [sys.executable, "-m", "uv", "--quiet"], dict(os.environ)
        if index := env.get("PIP_INDEX_URL"):
            env.setdefault("UV_DEFAULT_INDEX", index)
        subprocess.run([*uv, "venv", "--allow-existing", "-p", sys.executable, folder], check=True)
        subprocess.run([*uv, "pip", "install", "-p", folder, *packages], env=env, check=True)

    return _once("+".join(packages), install)


def _once(name, install):
    folder = _CACHE.resolve() / name.replace("/", "-")
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "installed", "a") as mark:
        fcntl.flock(mark, fcntl.LOCK_EX)
        if not Path(mark.name).read_text():
            install(folder)
            mark.write(name)
    return folder
