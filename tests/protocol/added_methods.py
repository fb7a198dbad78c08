"""Uses `clear` and `queue_length` in every way there is. It runs on a Tenure that has been given
them, with the URL of a PostgreSQL database as its argument."""

import asyncio
import inspect
import sys

import pytest

import tenure
from tenure.kernel.command_table import COMMANDS
from tenure.protocol import schema
from tenure.protocol.grants import Grant
from tenure.protocol.methods import METHODS
from tenure.supervision.supervisor import walk


def agent(turn):
    return turn.text


async def paused_with_three_inputs(session):
    await session.create()
    await session.pause()
    for id in "abc":
        await session.send(id, input_id=id)


async def use(owner, runtime, id):
    await paused_with_three_inputs(owner.session(id))
    session = runtime.session(id)
    with pytest.raises(tenure.InvalidArgument, match="keep must be a whole number"):
        await session.clear(-1)
    with pytest.raises(tenure.NotFound):
        await runtime.session("unknown").clear()
    assert await session.clear(keep=3) is False
    assert await session.clear(keep=2) is True
    assert await session.queue_length() == 2

    for input_id in "de":  # The second time, the request is a repeat, and so drops nothing.
        assert await runtime.service.command(id, COMMANDS["clear"](), "request") is True
        await session.send(input_id, input_id=input_id)
    assert (await session.snapshot()).queue == ["d", "e"]


def use_blocking(id):
    with tenure.sync.connect(home="a") as runtime:
        assert runtime.session(id).clear(keep=1) is True
        assert runtime.session(id).queue_length() == 1


async def main(store):
    async with (
        tenure.open(agent, home="a", store=store, listen="127.0.0.1:0") as owner,
        tenure.open({}, home="b", store=store) as gateway,
        tenure.connect(home="a") as client,
    ):
        await use(owner, owner, "embedded")
        await use(owner, client, "remote")
        await use(owner, gateway, "forwarded")
        tree = {node.path: node for node in walk(await gateway.tree())}
        assert "owner" in tree["/sessions/default/forwarded"].detail
        await asyncio.to_thread(use_blocking, "remote")


asyncio.run(main(sys.argv[1]))

for kind in tenure.Session, tenure.sync.Session:
    assert str(inspect.signature(kind.clear)) == "(self, keep: int = 0) -> bool"
    assert kind.clear.__doc__.startswith("Drops")
    assert inspect.iscoroutinefunction(kind.clear) == (kind is tenure.Session)

(published,) = (each for each in schema.document()["methods"] if each["name"] == "session.clear")
assert [each["name"] for each in published["params"] if "name" in each] == ["sessionId", "keep"]
METHODS["session.clear"].authorize(Grant(role="client", staff=True), "s")
for denied in Grant(role="reader", staff=True), Grant(role="operator", staff=False):
    with pytest.raises(tenure.PermissionDenied):
        METHODS["session.clear"].authorize(denied, "s")
print("All follow the table.")
