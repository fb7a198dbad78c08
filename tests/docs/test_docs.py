import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tenure
from tenure.kernel import events
from tenure.testing import throwaway
from tenure.turn import environment
from tests.docs.generated import DOCS, PARTS, current
from tests.support.sessions import output_of
from tests.support.waiting import DEADLINE


@pytest.mark.parametrize("page", PARTS)
def test_generated_parts_match_the_code(page):
    assert (DOCS / page).read_text() == current(page), "Run: python -m tests.docs.generated"


def test_the_quickstart_does_what_it_shows():
    page = (DOCS / "quickstart.md").read_text()
    for name, code in re.findall(r"Save this as `(.+?)`:\s+```python\n(.*?)```", page, re.DOTALL):
        Path(name).write_text(code)
    transcript = "".join(re.findall(r"```console\n(.*?)```", page, re.DOTALL))
    steps = [step.split("\n", 1) for step in re.split(r"^\$ ", transcript, flags=re.MULTILINE)[1:]]
    assert len(steps) > 5
    prelude = 'python() { "$PYTHON" "$@"; }; tenure() { python -m tenure "$@"; }; '
    for command, shown in steps:
        done = subprocess.run(
            ["sh", "-c", prelude + command],
            capture_output=True,
            text=True,
            timeout=DEADLINE,
            env=os.environ | {"PYTHON": sys.executable},
        )
        assert (done.returncode, done.stderr) == (0, ""), command
        pattern = ".*".join(map(re.escape, shown.split("...")))
        assert re.fullmatch(pattern, done.stdout, re.DOTALL), f"{command}\n{done.stdout}"


REPLAY_EXAMPLES = re.findall(
    r"```python\n(.*?)```\s+```text\n(.*?)```",
    (DOCS / "explanation/replay.md").read_text(),
    re.DOTALL,
)


@pytest.mark.parametrize("number", range(3))
def test_an_example_of_replay_prints_what_it_shows(number):
    code, shown = REPLAY_EXAMPLES[number]
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=DEADLINE
    )
    assert (done.stdout, done.stderr) == (shown, "")


def test_every_event_type_is_described():
    page = (DOCS / "reference/events.md").read_text()
    assert events.TYPES and [type for type in events.TYPES if f"| `{type}` |" not in page] == []


async def test_the_path_of_an_input_lists_the_events_that_its_agent_causes(monkeypatch):
    monkeypatch.setattr(environment, "ANNOUNCE_STEPS_AFTER", 600)  # A slow step logs its start.
    page = (DOCS / "explanation/architecture.md").read_text()
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], names := {})
    shown = re.findall(r"`(.+?)`", " ".join(re.findall(r"^\| \d \| (.+?) \|", page, re.MULTILINE)))
    async with throwaway(names["agent"]) as runtime:
        session = runtime.session()
        assert await output_of(session, "hi") == "HI"
        assert [event.type async for event in session.events()] == shown


@pytest.mark.parametrize("kind", [tenure.Runtime, tenure.Session, tenure.Turn])
def test_every_method_is_described_with_its_parameters(kind):
    page = (DOCS / "reference/python.md").read_text()
    section = page.split(f"\n## {kind.__name__}\n")[1].split("\n## ")[0]
    described = {
        name: re.findall(r"\w+", given) for name, given in re.findall(r"`(\w+)\((.*?)\)`", section)
    }
    for name, method in inspect.getmembers(kind, inspect.isfunction):
        if not name.startswith("_"):
            assert described.get(name) == list(inspect.signature(method).parameters)[1:], name
