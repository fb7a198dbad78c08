"""Whom an approval is put to."""

import pytest

import tenure
from tenure.testing import throwaway
from tests.support.sessions import outcome_of, output, payloads, question


def asking(**options):
    async def agent(turn):
        return bool(await turn.approve("refund", preview=7, **options))

    return agent


@pytest.mark.parametrize(
    ("first", "then", "to"), [({}, {"to": "user"}, "staff"), ({"to": "user"}, {}, "user")]
)
async def test_an_open_question_stays_as_it_was_asked_when_the_code_changes(home, first, then, to):
    async with tenure.open(asking(**first), home=home) as runtime:
        await runtime.session("s").send("go", input_id="m")
        asked = await question(runtime.session("s"))
    async with tenure.open(asking(**then), home=home) as runtime:
        session = runtime.session("s")
        assert (await runtime.pending(), asked.to) == ([asked], to)
        await session.approve(asked.id)
        assert await output(session, "m") is True
        assert len(await payloads(session, "approval.requested")) == 1


async def test_any_other_audience_is_refused():
    async with throwaway(asking(to="customer")) as runtime:
        assert 'Pass to="staff" or to="user"' in (await outcome_of(runtime.session())).error
