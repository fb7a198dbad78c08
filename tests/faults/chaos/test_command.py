import json
import subprocess
import sys
from pathlib import Path

import pytest

import tenure

APP = """
import tenure

print("noise at import")

def pay(what):
    with open("ledger", "a") as ledger:
        ledger.write(f"{tenure.action_id()} {what}\\n")

async def agent(turn):
    await turn.effect("pay", pay, turn.text)
    await turn.approve("go on")
    if turn.number == 1:
        await turn.sleep(7 * 86_400)
"""

FORGETFUL = """
from tenure.kernel.rules import turns

end = turns.end

def end_twice(change, data, **how):
    ended = change.session.turn
    end(change, data, **how)
    if ended.number == 1:
        change.session.turn = ended
        end(change, data, **how)

turns.end = end_twice

async def agent(turn):
    return "hi"
"""


def chaos(*arguments):
    command = [sys.executable, "-m", "tenure", "chaos", "--home", "scratch", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_built_in_agent_comes_through_every_kind_of_fault():
    done = chaos("--seed", "1", "--seconds", "12", "--json")
    verdict = json.loads(done.stdout)
    assert (done.returncode, verdict["violations"]) == (0, [])
    assert verdict["inputs"] > 0 and verdict["effects"] > 0
    assert {"kill actor", "kill process", "stop process", "fail store"} <= {
        *verdict["faults_by_kind"]
    }
    assert verdict["used"].keys() == {"signals", "ticks", "limited effects", "workers"}
    assert not list(Path("scratch").iterdir())


def test_so_it_does_in_workers_that_are_killed_and_frozen():
    done = chaos("--workers", "2", "--seed", "1", "--seconds", "10", "--json")
    verdict = json.loads(done.stdout)
    assert (done.returncode, verdict["violations"]) == (0, [])
    assert {"kill worker", "stop worker"} <= {*verdict["faults_by_kind"]} and verdict["effects"] > 0


def test_a_users_agent_is_warned_about_and_no_effect_of_it_is_repeated(monkeypatch):
    monkeypatch.setenv("TENURE_HOME", "precious")
    Path("app.py").write_text(APP)
    done = chaos("app.py:agent", "--seed", "2", "--seconds", "4", "--input", "order 7")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stderr.startswith("The effects of app.py:agent are real.")
    assert done.stdout.startswith("Faults:") and "every invariant held" in done.stdout
    lines = Path("ledger").read_text().splitlines()
    assert len(set(lines)) == len(lines) > 0 and all(line.endswith(" order 7") for line in lines)
    assert not Path("precious").exists()


def test_a_violation_is_listed_keeps_its_evidence_and_fails_the_command():
    Path("app.py").write_text(FORGETFUL)
    done = chaos("app.py:agent", "--seconds", "1", "--json")
    assert done.returncode == 1
    broken = {violation["invariant"] for violation in json.loads(done.stdout)["violations"]}
    assert "one outcome for each input" in broken
    [kept] = Path("scratch").iterdir()
    assert kept.name in done.stderr and (kept / "home-0").is_dir()


@pytest.mark.parametrize(
    ("arguments", "status", "told"),
    [
        (["nowhere.py:agent"], 78, "There is no file"),
        (["--seconds", "nan"], 2, "--seconds"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(arguments, status, told):
    done = chaos(*arguments)
    assert (done.returncode, done.stdout) == (status, "")
    assert told in done.stderr


async def test_a_database_with_sessions_in_it_is_refused(postgres_url):
    async with tenure.open(lambda turn: "hi", store=postgres_url) as runtime:
        await runtime.session("real").create()
    done = chaos("--store", postgres_url)
    assert done.returncode == 78 and "has sessions in it" in done.stderr
