"""An agent gets the same whole values on its first run and after a restart."""

from datetime import date
from decimal import Decimal

import tenure
from tests.support.sessions import question
from tests.values.test_outcomes import REFUND, Money, Payment


class Declined(Exception):
    pass


def decide() -> Payment:
    return REFUND


def decline():
    raise Declined(Money(Decimal(2))) from KeyError(date(2030, 1, 2))


async def test_a_replay_gets_what_the_first_run_got(home):
    runs = []

    async def agent(turn):
        refund = await turn.step("decide", decide)
        paid = await turn.effect("pay", lambda: {7: (Money(Decimal(5)),)})
        try:
            await turn.step("decline", decline)
        except Declined as error:
            runs.append(repr([refund, refund.model_dump(exclude_unset=True), paid, error.args]))
        await turn.approve("go on")

    async with tenure.open(agent, home=home) as runtime:
        session = runtime.session("s")
        receipt = await session.send("go")
        pending = await question(session)
    async with tenure.open(agent, home=home) as runtime:
        await runtime.session("s").approve(pending.id)
        assert (await runtime.session("s").result(receipt.input_id)).outcome == "succeeded"
    expected = [REFUND, {"cents": 5, "order": "7"}, {7: (Money(Decimal(5)),)}, (Money(Decimal(2)),)]
    assert len(runs) > 1 and set(runs) == {repr(expected)}
