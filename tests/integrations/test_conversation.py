"""Marks, failures, outages and long histories, as every framework gets them."""

import asyncio
import time
from email.utils import formatdate
from types import SimpleNamespace

import httpx2
import openai
import pytest

import tenure
from tenure.integrations import current_turn, outages
from tenure.integrations.content import content_of
from tenure.integrations.conversation import recording
from tenure.integrations.failures import Failed, ServerError
from tenure.integrations.options import Hints, Options, check_keywords
from tenure.testing import throwaway
from tenure.values.retry_after import retry_after
from tests.integrations.differential import Agents, Case, World, compare, see_through
from tests.integrations.plain import ask, durable, use
from tests.support.sessions import outcome_of, output_of, payloads, question, reaches

REQUEST = httpx2.Request("POST", "http://127.0.0.1/")
TOO_LONG = "This model's maximum context length is 100 tokens."


def refusal(status, message="No.", **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    response = httpx2.Response(status, headers=headers, request=REQUEST)
    return openai.APIStatusError(message, response=response, body=None)


def replies(*answers):
    left = list(answers)

    def model(messages):
        model.asked.append(time.monotonic())
        if isinstance(answer := left.pop(0), Exception):
            raise answer
        return answer

    model.asked = []
    return model


# ---- Tools ----


@pytest.mark.parametrize(
    "options, kind",
    [({}, "effect"), ({"trust_hints": True}, "step"), ({"read_only": ["get_*"]}, "step")],
)
async def test_a_hint_counts_only_if_trusted_and_a_mark_may_be_a_pattern(options, kind):
    async def get_order(): ...

    agent = durable(lambda deps: use(get_order, hints=Hints(read_only=True)), **options)
    async with throwaway(agent) as runtime:
        await output_of(session := runtime.session())
        assert [each["kind"] for each in await payloads(session, "item.completed")] == [kind]


def test_what_is_misspelt_is_refused_with_the_nearest_name():
    Options(read_only=["find_*"]).check_tools(["find_order"])
    with pytest.raises(tenure.InvalidArgument, match="Did you mean 'find_order'"):
        Options(idempotent=["find_ordr"]).check_tools(["find_order", "pay"])
    check_keywords(["limit"], lambda agent, limit, **others: None)
    with pytest.raises(tenure.InvalidArgument, match="Did you mean 'read_only'"):
        check_keywords(["readonly"], lambda limit, **others: None)


@pytest.mark.parametrize(
    "bad",
    [{"model_timeout": 0}, {"summarize": True}, {"trust_hints": ["a"]}, {"last_turns": 1.5}],
)
def test_a_bad_option_is_refused_by_name(bad):
    with pytest.raises(tenure.InvalidArgument, match=next(iter(bad))):
        Options(**bad)


def twice(error, ran):
    async def read():
        ran.append(1)
        raise error

    async def run(deps):
        heard = []
        for id in "ab":
            try:
                await use(read, id=id)
            except Failed as failure:
                heard.append([str(failure), failure.value])
            await current_turn().approve("go on")
        return heard

    return durable(run)


async def test_a_repeated_call_that_a_server_refused_is_answered_and_not_run():
    ran = []
    async with throwaway(twice(ServerError("No such file.", [1]), ran), max_waiting=0) as runtime:
        first, second = (await see_through(runtime.session(), "go", World())).output
    assert (ran, first) == ([1], ["No such file.", [1]])
    assert "not run again" in second[0] and "No such file." in second[0]


async def test_a_repeated_call_whose_failure_was_a_value_needs_a_person():
    ran = []
    async with throwaway(twice(Failed("Timed out."), ran)) as runtime:
        with pytest.raises(AssertionError, match="read needs a confirmation"):
            await see_through(runtime.session(), "go", World())
    assert ran == [1]


async def test_a_sub_agent_waits_with_no_slot_and_goes_on_after_a_restart():
    model, mails = replies("Mail them."), []

    async def mail():
        mails.append(1)

    async def delegate():
        await ask(model, tokens=7)
        await use(mail)
        await recording().approve("send", {"to": "ann"})
        return await recording().steering_content()

    async def run(deps):
        return await use(delegate) if current_turn().text == "go" else "Free."

    async with throwaway(durable(run), max_active=1) as runtime:
        session = runtime.session(budget={"tokens": 10})
        await session.send("go", input_id="m")
        asked = await question(session)
        assert await output_of(runtime.session(), "other") == "Free."
        await runtime.restart()
        await session.approve(asked.id, arguments={"to": "bob"})
        assert '{"to":"bob"}' in (await session.result("m")).output
        assert (await session.snapshot()).budget == {"tokens": 3}
    assert (len(model.asked), mails) == (1, [1])


# ---- Models ----


@pytest.mark.parametrize(
    "error, is_outage, is_too_long",
    [
        (refusal(429, "Rate limit: request too large for this minute."), True, False),
        (refusal(400), False, False),
        (refusal(400, TOO_LONG), False, True),
        (refusal(400, "prompt is too long: 210000 tokens > 200000 maximum"), False, True),
        (refusal(413), False, True),
        (openai.APIConnectionError(request=REQUEST), True, False),
        (httpx2.RemoteProtocolError("peer closed connection"), True, False),
        (openai.APIError("Oops", REQUEST, body={"type": "server_error"}), True, False),
        (openai.APIError("Bad", REQUEST, body={"type": "invalid_request_error"}), False, False),
        (ValueError("A bug."), False, False),
    ],
)
def test_an_error_is_known_also_when_a_framework_has_wrapped_it(error, is_outage, is_too_long):
    wrapped = RuntimeError()
    wrapped.__cause__ = error
    assert (outages.is_outage(wrapped), outages.is_too_long(wrapped)) == (is_outage, is_too_long)


def test_retry_after_is_read_in_each_of_its_forms():
    in_a_minute = formatdate(time.time() + 60, usegmt=True)
    assert 30 < retry_after(refusal(429, retry_after=in_a_minute)) <= 60
    assert retry_after(refusal(429, retry_after_ms="1500", retry_after="2")) == 1.5
    assert [retry_after(refusal(429, retry_after=v)) for v in ("nan", "x", "-1")] == [0] * 3


async def test_the_next_try_waits_as_it_was_told_and_a_long_wait_pauses():
    model = replies(refusal(429, retry_after="0.6"), refusal(429, retry_after="3600"), "Hi.")
    async with throwaway(durable(lambda deps: ask(model))) as runtime:
        await (session := runtime.session()).send("go")
        await reaches(session, "PAUSED")
        assert "3600 s" in (await session.snapshot()).waiting_for
    first, second = model.asked
    assert second - first >= 0.6


async def test_a_silent_model_is_down_but_a_slow_stream_is_not(monkeypatch):
    tries, clock = [], SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(outages, "time", clock)  # Only the model makes time pass.

    async def model(messages):
        tries.append(1)
        if len(tries) == 1:
            clock.now += 0.6
            await asyncio.Event().wait()
        for _ in range(30):
            outages.alive()
            clock.now += 0.4
            await asyncio.sleep(0.02)
        return "Hi."

    async with throwaway(durable(lambda deps: ask(model), model_timeout=0.5)) as runtime:
        assert await output_of(runtime.session()) == "Hi."
    assert len(tries) == 2


async def test_a_call_with_a_hosted_tool_is_tried_again_only_if_it_was_turned_down():
    model = replies(refusal(429), outages.BrokenStream("It broke off."), "Paid.")
    async with throwaway(durable(lambda deps: ask(model, hosted=["bank"]))) as runtime:
        await (session := runtime.session()).send("go", input_id="m")
        asked = await question(session)
        assert (asked.kind, asked.preview, len(model.asked)) == ("confirmation", [["bank"]], 2)
        await session.resolve(asked.id, "retry")
        assert (await session.result("m")).output == "Paid."


# ---- Long conversations ----


def with_window(size):
    def model(messages):
        model.heard = [next(iter(message.values())) for message in messages]
        if sum(map(len, model.heard)) > size:
            model.refusals += 1
            raise refusal(400, TOO_LONG)
        return "ok"

    model.refusals = 0
    return model


async def chat(agent, *texts, **settings):
    async with throwaway(agent, **settings) as runtime:
        session = runtime.session()
        return [(await see_through(session, text, World())).outcome for text in texts]


async def test_the_oldest_turns_are_left_out_once_for_all_later_turns_and_replays():
    model = with_window(450)

    async def run(deps):
        await ask(model)
        await current_turn().approve("go on")

    outcomes = await chat(durable(run), *(letter * 100 for letter in "abcdef"), max_waiting=0)
    assert (set(outcomes), model.refusals) == ({"succeeded"}, 1)
    assert [text[0] for text in model.heard] == [*"codoeof"]


async def test_an_input_that_is_too_long_by_itself_costs_no_earlier_turn():
    model = with_window(100)
    outcomes = await chat(durable(lambda deps: ask(model)), "a", "b", "x" * 200, "c")
    assert outcomes == ["succeeded", "succeeded", "failed", "succeeded"]
    assert model.heard == ["a", "ok", "b", "ok", "c"]


async def test_max_history_tokens_keeps_the_latest_whole_turns():
    model = with_window(10_000)
    await chat(durable(lambda deps: ask(model), max_history_tokens=250), *(c * 400 for c in "abcd"))
    assert [text[0] for text in model.heard] == [*"bocod"]


async def test_a_summary_stands_in_for_the_oldest_turns_and_its_tokens_are_charged():
    model, read = with_window(10_000), []

    def summariser(text):
        if len(text) > 1000:
            raise refusal(400, TOO_LONG)
        read.append(text)
        return f"summary {len(read)}"

    async def summarize(text):
        return await ask(lambda messages: summariser(text), tokens=1)

    async def run(deps):
        await ask(model)
        await current_turn().approve("go on")

    agent = durable(run, max_history_tokens=400, summarize=summarize)
    async with throwaway(agent, max_waiting=0) as runtime:
        session = runtime.session(budget={"tokens": 10})
        for letter in "abcde":
            await see_through(session, letter * 600, World())
        assert (await session.snapshot()).budget == {"tokens": 8}
    assert read[0].startswith("User: aaa") and "summary 1" in read[1] and "bbb" in read[1]
    assert model.heard[0].endswith("summary 2")
    assert [text[0] for text in model.heard[1:]] == [*"codoe"]


# ---- Files ----


def test_a_file_is_its_own_json_form():
    file = tenure.File(b"\xff", "image/png", "a.png")
    assert file == {"type": "file", "media_type": "image/png", "data": "/w==", "name": "a.png"}
    url = {"type": "file", "url": "https://files.example/a.pdf?v=1"}
    text, sent, linked = content_of([[{"type": "text", "text": "Look."}, dict(file)], url])
    assert (text, sent.data, linked.media_type) == ("Look.", b"\xff", "application/pdf")
    assert content_of([{"type": "file", "path": "a"}]) == '{"type": "file", "path": "a"}'


@pytest.mark.parametrize(
    "part, problem",
    [
        ({"type": "file", "url": "s3://bucket/a.png"}, "http or https"),
        ({"type": "file", "url": "file:///a.png"}, "http or https"),
        ({"type": "image", "source": {"type": "url", "value": "gs://b/a.png"}}, "http or https"),
        ({"type": "file", "data": "not base64", "media_type": "image/png"}, "not base64"),
        ({"type": "file", "data": "AAAA"}, "needs a media type"),
        ({"type": "image_url", "image_url": {"url": "https://a.example/"}}, "Send a tenure.File"),
    ],
)
async def test_a_bad_file_fails_its_own_turn_before_any_request(part, problem):
    model = replies("Hi.")
    async with throwaway(durable(lambda deps: ask(model))) as runtime:
        assert problem in (await outcome_of(session := runtime.session(), ["Look.", part])).error
        assert await output_of(session) == "Hi."


# ---- The harness ----


async def test_the_harness_sees_work_that_only_a_replay_repeats():
    def build(world):
        async def run(_):
            world.ran("unrecorded")
            await use(print)

        return Agents(run, lambda: durable(run))

    with pytest.raises(AssertionError, match="with replays, the runs differ"):
        await compare(Case("None", build))
