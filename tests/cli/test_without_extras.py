"""A plain `pip install .` brings none of the libraries that the extras and the tests bring."""

import json
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.conftest import ROOT
from tests.protocol.hosts import environment
from tests.support.waiting import DEADLINE

PROGRAM = """
import asyncio, json, sys

sys.modules.update(dict.fromkeys(json.loads(sys.argv[1])))

from click.testing import CliRunner

import tenure
import tenure.integrations.ai_sdk
import tenure.testing
from tenure.cli.main import tenure as cli


def command(line, status=0):
    done = CliRunner().invoke(cli, line.split(), catch_exceptions=False)
    assert done.exit_code == status, (line, done.output)
    return done.output


async def agent(turn):
    assert turn.tools() == []
    await turn.tool("hello.greet", {})


async def main():
    async with tenure.open(agent, listen="127.0.0.1:0") as runtime:
        session = runtime.session("s")
        return await session.result((await session.send("Hello")).input_id)


assert "doctor" in command("--help")
assert 'pip install ".[extensions]"' in command("ext install ./hello", status=1)
assert "extensions extra" in (error := asyncio.run(main()).error), error
for line in "sessions", "show s", "tree", "doctor --smoke", "verify", "backup copy", "delete s":
    command(line)
"""


def brought_by(lines, extras=()):
    """The distributions that these requirements install, with their own requirements."""
    for each in map(Requirement, lines):
        if not each.marker or any(each.marker.evaluate({"extra": e}) for e in ("", *extras)):
            yield canonicalize_name(each.name)
            yield from brought_by(metadata.requires(each.name) or (), each.extras)


def test_the_command_and_the_runtime_work_and_name_an_extra_that_they_lack():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    plain = {"tenure", *brought_by(project["dependencies"])}
    absent = [
        module
        for module, sources in metadata.packages_distributions().items()
        if plain.isdisjoint(map(canonicalize_name, sources))
        and module not in sys.stdlib_module_names
    ]
    assert {"packaging", "mcp", "psycopg"} < set(absent)
    Path("program.py").write_text(PROGRAM)
    child = [sys.executable, "program.py", json.dumps(absent)]
    done = subprocess.run(child, env=environment(), capture_output=True, timeout=2 * DEADLINE)
    assert done.returncode == 0, done.stderr.decode()
