"""`Turn[Order]`, wherever the agent's code runs."""

from datetime import date

import pytest
from pydantic import BaseModel, field_validator

import tenure
from tests.contract.cast import agent, typed_agent
from tests.support.sessions import outcome_of, output_of, payloads

pytestmark = pytest.mark.asyncio(loop_scope="session")


class Line(BaseModel):
    sku: str

    @field_validator("sku")
    @classmethod
    def is_known(cls, sku):
        assert sku.startswith("K-"), "no such article"
        return sku


class Order(BaseModel):
    due: date
    lines: list[Line] = []


@typed_agent
async def takes_orders(turn: tenure.Turn[Order]):
    return [turn.input.due.year, *(line.sku for line in turn.input.lines)]


@agent
async def passes_an_order_on(turn, world):
    return await turn.child("takes_orders", turn.input)


async def test_content_that_does_not_fit_is_rejected_by_its_field_and_not_stored(start):
    session = start(takes_orders)
    receipt = await session.send({"due": "soon"}, input_id="m")
    assert (receipt.status, receipt.code) == ("rejected", "INVALID_ARGUMENT")
    assert "due: Input should be a valid date" in receipt.reason
    with pytest.raises(tenure.NotFound):
        await session.snapshot()

    order = Order(due=date(2030, 1, 2), lines=[Line(sku="K-1")])
    assert await output_of(session, order, input_id="m") == [2030, "K-1"]
    receipt = await session.send({"due": "2030-01-02", "lines": [{"sku": "X"}]})
    assert "lines.0.sku" in receipt.reason and "no such article" in receipt.reason
    assert len(await payloads(session, "session.input.admitted")) == 1


async def test_a_childs_content_is_checked_too(start):
    session = start(passes_an_order_on)
    assert await output_of(session, {"due": "2031-01-01"}) == [2031]
    assert "due: Field required" in (await outcome_of(session, {})).error
