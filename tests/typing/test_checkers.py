"""mypy and pyright find every planted mistake, and nothing in the examples or the docs."""

import json
import re
import subprocess
import sys
from pathlib import Path
from textwrap import dedent, indent

import pytest

from tests.conftest import ROOT
from tests.support.npm import installed
from tests.support.servers import program

PYRIGHT = "pyright@1.1.414"
MISTAKES = Path(__file__).with_name("mistakes.py")

AS_BY_DEFAULT = """\
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-any-generics
# mypy: allow-untyped-decorators, allow-subclassing-any, no-warn-return-any
"""
FRAGMENT = """\
# mypy: disable-error-code="name-defined, import-not-found, used-before-def"
# pyright: reportUndefinedVariable=false, reportMissingImports=false
import asyncio, contextlib, pydantic, tenure, typing
runtime = typing.cast(tenure.Runtime, None)
session = typing.cast(tenure.Session, None)
turn = typing.cast(tenure.Turn, None)
async def fragment() -> typing.Any:
"""
"""Most blocks in the docs are parts of a program, and use names from the rest of it."""

NOT_PROGRAMS = ("architecture.md",)
"""Its blocks are parts of Tenure's own source."""


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    (folder / MISTAKES.name).write_text(MISTAKES.read_text())
    for example in (ROOT / "examples").glob("*.py"):
        (folder / f"example_{example.name}").write_text(AS_BY_DEFAULT + example.read_text())
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        blocks = re.findall(r"(?ms)^ *```python\n(.*?)^ *```", page.read_text())
        for number, block in enumerate(blocks if page.name not in NOT_PROGRAMS else ()):
            text = FRAGMENT + indent(dedent(block), "    ")
            name = f"{page.stem.replace('-', '_')}_{number}.py"
            (folder / name).write_text(AS_BY_DEFAULT + text)
    return folder


def mypy(folder):
    """With the project's own settings, so that its cache serves."""
    command = [sys.executable, "-m", "mypy", "--output=json", *folder.glob("*.py")]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    for found in map(json.loads, done.stdout.split("\n")[:-1]):
        if found["severity"] == "error":
            yield found["file"], found["line"], found["message"]


def pyright(folder):
    (folder / "pyrightconfig.json").write_text(json.dumps({"extraPaths": [str(ROOT)]}))
    script = installed(PYRIGHT) / "node_modules/pyright/index.js"
    command = [program("node"), script, "--outputjson", "--pythonpath", sys.executable]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    for found in json.loads(done.stdout)["generalDiagnostics"]:
        if found["severity"] == "error":
            yield found["file"], found["range"]["start"]["line"] + 1, found["message"]


@pytest.mark.timeout(900)
@pytest.mark.parametrize("checker", [mypy, pyright])
def test_the_planted_mistakes_are_found_and_right_programs_pass(checker, programs):
    lines = enumerate(MISTAKES.read_text().splitlines(), 1)
    planted = {(MISTAKES.name, number) for number, line in lines if line.endswith("# wrong")}
    found = {
        (Path(file).name, line): message
        for file, line, message in checker(programs)
        if Path(file).parent.name == programs.name
    }
    assert len(planted) > 20
    assert [(*at, message) for at, message in found.items() if at not in planted] == []
    assert planted - found.keys() == set()
