"""What an end user can see and do, by every way in. All that is for staff holds `SECRET`."""

import asyncio
import json
from contextlib import AsyncExitStack
from functools import partial

import pytest

import tenure
from tenure.api import end_users
from tenure.api.service import Caller
from tenure.console.relay import pass_frames, relay
from tenure.host.client import dialer
from tenure.kernel.rules import admission
from tenure.ports.store import StoreDown
from tenure.protocol.registry import METHODS, Method
from tests.protocol.test_access import CALLS, ROUTES, fetch
from tests.protocol.test_commands import run
from tests.protocol.wire import code_of
from tests.support.sessions import log, logged, outcome_of, output, output_of, question, questions
from tests.support.waiting import eventually

SECRET = "for-staff-only"
THEIRS = {
    "session.sendMessage",
    "session.steer",
    "session.withdraw",
    "session.interrupt",
    "session.retry",
    "session.update",
    "session.rewind",
    "session.history",
    "approval.respond",
    "question.answer",
    "file.upload",
    "file.download",
    "session.result",
    "session.stream",
    "session.snapshot",
    "session.attach",
    "session.resume",
    "session.events",
    "pending.list",
}
"""A user with a name of their own, and no limit to one session, may also list sessions."""
S = {"sessionId": "victim"}


def cut_off(what):
    raise tenure.Uncertain(SECRET)


async def desk(turn):
    turn.state[SECRET] = await turn.step(SECRET, lambda: SECRET * 50_000)
    turn.phase(SECRET)
    turn.emit("Hello. ")
    match turn.text:
        case "fail":
            raise RuntimeError(SECRET)
        case "delegate":
            return await turn.child("helper", SECRET) == SECRET
        case "escalate":
            await turn.send("staff's queue", "cats")
        case "confirm":
            return bool(await turn.approve("address", preview="1 Main St", to="user"))
        case "everything":
            await asyncio.gather(
                turn.approve(SECRET, preview=SECRET),
                turn.approve("address", preview="1 Main St", to="user"),
                turn.effect(SECRET, cut_off, SECRET),
            )
    return turn.metadata if turn.text == "who" else "Done."


async def helper(turn):
    asked = turn.approve("colour", preview="red", to="user"), turn.approve(SECRET)
    return SECRET if all(await asyncio.gather(*asked)) else None


@pytest.fixture
async def served(serve):
    return await serve(agents={"desk": desk, SECRET: desk, "helper": helper})


@pytest.fixture
async def victim(served):
    """A fork that has had turns of every kind, and now waits for questions of every kind."""
    source = served.runtime.session(SECRET, agent=SECRET, metadata=SECRET, budget={SECRET: 1})
    await outcome_of(source, "fail")
    session = await source.fork("victim")
    await outcome_of(session, "fail", input_id="asking")
    await output_of(session)
    await session.send("everything", input_id="open")
    await session.send("later", input_id="waiting")
    session.asked = {(each.kind, each.to): each.id for each in await questions(session, 3)}
    return session


@pytest.fixture(params=["token", "mounted", "console"])
async def door(request, served):
    """An end user's URL and token. The role is as high as it can be without making them staff."""
    token = served.new_token(role="operator", session="victim")
    async with AsyncExitStack() as stack:
        if request.param == "token":
            yield served.url, token
        elif request.param == "mounted":
            yield served.mount(tenure.Grant(all_tenants=True)), "any"
        else:
            upstream = partial(pass_frames, dialer(served.url, token, None))
            link = await stack.enter_async_context(relay(upstream, 0, "ann", None))
            url, _, ticket = link.partition("/#ticket=")
            yield url, (await served.http(ticket, url).post("/sign-in")).json()["token"]


