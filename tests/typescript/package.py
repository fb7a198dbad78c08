"""The TypeScript client as a user gets it: packed, and installed into a project of its own."""

import hashlib
import json
import shutil
from functools import cache
from pathlib import Path

from tests.conftest import ROOT
from tests.support import npm

CLIENT = ROOT / "clients" / "typescript"
PROGRAMS = Path(__file__).parent


@cache
def tools():
    """The folder of the programs that check and build the client."""
    manifest = json.loads((CLIENT / "package.json").read_text())
    wanted = manifest["devDependencies"] | manifest["dependencies"]
    pins = [f"{name}@{version.lstrip('^')}" for name, version in wanted.items()]
    return npm.installed(*pins) / "node_modules"


def checkout(folder):
    """A copy of the client, with its tools, and with the schema where it looks for it."""
    copy = folder / "clients" / "typescript"
    skipped = shutil.ignore_patterns("node_modules", "dist", "*.tgz")
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(CLIENT, copy, ignore=skipped)
    (copy / "node_modules").symlink_to(tools())
    return copy


@cache
def project():
    """A project that has the tarball installed, and this folder's programs compiled against it."""
    sources = sorted([*CLIENT.glob("*.json"), *CLIENT.glob("src/**/*.ts"), *PROGRAMS.glob("*.ts")])
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:16]
    return npm.made_once(f"tenure-client-{digest}", _build)


def _build(folder):
    npm.run("npm", "pack", "--pack-destination", folder, cwd=checkout(folder))
    shutil.rmtree(folder / "clients")
    (folder / "package.json").write_text('{"type": "module"}')
    npm.run("npm", "install", *npm.FLAGS, *folder.glob("*.tgz"), cwd=folder)
    programs = [shutil.copy(each, folder) for each in PROGRAMS.glob("*.ts")]
    options = ["--strict", "--module", "nodenext", "--target", "es2022", "--lib", "esnext,dom"]
    options += ["--typeRoots", tools() / "@types", "--types", "node", "--ignoreConfig"]
    npm.run(tools() / ".bin" / "tsc", *options, *programs, cwd=folder)
