"""Signals over HTTP, and what an end user may send, see and answer."""

import asyncio

import pytest

import tenure
import tenure.sync
from tenure.api.end_users import EndUserService
from tenure.api.service import Caller
from tenure.testing import throwaway
from tests.support.sessions import log, output, payloads, questions


async def test_a_webhook_posts_its_body_and_its_key_counts_once(served):
    http, path = served.http(served.token), "/api/v1/sessions/a/b/signals/order.paid"
    key = {"Idempotency-Key": "evt"}
    posts = [{"json": {"usd": 5}}, {"json": {"usd": 5}}, {"json": 6}, {"content": b"usd=5"}]
    statuses = [(await http.post(path, headers=key, **body)).status_code for body in posts]
    assert [*statuses, (await http.post(path)).status_code] == [202, 202, 409, 400, 202]
    stored = await payloads(served.runtime.session("a/b"), "session.signal.admitted")
    assert [(s["name"], s["value"]) for s in stored] == [
        ("order.paid", {"usd": 5}),
        ("order.paid", None),
    ]
    assert (
        "no agent 'nobody'" in (await http.post("/api/v1/sessions/c/signals/n?agent=nobody")).text
    )


async def test_an_end_user_sends_only_the_signals_that_the_grant_names(served):
    token = served.new_token(session="s", allow=["signal:typing"])
    posts = [("s", "typing"), ("s", "paid"), ("other", "typing")]
    http = served.http(token)
    answers = [await http.post(f"/api/v1/sessions/{id}/signals/{name}") for id, name in posts]
    assert [each.status_code for each in answers] == [202, 403, 403]
    async with tenure.connect(served.url, token=token) as user:
        with pytest.raises(tenure.PermissionDenied, match="signal:paid"):
            await user.session("s").signal("paid")
        assert (await user.session("s").snapshot()).unread_signals == {}
    assert (await served.runtime.session("s").snapshot()).unread_signals == {"typing": 1}
    with pytest.raises(tenure.InvalidArgument, match="signal:NAME"):
        tenure.Grant(allow=["session.signal"])


def test_the_blocking_api_signals_and_answers(tmp_path):
    async def agent(turn):
        return [await turn.receive("paid"), await turn.ask("Tip?", type=int)]

    with tenure.sync.open(agent, home=tmp_path / "home") as runtime:
        session = runtime.session()
        session.signal("paid", 5)
        receipt = session.send("go")
        asked = next(e for e in session.events(follow=True) if e.type == "question.asked")
        session.answer(asked.payload["id"], 1)
        assert session.result(receipt.input_id).output == [5, 1]


async def test_an_end_user_sees_and_answers_only_their_own_question():
    async def agent(turn):
        margin = turn.ask("The margin?", type=int, to="staff")
        return await asyncio.gather(margin, turn.ask("Your age?", type=int))

    async with throwaway(agent) as runtime:
        session = runtime.session("s")
        await session.send("go", input_id="m")
        for_staff, own = sorted(await questions(session, 2), key=lambda each: each.to)
        service = runtime._current.host.runtime(Caller(name="ann", staff=False)).service
        user = tenure.Runtime(EndUserService(service, "ann")).session("s")
        assert (await user.snapshot()).pending == [own]
        assert "margin" not in repr(await log(user)) and "age" in repr(await log(user))
        for value in "a misfit", 1:
            with pytest.raises(tenure.NotFound):
                await user.answer(for_staff.id, value)
        await user.answer(own.id, 36)
        await session.answer(for_staff.id, 5)
        assert await output(session, "m") == [5, 36]