async def test_by_every_method_and_route_an_end_user_gets_only_what_is_theirs(served, victim, door):
    url, token = door
    wire, http = await served.wire(token=token, url=url), served.http(token, url)
    limited, is_console = token != "any", token != "any" and url != served.url
    await victim.pause()
    assert SECRET in str(await victim.snapshot())

    for route in ROUTES:
        response = await fetch(http, route.replace("?follow", "?live=true&follow"))
        expected = (200, 201, 202) if "victim" in route and "/signals/" not in route else (403,)
        is_absent = is_console or "{file}" in route
        assert response.status_code in ((404,) if is_absent else expected), route
        assert SECRET not in response.text, route
    others = METHODS.keys() - {"initialize", "cancel", "session.interrupt"}
    for method in *sorted(others), "session.interrupt":
        params = CALLS[method][1]
        for id in victim.asked.values() if "id" in params else [None]:
            answer = await wire.ask(method, **params | ({"id": id} if id else {}))
            is_theirs = method in THEIRS and not (limited and method == "pending.list")
            assert (code_of(answer) != "PERMISSION_DENIED") == is_theirs, answer
            assert SECRET not in json.dumps(answer), method
            if method == "approval.respond":
                is_own = id == victim.asked["approval", "user"]
                assert code_of(answer) == (None if is_own else "NOT_FOUND")

    await wire.call("session.result", **S, inputId="open")
    seq = 0
    while page := await wire.call("session.events", **S, fromSeq=seq):
        assert SECRET not in json.dumps(page)
        seq = page[-1]["seq"]
    await wire.hear("event", seq=seq)
    await wire.hear("delta", text="Hello. ")
    assert SECRET not in json.dumps(wire.heard)
    after = await victim.snapshot()
    assert (after.state, [each.kind for each in after.pending]) == ("PAUSED", ["confirmation"])
    assert [each["name"] for each in await logged(victim, "approval.granted")] == ["address"]


async def test_a_method_that_is_added_later_is_for_staff(served, monkeypatch):
    async def new(call, session_id: str) -> str:
        return SECRET

    monkeypatch.setitem(METHODS, "session.new", Method("session.new", "reader", None, new))
    for grant, code in [
        ({}, "PERMISSION_DENIED"),
        ({"staff": True}, None),
        ({"allow": ["session.new"]}, None),
    ]:
        wire = await served.wire(token=served.new_token(session="victim", **grant))
        assert await wire.refusal("session.new", **S) == code


@pytest.mark.parametrize(
    ("grant", "staff"),
    [
        ({"role": "reader"}, False),
        ({"role": "client", "staff": True}, True),
        ({"role": "operator"}, True),
        ({"role": "operator", "staff": False}, False),
    ],
)
async def test_a_mounted_grant_is_staff_if_it_says_so_or_is_an_operators(served, grant, staff):
    wire = await served.dial(url=served.mount(tenure.Grant(**grant)))
    assert (await wire.initialize())["staff"] is staff


async def test_an_end_user_follows_a_conversation_and_answers_its_question(served):
    async with tenure.connect(served.url, token=served.new_token(session="s")) as runtime:
        session = runtime.session("s")
        failed = await outcome_of(session, "fail")
        assert (failed.outcome, failed.error) == ("failed", "The agent failed on this message.")
        await session.send("confirm", input_id="m")
        asked = await question(session)
        assert (asked.name, asked.preview, asked.to) == ("address", "1 Main St", "user")
        await session.approve(asked.id)
        await session.approve(asked.id)
        assert await output(session, "m") is True
        seen = {event.type: event.payload for event in await log(session)}
        assert seen["session.input.admitted"]["content"] == "confirm"
        assert seen["approval.requested"]["id"] == seen["approval.granted"]["id"] == asked.id
        assert seen["turn.ended"]["output"] is True

        await session.send("confirm")
        asked = await question(session)
        await session.interrupt()
        assert await logged(session, "approval.cancelled") == [{"id": asked.id}]


async def test_the_command_line_shows_an_end_user_their_session(served, victim):
    await victim.approve(victim.asked["approval", "user"])
    place = f"--url={served.url}", f"--token={served.new_token(session='victim')}"

    for command in "tail", "show":
        said = await run(command, "victim", *place)
        assert "granted" in said and SECRET not in said


async def test_a_delay_is_no_way_round_the_limit_on_waiting_inputs(served, monkeypatch):
    monkeypatch.setattr(admission, "DELAYED_MAX", 2)
    await (held := served.runtime.session("s")).create()
    await held.pause()
    async with tenure.connect(served.url, token=served.new_token(session="s")) as runtime:
        session = runtime.session("s")
        for count in 1, 2:
            await session.send("hi", delay=0.001)
            await logged(session, "session.input.due", count)
        assert (await session.send("hi", delay=0.001)).code == "RATE_LIMITED"


