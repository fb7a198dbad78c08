"""A turn that a release left asking by approval takes that approval's answer."""

import pytest

import tenure
from tests.support.sessions import output, question
from tests.upgrade.interrupts import HOME, SESSIONS, agent
from tests.upgrade.releases import unpack_home


@pytest.mark.parametrize("max_waiting", [0, 10])
async def test_the_open_approval_counts_and_a_new_interrupt_is_a_question(tmp_path, max_waiting):
    home = unpack_home(HOME, tmp_path / "old")
    async with tenure.open(agent(), home=home, max_waiting=max_waiting) as runtime:
        approved, misanswered, denied = map(runtime.session, SESSIONS)
        await approved.approve((await question(approved)).id, arguments={"number": 2})
        assert await output(approved, "m") == {"log": [2]}
        await approved.send({"log": []})
        assert (await question(approved)).kind == "question"

        await misanswered.approve((await question(misanswered)).id, arguments={"number": 1})
        await misanswered.approve((await question(misanswered)).id, arguments={"number": 4})
        assert await output(misanswered, "m") == {"log": [4]}

        await denied.deny((await question(denied)).id)
        assert "response_schema take False" in (await denied.result("m")).error
