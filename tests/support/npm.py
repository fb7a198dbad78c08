"""npm packages for tests, each installed once into `.cache`."""

import fcntl
import os
import subprocess
from pathlib import Path

from tests.conftest import ROOT
from tests.support.servers import program

FLAGS = ["--no-package-lock", "--no-audit", "--no-fund", "--ignore-scripts"]


def environment():
    """This process's, with Node on its PATH."""
    return os.environ | {"PATH": f"{program('npm').parent}{os.pathsep}{os.environ['PATH']}"}


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def made_once(name, make):
    """The folder `.cache/NAME`, which `make(folder)` fills unless that has been done."""
    folder = ROOT / ".cache" / name
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "installed", "a") as mark:
        fcntl.flock(mark, fcntl.LOCK_EX)
        if not Path(mark.name).read_text():
            make(folder)
            mark.write(name)
    return folder


def installed(*packages):
    """A folder whose `node_modules` has those packages, each given as NAME@VERSION."""
    name = "+".join(packages).replace("/", "-")
    return made_once(name, lambda to: run("npm", "i", "--prefix", to, *FLAGS, *packages, cwd=to))
