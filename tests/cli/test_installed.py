"""Tenure as a user gets it: installed elsewhere, hosting their file, on this project's git log."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.cli.commands import jsonl, outcomes, parsed
from tests.conftest import ROOT
from tests.support.waiting import DEADLINE

SESSIONS = 4
AGENT = """
import asyncio, os, sys
import tenure

assert tenure.__file__.startswith(sys.prefix), tenure.__file__

async def count_words(text: str) -> int:
    while text == os.environ.get("STALL_AT"):
        await asyncio.sleep(1)
    return len(text.split())

async def changelog(turn):
    words = await turn.step("count", count_words, turn.text)
    turn.state["seen"] = turn.state.get("seen", 0) + 1
    return [turn.state["seen"], turn.text, words]
"""


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=2 * DEADLINE, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(*arguments):
    """Builds with what is installed here, so that it needs no network."""
    offline = "--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"
    output_of(sys.executable, "-m", "pip", "--disable-pip-version-check", *arguments, *offline)


def git(*arguments):
    return output_of("git", "-c", "user.name=Test", "-c", "user.email=test@localhost", *arguments)


@pytest.fixture
def source(tmp_path):
    """The package as it is in the working tree, committed to a repository of its own."""
    source = tmp_path / "source"
    caches = shutil.ignore_patterns("__pycache__")  # Other processes' drafts come and go there.
    shutil.copytree(ROOT / "tenure", source / "tenure", ignore=caches)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy the package"]):
        git("-C", source, *step)
    return source


def history(source):
    """A source archive has no history of its own, and then the copy's stands in."""
    repository = ROOT if (ROOT / ".git").exists() else source
    log = git("-c", "safe.directory=*", "-C", repository, "log", "--reverse", "--raw", "--no-color")
    return [f"{n} {line}" for n, line in enumerate(log.splitlines()[:400]) if line.strip()]


@pytest.mark.parametrize(("origin", "with_ids"), [("wheel", True), ("git", False)])
def test_a_killed_run_given_the_same_file_answers_every_line_once_and_in_order(
    tmp_path, monkeypatch, source, origin, with_ids
):
    monkeypatch.delenv("PYTHONPATH")
    prefix = tmp_path / "venv"
    venv.create(prefix, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": prefix}))
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    package = f"git+{source.as_uri()}"
    if origin == "wheel":
        pip("wheel", source, "--wheel-dir", "dist")
        (package,) = Path("dist").iterdir()
    pip("--python", prefix / "bin/python", "install", "--ignore-installed", "--no-compile", package)

    texts = history(source)
    lines = [
        (f"s{n % SESSIONS}", text, {"input_id": f"m{n}"} if with_ids else {})
        for n, text in enumerate(texts)
    ]
    Path("log.jsonl").write_text(jsonl(*lines))
    Path("agent.py").write_text(AGENT)
    run = [prefix / "bin/tenure", "run", "agent.py:changelog", "--jsonl"]
    stalling = os.environ | {"STALL_AT": texts[len(texts) // 2]}
    with (
        open("log.jsonl") as log,
        subprocess.Popen(run, stdin=log, stdout=subprocess.PIPE, env=stalling, text=True) as first,
    ):
        before_the_kill = "".join(first.stdout.readline() for _ in range(len(texts) // 3))
        first.kill()
    with open("log.jsonl") as log:
        again = output_of(*run, stdin=log)

    assert len(parsed(before_the_kill)) == len(texts) // 3
    assert set(before_the_kill.splitlines()) < set(again.splitlines())
    (sessions,) = parsed(output_of(run[0], "sessions", "--json"))
    assert sum(session["turns"] for session in sessions) == len(texts)
    for n in range(SESSIONS):
        assert outcomes(again, f"s{n}") == [
            ("succeeded", [seen, text, len(text.split())])
            for seen, text in enumerate(texts[n::SESSIONS], 1)
        ]
