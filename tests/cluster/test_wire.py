"""Hosts of two releases: what one makes of the fields and commands that only the other has."""

import dataclasses

import pytest
from pydantic_core import from_json, to_json

import tenure
from tenure.actors.registry import Ask
from tenure.cluster import wire
from tenure.kernel import commands as c
from tenure.kernel.command_table import COMMANDS
from tenure.kernel.events import Origin
from tests.support.sessions import log, output_of

ORIGIN = Origin("caller", "r")
SEND = c.Send({"a": 1}, "m", delay=2, create=c.Create("agent", budget={"usd": 5}))


def sent(value):
    return from_json(to_json(value))


def packed(command):
    return sent(wire.pack_ask(Ask(command, ORIGIN), resent=False))


@pytest.mark.parametrize(
    "command",
    [SEND, c.Wake(), COMMANDS["pause"](), COMMANDS["resolve"]("q", "done", [1], "I looked.")],
)
def test_a_command_arrives_as_it_was_sent(command):
    ask = wire.unpack_ask(packed(command))
    assert (repr(ask.command), ask.origin, ask.forwarded) == (repr(command), ORIGIN, True)


def test_a_field_with_its_default_is_not_sent_so_that_an_older_host_need_not_know_it():
    assert packed(c.Send("hi", delay=2))["fields"] == {"content": "hi", "delay": 2}


def test_a_missing_field_gets_its_default_and_is_refused_if_it_has_none():
    ask = packed(SEND)
    ask["fields"] = {"content": "hi", "create": {"agent": "a"}}
    assert wire.unpack_ask(ask).command == c.Send("hi", create=c.Create("a"))
    del ask["fields"]["content"]
    with pytest.raises(tenure.UnsupportedCapability, match=r"Send.*content"):
        wire.unpack_ask(ask)


def test_an_unknown_field_is_ignored_where_it_is_not_a_callers_wish():
    ask = packed(c.Wake()) | {"new": 1}
    ask["fields"]["new"] = ask["origin"]["new"] = 1
    assert wire.unpack_ask(ask) == Ask(c.Wake(), ORIGIN, forwarded=True)

    receipt = tenure.Receipt.rejecting("m", tenure.RateLimited("Too fast."))
    answer = sent(wire.pack_answer(receipt, None))
    answer["value"]["new"] = 1
    value, error = wire.unpack_answer(answer, SEND)
    assert (value, error) == (receipt, None) and value.code is tenure.Code.RATE_LIMITED

    node = tenure.Node("/journal", "running")
    assert wire.unpack_node(sent(dataclasses.asdict(node)) | {"new": 1}, "") == node


def test_an_answer_that_cannot_be_read_leaves_the_command_in_doubt():
    value, error = wire.unpack_answer({"value": {"status": "new", "input_id": "m"}}, SEND)
    assert value is None and "not known whether" in error.message


@pytest.mark.parametrize(
    ("newer", "refusal"),
    [
        ({"command": "Hibernate"}, "has no command 'Hibernate'"),
        ({"fields": {"until": 5}}, "does not know 'until' of Pause"),
    ],
)
async def test_an_older_owner_refuses_what_it_does_not_know_and_goes_on_serving(
    postgres_url, monkeypatch, newer, refusal
):
    async with (
        tenure.open(lambda turn: turn.text, home="a", store=postgres_url) as owner,
        tenure.open({}, home="b", store=postgres_url) as gateway,
    ):
        await output_of(owner.session("s"))
        session, before, pack = gateway.session("s"), await log(owner.session("s")), wire.pack_ask
        with monkeypatch.context() as release:
            release.setattr(wire, "pack_ask", lambda *ask, **how: pack(*ask, **how) | newer)
            with pytest.raises(tenure.UnsupportedCapability, match=refusal):
                await session.pause()
        assert await log(session) == before
        assert await output_of(session, "next") == "next"