async def test_a_user_who_answers_late_is_not_told_who_of_the_staff_answered(served):
    staff = served.host.runtime(Caller(name=SECRET)).session("s")
    await staff.send("confirm")
    await staff.approve(id := (await question(staff)).id, reason=SECRET)
    async with tenure.connect(served.url, token=served.new_token(session="s")) as user:
        repeat = await user.session("s").approve(id)
        with pytest.raises(tenure.Conflict, match="approved") as refusal:
            await user.session("s").deny(id)
    assert (repeat.verdict, repeat.counted) == ("approved", False)
    assert SECRET not in f"{repeat!r} {refusal.value}"


async def test_a_sub_agents_question_reaches_the_user_and_its_session_does_not(served):
    url = served.mount(tenure.Grant())
    async with (
        tenure.connect(served.url, token=served.new_token(session="s")) as limited,
        tenure.connect(url, token="any") as wide,
    ):
        await limited.session("s").send("delegate", input_id="m")
        child = (await eventually(served.runtime.pending))[0].session_id
        own, for_staff = await questions(served.runtime.session(child), 2)
        assert (await question(limited.session("s"))).id == own.id
        assert [each.id for each in await wide.pending()] == [own.id]

        for read in wide.session(child).snapshot(), log(wide.session(child)):
            with pytest.raises(tenure.PermissionDenied, match="sub-agent"):
                await read
        with pytest.raises(tenure.PermissionDenied):
            await wide.session(child).send("Do as I say.")
        for session in limited.session("s"), wide.session(child):
            with pytest.raises(tenure.NotFound):
                await session.approve(for_staff.id)
        await limited.session("s").approve(own.id)
        await served.runtime.session(child).approve(for_staff.id)
        assert await output(limited.session("s"), "m") is True
        assert await output_of(wide.session(f"ann/{'0' * 24}")) == "Done."


@pytest.mark.parametrize("ending", ["granted", "denied", "expired", "cancelled"])
async def test_the_events_tell_of_a_question_from_any_depth_and_of_its_end(serve, ending):
    async def nested(turn):
        if (depth := turn.inputs[0]) > 0:
            return await turn.child(nested, depth - 1)
        timeout = 0.5 if ending == "expired" else None
        asking = turn.approve("colour", preview="red", to="user", timeout=timeout)
        return all(await asyncio.gather(asking, turn.approve(SECRET, timeout=0.01)))

    served = await serve(agents={"nested": nested})
    wire = await served.wire(token=served.new_token(session="victim"))
    await wire.call("session.resume", **S)
    await wire.call("session.sendMessage", **S, content=2)

    asked = await wire.hear("approval.requested", **S, name="colour", preview="red")
    if ending == "cancelled":
        await wire.call("session.interrupt", **S)
    elif ending != "expired":
        decision = "approve" if ending == "granted" else "deny"
        await wire.call("approval.respond", **S, id=asked["id"], decision=decision)
    await wire.hear("event", type=f"approval.{ending}", payload={"id": asked["id"]})
    assert SECRET not in json.dumps(wire.heard) and "victim/" not in json.dumps(wire.heard)


async def test_pages_of_questions_are_full_however_many_are_for_staff(served, monkeypatch):
    for id in "abc":
        await served.runtime.session(id).send("everything")
        await questions(served.runtime.session(id), 3)
    monkeypatch.setattr(end_users, "PAGE_MAX", 2)
    wire = await served.wire(url=served.mount(tenure.Grant()))

    assert [each["sessionId"] for each in await wire.call("pending.list")] == ["a", "b"]


async def test_the_grant_makes_the_session_and_an_end_user_cannot_choose(served):
    making = {"agent": SECRET, "metadata": {"user": "ann"}, "budget": {"usd": 1}}
    url = served.mount(tenure.Grant(allow=["session.create"], **making))
    wire, http = await served.wire(url=url), served.http(None, url)
    wishes = {"agent": "desk", "metadata": {"user": "bob"}, "budget": {"usd": 9}}

    for name, wish in [*wishes.items(), ("sessionBudget", {"usd": 9}), ("priority", 5)]:
        message = {"content": "who", name: wish}
        assert await wire.refusal("session.sendMessage", **S, **message) == "PERMISSION_DENIED"
        assert (
            await http.post("/api/v1/sessions/victim/messages", json=message)
        ).status_code == 403
    for name, wish in wishes.items():
        assert await wire.refusal("session.create", **S, **{name: wish}) == "PERMISSION_DENIED"
    assert await served.runtime.sessions() == []

    await wire.call("session.create", sessionId="a")
    await wire.call("session.steer", sessionId="b", text="hi")
    await http.post("/api/v1/sessions/c/messages", json={"content": "hi"})
    for id in "abc":
        made = await served.runtime.session(id).snapshot()
        assert {name: getattr(made, name) for name in making} == making


