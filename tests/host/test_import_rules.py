"""Each of import-linter's contracts is broken on purpose, in a copy of the source."""

import os
import shutil
import subprocess
import sys
import tomllib
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parents[2]
LINT = "from importlinter.cli import lint_imports_command; lint_imports_command()"

PLAIN = "import {}"
IN_A_FUNCTION = "def late():\n    import {}"
FOR_TYPES = "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import {}"

BREAKS = [
    ("layers", "turn/turn.py", FOR_TYPES, "tenure.extensions.tools"),
    ("layers", "api/session.py", IN_A_FUNCTION, "tenure.extensions.tools"),
    ("layers", "observability/meters.py", PLAIN, "tenure.host.settings"),
    ("layers", "actors/session.py", FOR_TYPES, "tenure.cluster.peers"),
    ("layers", "in_no_layer.py", PLAIN, "tenure.logs"),
    ("acyclic", "journal/codec.py", FOR_TYPES, "tenure.journal.loading"),
    ("acyclic", "adapters/sqlite/connections.py", IN_A_FUNCTION, "tenure.adapters.sqlite.store"),
    ("adapters", "cli/main.py", IN_A_FUNCTION, "tenure.adapters.files"),
    ("kernel", "kernel/decide.py", PLAIN, "time"),
    ("turn-port", "actors/session.py", FOR_TYPES, "tenure.turn.attempt"),
    ("supervision", "supervision/actor.py", PLAIN, "tenure.kernel.events"),
]


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    caches = shutil.ignore_patterns("__pycache__")  # Other processes' drafts come and go there.
    shutil.copytree(ROOT / "tenure", folder / "tenure", ignore=caches)
    shutil.copy(ROOT / "pyproject.toml", folder)
    return folder


def lint(folder, *options):
    return subprocess.run(
        [sys.executable, "-c", LINT, "--no-cache", *options],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(folder)},
        capture_output=True,
        text=True,
    )


def test_the_source_keeps_every_contract(copy):
    done = lint(copy)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(("contract", "file", "form", "module"), BREAKS)
def test_a_contract_fails_when_it_is_broken(copy, contract, file, form, module):
    path = copy / "tenure" / file
    before = path.read_text() if path.exists() else None
    path.write_text(f"{before or ''}\n{form.format(module)}\n")
    try:
        done = lint(copy, "--contract", contract)
    finally:
        if before is None:
            path.unlink()
        else:
            path.write_text(before)
    assert done.returncode == 1
    assert "0 kept, 1 broken" in done.stdout, done.stdout + done.stderr


def test_every_contract_has_a_break():
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    assert {each["id"] for each in config["contracts"]} == {each[0] for each in BREAKS}


def test_no_circle_passes_through_the_init_of_a_package():
    """The contract compares siblings, so it misses a circle between a package and its module."""
    graph = grimp.build_graph("tenure", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert set(TopologicalSorter(imports).static_order()) == graph.modules
