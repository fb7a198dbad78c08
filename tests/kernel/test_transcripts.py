"""Runs `transcripts/*.txt`, in which each `#` heading starts a new session.

A line at the margin is a command for the driver, and the indented lines under it are all that it
must print. A command with none only sets the scene, and must not be refused.
"""

import json
import re
from pathlib import Path

import pytest

from tenure.kernel.evolve import apply
from tenure.kernel.model import SessionState, dump, restore
from tests.kernel.driver import KEY, Driver

TRANSCRIPTS = [
    pytest.param(commands, id=f"{path.stem}: {heading}")
    for path in sorted((Path(__file__).parent / "transcripts").glob("*.txt"))
    for heading, commands in re.findall(r"^# (.+)\n([^#]+)", path.read_text(), re.MULTILINE)
]


@pytest.mark.parametrize("commands", TRANSCRIPTS)
def test_transcript(commands):
    driver = Driver()
    for command, indented in re.findall(r"^(\w.*)\n((?: .*\n)*)", commands, re.MULTILINE):
        printed = driver.do(command) or ["nothing"]
        if indented:
            assert printed == [line.strip() for line in indented.splitlines()], command
        else:
            assert not re.match("=> (refused|rejected)", printed[-1]), command
        check_that_the_log_is_the_truth(driver)


def check_that_the_log_is_the_truth(driver):
    assert [event.seq for event in driver.log] == list(range(1, len(driver.log) + 1))
    replayed, restored = SessionState(KEY), SessionState(KEY)
    for event in driver.log:
        apply(replayed, event)
    restore(restored, json.loads(json.dumps(dump(driver.session))))
    assert replayed.take_rows() == driver.rows
    assert replayed == restored == driver.session