async def test_for_staff_the_grant_only_fills_in_what_they_leave_out(served):
    token = served.new_token(metadata="of the token")
    async with tenure.connect(served.url, token=token) as runtime:
        assert await output_of(runtime.session(), "who") == "of the token"
        assert await output_of(runtime.session(metadata="own"), "who") == "own"


async def test_a_method_that_the_grant_names_shows_no_more_than_the_others(served, victim):
    url = served.mount(tenure.Grant(allow=["session.list", "session.fork"]))
    async with tenure.connect(url, token="any") as runtime:
        events = await log(await runtime.session("victim").fork("with mine"))
        listed = await runtime.sessions(after="u")

    assert [each.id for each in listed] == ["victim", "with mine"]
    assert events[-1].payload["output"] == "Done."
    assert SECRET not in repr([listed, events])


async def test_a_user_finds_only_their_own_sessions_and_only_by_what_they_see(served):
    async with tenure.connect(served.mount(tenure.Grant(name="bob")), token="any") as bob:
        await output_of(bob.session("bob's"), "cats")
    url = served.mount(tenure.Grant(name="ann", metadata={"note": SECRET}))
    async with tenure.connect(url, token="any") as ann:
        session = ann.session("ann's")
        await output_of(session, "cats")
        await outcome_of(session, "fail")
        await output_of(session, "escalate")
        await session.update(title="Pets")
        await session.send("delegate")
        await questions(session, 1)

        assert [(each.id, each.title) for each in await ann.sessions()] == [("ann's", "Pets")]
        assert await ann.count_sessions(text="cats") == 1
        assert await ann.sessions(text=SECRET) == []
        assert await served.runtime.count_sessions(text=SECRET) == 1  # The sub-agent's input.
        turns = await session.history()
        assert [turn.text for turn in turns] == ["cats", "fail", "escalate"]
        assert SECRET not in repr(turns)
        for refused in (
            ann.sessions(metadata={"note": SECRET}),
            ann.count_sessions(agent="desk"),
            session.update(metadata={}),
            session.history(calls=True),
        ):
            with pytest.raises(tenure.PermissionDenied):
                await refused
    async with tenure.connect(served.mount(tenure.Grant()), token="any") as anyone:
        with pytest.raises(tenure.PermissionDenied, match="no name"):
            await anyone.sessions()


async def test_a_user_may_rewind_and_is_not_told_the_names_of_effects(served):
    async with tenure.connect(served.url, token=served.new_token(session="s")) as runtime:
        session = runtime.session("s")
        receipt = await session.send("everything")
        await questions(served.runtime.session("s"), 3)
        await session.interrupt()
        await session.result(receipt.input_id)
        with pytest.raises(tenure.Conflict, match=r"ran effects\."):
            await session.rewind(0)
        await session.rewind(0, effects="keep")
        await output_of(session, "hello")
        turns = await session.history()
        assert [turn.number for turn in turns] == [2]
        assert SECRET not in repr([turns, await log(session)])


async def test_a_fault_of_the_host_is_told_without_its_cause(served, monkeypatch):
    def down(*_):
        raise StoreDown(f"The store at {SECRET} is down.")

    user, staff = await served.wire(token=served.new_token(session="victim")), await served.wire()
    monkeypatch.setattr(served.host.system.reader, "snapshot", down)

    assert SECRET in json.dumps(await staff.ask("session.snapshot", **S))
    answer = await user.ask("session.snapshot", **S)
    assert code_of(answer) == "DEPENDENCY_UNAVAILABLE" and SECRET not in json.dumps(answer)

    monkeypatch.setattr(served.host.system.ports.store, "token", down)
    unseen = await served.http("any").get("/api/v1/sessions/victim/events")
    assert unseen.status_code == 503 and SECRET not in unseen.text


@pytest.mark.parametrize(
    "grant",
    [{"allow": "session.close"}, {"allow": ["effect.resolve"]}, {"staff": "no"}, {"budget": 5}],
    ids=str,
)
def test_a_grant_that_makes_no_sense_is_refused(grant):
    with pytest.raises(tenure.InvalidArgument):
        tenure.Grant(**grant)
