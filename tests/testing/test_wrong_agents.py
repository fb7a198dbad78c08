"""`crash_at_every_call` fails an agent that a replay changes, and says why."""

import asyncio
import time
import uuid
from dataclasses import asdict, dataclass
from unittest.mock import AsyncMock

import pytest

from tenure.testing import crash_at_every_call

DAY = 86_400
shipped = []


class Order:
    def __init__(self):
        self.address = "Old Road"

    def look_up(self):
        self.address = "New Street"

    def ship(self):
        shipped.append(self.label)

    @property
    def label(self):
        return f"To {self.address}"


@dataclass(slots=True)
class Parcel:
    weight: int = 0


def post(order):
    shipped.append(order.address)


async def fault_of(agent, **options):
    with pytest.raises(AssertionError) as caught:
        await crash_at_every_call(agent, "go", **options)
    return str(caught.value)


@pytest.mark.parametrize(
    "ship",
    [
        lambda turn, order: turn.effect("ship", order.ship),
        lambda turn, order: turn.effect("ship", order.ship, key="parcel"),
        lambda turn, order: turn.effect("ship", post, order),
        lambda turn, order: turn.effect("ship", lambda: post(order)),
        lambda turn, order: turn.effect("ship", AsyncMock(return_value=None), order),
    ],
    ids=["method", "key", "argument", "closure", "mock"],
)
async def test_an_attribute_that_a_step_set_is_named_though_the_log_is_the_same(ship):
    async def agent(turn):
        order = Order()
        await turn.step("the time", time.time)
        await turn.step("look up", order.look_up)
        await turn.approve("ship")
        await ship(turn, order)

    assert (await fault_of(agent)).startswith(
        "With a replay at every wait: step 'look up' changed `self.address` from 'Old Road' to "
        "'New Street', but effect 'ship' read it without that change. A replay does not run"
    )


async def test_a_variable_that_only_a_lambda_reads_is_found_by_a_crash_if_nothing_waits():
    async def agent(turn):
        token = None

        async def log_in():
            nonlocal token
            token = uuid.uuid4().hex

        await turn.step("log in", log_in)
        await turn.effect("ship", lambda: shipped.append(token))

    fault = await fault_of(agent)
    assert (
        "crash after the result of step 'log in' is stored: step 'log in' changed `token`" in fault
    )


@pytest.mark.parametrize(
    ("make", "change", "read", "said"),
    [
        (list, lambda box: box.append(1), lambda box: shipped.extend(box), "what is in `box`"),
        (
            dict,
            lambda box: box.update(to=1),
            lambda box: box.update(sent=box.get("to") and 0),
            "`box['to']`",
        ),
        (
            Parcel,
            lambda box: setattr(box, "weight", 2),
            lambda box: post_all(asdict(box)),
            "`box.weight`",
        ),
    ],
)
async def test_a_change_inside_a_container_is_found_in_a_child_too(make, change, read, said):
    async def packer(turn):
        box = make()
        await turn.step("pack", lambda: change(box))
        await turn.sleep(DAY)
        await turn.effect("ship", lambda: read(box))

    async def agent(turn):
        await turn.child(packer, "")

    assert f"step 'pack' changed {said}" in await fault_of({"agent": agent, "packer": packer})


def post_all(fields):
    shipped.append(fields)


async def decide_by_argument(turn, order):
    await turn.effect("ship", lambda to: uuid.uuid4().hex, order.address.upper())


async def decide_by_key(turn, order):
    await turn.effect("ship", int, key=order.address.upper())


async def decide_by_preview(turn, order):
    await turn.approve("ship", preview=order.address.upper())


async def decide_by_child(turn, order):
    await turn.child("clerk", "same", key=order.address.upper())


async def decide_by_state(turn, order):
    turn.state["to"] = order.address.upper()


async def decide_by_branch(turn, order):
    if order.address == "New Street":
        await turn.approve("move")


async def decide_by_timeout(turn, order):
    try:
        await asyncio.wait_for(turn.sleep(600), 60 if order.address == "Old Road" else DAY)
    except TimeoutError:
        return


@pytest.mark.parametrize(
    ("decide", "said"),
    [
        (decide_by_argument, """effect 'ship' had {"arguments": ["OLD ROAD"]}, but"""),
        (decide_by_key, '"key": "OLD ROAD"'),
        (decide_by_preview, """approval 'ship' had {"preview": "OLD ROAD"}, but"""),
        (decide_by_child, """child 'clerk' had {"content": "same", "key": "OLD ROAD"}"""),
        (decide_by_state, 'the final `turn.state` had {"to": "OLD ROAD"}'),
        (decide_by_branch, "it left out approval 'move'"),
        (decide_by_timeout, "it added a timeout's firing"),
    ],
)
async def test_a_decision_that_a_replay_changes_is_shown_with_its_cause(decide, said):
    async def agent(turn):
        order = Order()
        await turn.step("note", str, turn.uuid())
        await turn.step("look up", order.look_up)
        await turn.child("clerk", "quick")
        await decide(turn, order)

    fault = await fault_of({"agent": agent, "clerk": lambda turn: None})
    assert fault.startswith("With a replay at every wait: ")
    assert said in fault
    assert "step 'look up' changed `self.address`" in fault


async def test_a_stale_argument_is_found_also_after_a_result_that_varies():
    async def agent(turn):
        order = Order()
        now = await turn.step("the time", time.time)
        await turn.step("look up", order.look_up)
        await turn.approve("ship")
        await turn.effect("ship", max, [str(now), f"To {order.address}"])

    assert "That is because step 'look up' changed `self.address`" in await fault_of(agent)


async def test_a_bug_that_needs_one_order_of_answers_is_found_with_that_order():
    async def agent(turn):
        order = Order()

        async def move():
            await turn.approve("move")
            await turn.step("look up", order.look_up)

        async def confirm():
            await turn.approve("confirm")
            return order.address == "New Street" and await turn.effect("ship", int)

        await asyncio.gather(move(), confirm())

    await crash_at_every_call(agent, "go", max_orders=1)
    assert "answers in the order move, then confirm" in await fault_of(agent)


async def test_a_turn_with_a_task_in_its_own_code_is_replayed_too():
    async def agent(turn):
        order, listening = Order(), asyncio.ensure_future(asyncio.Event().wait())
        try:
            await turn.step("look up", order.look_up)
            await turn.approve("ship")
            await turn.effect("ship", order.ship)
        finally:
            listening.cancel()

    assert (await fault_of(agent)).startswith("With a replay at every wait")
