"""What holds for an agent of any framework."""

import asyncio
import json
import re
import time
from collections import Counter
from contextlib import aclosing

import pytest

import tenure
from tenure.host.settings import Settings
from tenure.host.storage import maintenance
from tenure.integrations import current_turn
from tenure.integrations.chat import Chat
from tenure.integrations.summaries import GONE
from tenure.integrations.transcript import NOT_STARTED, TOO_LONG, UNKNOWN
from tenure.testing import crash_at_every_call, throwaway
from tests.integrations.differential import World, see_through
from tests.integrations.frameworks import FRAMEWORKS
from tests.integrations.model_server import BREAK, ERROR, HANG, STOP, text_of
from tests.support.sessions import logged, outcome_of, question, questions, reaches
from tests.support.waiting import eventually

IMPATIENT = {"cancel_timeout": 0.05, "shutdown_timeout": 0.05}


@pytest.fixture(params=FRAMEWORKS)
def build(request, model):
    return lambda *tools, **options: request.param(model.url, tools, **options)


@pytest.fixture
def ran():
    return []


@pytest.fixture
def pay(ran):
    async def pay(to: str) -> str:
        """Pays someone."""
        ran.append(to)
        if to == "slow":
            await asyncio.Event().wait()
        return f"paid {to}"

    return pay


def calling(*calls):
    """A model that answers "go" with these calls, and anything else with text."""
    return lambda messages: list(calls) if text_of(messages[-1]) == "go" else "All done."


def results(model):
    return [text for role, text in model.heard() if role == "tool"]


async def stored(session):
    """The log's payloads, but for the starts of steps, which only a slow step has."""
    events = [event async for event in session.events()]
    return json.dumps(
        [e.payload for e in events if (e.type, e.payload.get("kind")) != ("item.started", "step")]
    )


@pytest.mark.timeout(900)
async def test_a_crash_at_any_call_repeats_no_effect_and_no_finished_model_call(build, model, ran):
    def find(order: int) -> str:
        """Finds an order."""
        return f"order {order}"

    async def mail(to: str) -> str:
        """Mails someone."""
        ran.append(to)
        return "sent"

    async def refund(order: int) -> str:
        """Refunds an order."""
        ran.append("refund")
        return "refunded"

    calls = [("find", {"order": 7}), ("mail", {"to": "a"}), ("refund", {"order": 7})]
    replies = [["Looking.", *calls], "Refunded."]
    model.script = lambda messages: replies[_round(messages)]

    def reset():
        ran.clear()
        model.requests.clear()

    def check(trial):
        assert Counter(ran) == {"a": 1, "refund": 1}
        assert trial.result.output == "Refunded."
        assert sum(event.type == "approval.requested" for event in trial.events) == 1
        again = len(model.requests) - len(replies)
        assert again <= ("model" in str(trial.crash) and "before" in str(trial.crash)), trial.crash

    agent = build(find, mail, refund, ask=["refund"], read_only=["find"])
    trials = await crash_at_every_call(agent, "go", reset=reset, check=check)
    assert len(trials) > 20


def _round(messages):
    return sum(bool(message.get("tool_calls")) for message in messages)


async def test_the_model_hears_earlier_turns_after_a_restart_and_in_a_fork(build, model, pay):
    model.script = calling(("pay", {"to": "ann"}))
    async with throwaway(build(pay)) as runtime:
        session = runtime.session("s")
        assert (await outcome_of(session, "go")).output == "All done."
        await runtime.crash()
        fork = await session.fork()
        await outcome_of(session, "thanks")
        own = model.heard()
        await session.delete()
        await outcome_of(fork, "thanks")
    before = [("user", "go"), ("assistant", ["pay"]), ("tool", "paid ann")]
    assert own == model.heard() == [*before, ("assistant", "All done."), ("user", "thanks")]


async def test_each_text_is_stored_once_and_storage_grows_linearly(build, model, home):
    def read(page: int) -> str:
        """Reads a page."""
        return f"page {page} " + "x" * 200

    def script(messages):
        page = _round(messages)
        if messages[-1]["role"] == "user":
            return [f"thought {page} " + "x" * 200, ("read", {"page": page})]
        return "Read."

    model.script, sizes = script, [0]
    async with tenure.open(build(read), home=home) as runtime:
        session = runtime.session()
        for number in range(6):
            await outcome_of(session, f"question {number} " + "x" * 200)
            sizes.append(len(log := await stored(session)))
    assert [log.count(f"{kind} 3 ") for kind in ("question", "thought", "page")] == [1, 1, 1]
    assert sizes[6] - sizes[5] < 1.05 * (sizes[2] - sizes[1])


async def test_tokens_stream_and_are_said_again_after_a_crash(build, model, pay):
    model.script = calling("One moment.", ("pay", {"to": "ann"}))
    async with throwaway(build(pay, ask=["pay"])) as runtime:
        session = runtime.session()
        await session.send("go", input_id="m")
        asked = await question(session)
        assert (asked.name, asked.preview) == ("pay", {"to": "ann"})
        await runtime.crash()

        async def listen():
            return [delta async for delta in session.stream("m")]

        deltas, _ = await asyncio.gather(listen(), session.approve(asked.id))
    assert "".join(deltas) == "One moment.\n\nAll done."
    assert deltas[-2:] == ["All", " done."]


async def test_a_denied_tool_does_not_run_and_the_model_hears_why(build, model, pay, ran, home):
    model.script = calling(("pay", {"to": "ann"}), ("pay", {"to": "bob"}))
    async with tenure.open(build(pay, ask=["pay"]), home=home, idle_timeout=0.01) as runtime:
        session = runtime.session()
        await session.send("go", input_id="m")
        ann, bob = sorted(await questions(session, 2), key=lambda asked: asked.preview["to"])
        await session.deny(ann.id, reason="Not Ann.")
        await session.approve(bob.id)
        assert (await session.result("m")).output == "All done."
    assert ran == ["bob"]
    assert ["Not Ann." in text for text in results(model) if text != "paid bob"] == [True]


@pytest.mark.parametrize("crash", [False, True])
async def test_after_an_interrupt_the_model_hears_done_unknown_and_not_started(
    build, model, pay, ran, crash
):
    model.script = calling(*(("pay", {"to": to}) for to in ("ann", "slow", "bob")))
    async with throwaway(build(pay, one_at_a_time=True), **IMPATIENT) as runtime:
        session = runtime.session()
        await session.send("go")
        await eventually(lambda: "slow" in ran)
        if crash:
            await runtime.crash()
            await question(session)
        assert (await outcome_of(session, "stop", policy="interrupt")).output == "All done."
        heard = model.heard()
        await outcome_of(session, "and now?")
    assert ran == ["ann", "slow"]
    assert heard[:2] == [("user", "go"), ("assistant", ["pay"] * 3)]
    outcomes = [("tool", "paid ann"), ("tool", UNKNOWN), ("tool", NOT_STARTED)]
    assert heard[2:] == [*outcomes, ("user", "stop")]
    assert model.heard()[: len(heard)] == heard


async def test_an_answer_that_is_interrupted_keeps_what_was_said(build, model, pay, home):
    replies = [["One moment.", ("pay", {"to": "ann"})], ["Once upon a", HANG], "Stopped.", "Yes."]
    model.script = lambda messages: replies.pop(0)
    async with tenure.open(build(pay), home=home) as runtime:
        session, text = runtime.session(), ""
        await session.send("go", input_id="m")
        async with aclosing(session.stream("m")) as deltas:
            while not text.endswith("upon a"):
                text += await anext(deltas)
        await outcome_of(session, "stop", policy="interrupt")
        heard = model.heard()
        assert (await Chat.of(session)).exchanges["m"].reply == "One moment.\n\nOnce upon a"
        await outcome_of(await session.fork(), "still there?")
    assert heard[2:] == [("tool", "paid ann"), ("assistant", "Once upon a"), ("user", "stop")]
    assert model.heard()[:-2] == heard


async def test_a_result_that_the_model_refuses_fails_its_own_turn_only(build, model, pay, home):
    def dump() -> str:
        """Dumps everything."""
        return "x" * 20_000

    script = calling(("pay", {"to": "ann"}), ("dump", {}))
    model.script = lambda messages: 400 if len(json.dumps(messages)) > 20_000 else script(messages)
    async with tenure.open(build(pay, dump), home=home) as runtime:
        session = runtime.session()
        assert (await outcome_of(session, "go")).outcome == "failed"
        assert (await outcome_of(session, "well?")).output == "All done."
    assert results(model) == ["paid ann", TOO_LONG]


async def test_a_person_settles_a_tool_that_a_crash_cut_off(build, model, pay, ran):
    model.script = calling(("pay", {"to": "slow"}))
    async with throwaway(build(pay), **IMPATIENT) as runtime:
        session = runtime.session()
        await session.send("go", input_id="m")
        await eventually(lambda: ran)
        await runtime.crash()
        asked = await question(session)
        assert (asked.kind, asked.name, asked.preview) == ("confirmation", "pay", [{"to": "slow"}])
        await session.resolve(asked.id, "done", "paid by hand")
        assert (await session.result("m")).output == "All done."
    assert (ran, results(model)) == (["slow"], ["paid by hand"])


@pytest.mark.parametrize("mark", ["read_only", "idempotent"])
async def test_a_marked_tool_runs_again_after_a_crash(build, model, ran, mark):
    async def look() -> str:
        """Looks."""
        ran.append(current_turn().session_id)
        if len(ran) == 1:
            await asyncio.Event().wait()
        return "seen"

    model.script = calling(("look", {}))
    async with throwaway(build(look, **{mark: ["look"]}), **IMPATIENT) as runtime:
        session = runtime.session("s")
        await session.send("go", input_id="m")
        await eventually(lambda: ran)
        await runtime.crash()
        assert (await session.result("m")).output == "All done."
    assert ran == ["s", "s"]


async def test_a_tool_that_cannot_tell_waits_for_a_person(build, model, home):
    def wire() -> str:
        """Wires money."""
        raise tenure.Uncertain("The line dropped.")

    model.script = calling(("wire", {}))
    async with tenure.open(build(wire), home=home) as runtime:
        await (session := runtime.session()).send("go")
        assert "The line dropped" in (await question(session)).reason
    assert len(model.requests) == 1


@pytest.mark.parametrize("ending", [BREAK, STOP], ids=["broken", "stopped"])
async def test_a_call_whose_arguments_break_off_never_runs(build, model, pay, ran, home, ending):
    model.script = calling(("pay", {"to": "annabel"}), ending)
    async with tenure.open(build(pay, retries=0), home=home) as runtime:
        session = runtime.session()
        await session.send("go")
        # The framework either tells the model of the bad call, or the model counts as down.
        _, then = await logged(session, "session.runner.state.changed", times=2)
        await session.send("again", input_id="m", policy="interrupt")
        if then["to"] == "PAUSED":
            await session.resume()
        assert (await session.result("m")).output == "All done."
    assert ran == []
    halves = [role for role, text in model.heard() if role == "tool" or text == ["pay"]]
    assert halves == ([] if then["to"] == "PAUSED" else ["assistant", "tool"])


async def test_steering_arrives_before_the_next_model_call_and_stays(build, model, home):
    working, release = asyncio.Event(), asyncio.Event()

    async def work() -> str:
        """Works."""
        working.set()
        await release.wait()
        return "worked"

    model.script = calling(("work", {}))
    async with tenure.open(build(work), home=home) as runtime:
        session = runtime.session()
        await session.send("go")
        await working.wait()
        steer = await session.steer("in French")
        release.set()
        assert (await session.result(steer.input_id)).output == "All done."
        heard = model.heard()
        await outcome_of(session, "more")
    assert heard[2:] == [("tool", "worked"), ("user", "in French")]
    assert model.heard() == [*heard, ("assistant", "All done."), ("user", "more")]


async def test_a_model_that_stays_down_pauses_the_session_until_it_is_resumed(build, model, home):
    model.script = lambda messages: 503
    async with tenure.open(build(retries=1), home=home) as runtime:
        session = runtime.session()
        await session.send("hi", input_id="m")
        await reaches(session, "PAUSED")
        assert "503" in (await session.snapshot()).waiting_for
        assert len(model.requests) == 2
        model.script = lambda messages: "Back."
        await session.resume()
        assert (await session.result("m")).output == "Back."


async def test_a_refused_input_fails_its_own_turn_only_and_can_be_retried(build, model, home):
    model.script = lambda messages: 400 if "bad" in json.dumps(messages) else "Fine."
    async with tenure.open(build(), home=home) as runtime:
        session = runtime.session()
        assert (await outcome_of(session, "bad")).outcome == "failed"
        assert len(model.requests) == 1
        assert (await outcome_of(session, "good")).output == "Fine."
        await outcome_of(session, "bad")
        model.script = lambda messages: "Fine."
        assert (await session.result((await session.retry()).input_id)).output == "Fine."
        await outcome_of(session, "last")
    assert [text for role, text in model.heard() if role == "user"] == ["good", "bad", "last"]


async def test_tokens_are_charged_to_the_budget(build, model, pay, ran, home):
    model.script = calling(("pay", {"to": "ann"}))
    async with tenure.open(build(pay), home=home) as runtime:
        session = runtime.session(budget={"tokens": 5})
        await session.send("go", input_id="m")
        await reaches(session, "PAUSED")
        assert ran == []
        await session.top_up(tokens=20)
        assert (await session.result("m")).output == "All done."
        assert (await session.snapshot()).budget == {"tokens": 5}


async def test_last_turns_bounds_what_the_model_hears(build, model, home):
    async with tenure.open(build(last_turns=1), home=home) as runtime:
        session = runtime.session()
        for text in "abcd":
            await outcome_of(session, text)
    assert model.heard() == [("user", "c"), ("assistant", "Hello there."), ("user", "d")]


async def test_the_model_is_told_of_pruned_turns_that_it_would_have_heard(build, model, home):
    async def heard(text, **options):
        async with tenure.open(build(**options), home=home) as runtime:
            await outcome_of(runtime.session("s"), text)
        assert text_of(model.requests[-1][0]) == "Be brief."
        return "|".join(text for role, text in model.heard() if role == "user")

    await heard("one")
    assert await heard("two") == "one|two"
    maintenance.prune(Settings(home=home), 0, False, lambda done, total: None)
    assert await heard("three") == f"{GONE}|three"
    assert await heard("four") == f"{GONE}|three|four"
    assert await heard("five", last_turns=2) == "three|four|five"


async def test_history_is_valid_when_an_interrupted_turn_falls_out_of_it(build, model, pay, home):
    model.script = calling(("pay", {"to": "ann"}), ("pay", {"to": "bob"}))
    async with tenure.open(build(pay, ask=["pay"], last_turns=1), home=home) as runtime:
        session = runtime.session()
        await session.send("go")
        await questions(session, 2)
        await outcome_of(session, "stop", policy="interrupt")
        assert (await outcome_of(session, "next")).output == "All done."
    assert model.heard() == [("user", "stop"), ("assistant", "All done."), ("user", "next")]


@pytest.mark.parametrize("to", ["bob", "slow"], ids=["finished", "stopped"])
async def test_the_model_hears_of_an_edited_approval(build, model, pay, ran, to):
    model.script = calling(("pay", {"to": "ann"}))
    async with throwaway(build(pay, ask=["pay"]), **IMPATIENT) as runtime:
        session = runtime.session()
        await session.send("go")
        await session.approve((await question(session)).id, arguments={"to": to})
        await eventually(lambda: ran)
        await outcome_of(session, "and?", policy="interrupt" if to == "slow" else None)
    assert ran == [to] and f'{{"to":"{to}"}}' in repr(model.heard()).replace(" ", "")


async def test_only_a_whole_answer_counts_and_retry_after_is_honoured(build, model, monkeypatch):
    monkeypatch.setattr("tenure.turn.calls.steps._FIRST_DELAY", 0.001)
    replies = [["No fee", STOP], ["No fee", ERROR], ["No fee", HANG]]
    replies += [(429, "Slow down.", {"Retry-After": "0.3"})]
    asked = []

    def script(messages):
        asked.append(time.monotonic())
        return replies.pop(0) if replies else "A fee of 5."

    model.script = script
    async with throwaway(build(model_timeout=1, retries=20)) as runtime:
        assert (await outcome_of(runtime.session())).output == "A fee of 5."
    assert asked[4] - asked[3] >= 0.3


async def test_files_reach_the_model_in_later_turns_too_and_are_stored_once(build, model):
    photo = tenure.File(b"\xfb\xff" * 100, "image/png")
    linked = tenure.File("https://files.example/a.png")
    async with throwaway(build()) as runtime:
        session = runtime.session()
        for content in (["Look.", photo, linked], "And?"):
            assert (await outcome_of(session, content)).output == "Hello there."
        log = await stored(session)
    for request in model.requests:
        parts = next(each["content"] for each in request if each["role"] == "user")
        sent = [part.get("text") or part["image_url"]["url"] for part in parts]
        assert sent == ["Look.", photo.data_url, linked.url]
    assert log.count(photo.base64) + log.count(photo.base64.translate({43: "-", 47: "_"})) == 1


async def test_a_conversation_that_outgrows_the_model_goes_on_with_a_summary(build, model, pay):
    def script(messages):
        if sum(len(text_of(each)) for each in messages) > 1000:
            return 400, "This model's maximum context length is 250 tokens.", {}
        return [("pay", {"to": "ann"})] if text_of(messages[-1]).startswith("c") else "ok"

    model.script = script
    agent = build(pay, ask=["pay"], summarize=lambda text: f"They wrote {text.count('a' * 400)} a.")
    async with throwaway(agent, max_waiting=0) as runtime:
        session = runtime.session()
        for text in ("a" * 400, "b" * 300, "c" * 400, "d"):
            assert (await see_through(session, text, World())).output == "ok"
    assert len(model.requests) == 6
    for request in (3, 4, 5):
        assert text_of(model.requests[request][0]) == "Be brief."
        heard = "".join(text for role, text in model.heard(request) if role == "user")
        assert "They wrote 1 a." in heard and "aa" not in heard and "b" * 300 + "c" in heard


async def test_a_turn_that_overflows_the_model_costs_no_earlier_turn(build, model):
    def read(page: int) -> str:
        """Reads a page."""
        return str(page) * 3000

    def script(messages):
        if sum(len(text_of(each)) for each in messages) > 8000:
            return 400, "This model's maximum context length is 2000 tokens.", {}
        pages = sum(each["role"] == "tool" for each in messages)
        asked = [text_of(each) for each in messages if each["role"] == "user"][-1]
        return [("read", {"page": pages})] if asked == "research" else "ok"

    model.script = script
    async with throwaway(build(read)) as runtime:
        session = runtime.session()
        outcomes = [
            (await see_through(session, text, World())).outcome
            for text in ("hello", "research", "well?", "and?")
        ]
    assert outcomes == ["succeeded", "failed", "succeeded", "succeeded"]
    heard = model.heard()
    assert ("user", "hello") in heard
    assert ["left out" in text for role, text in heard if role == "tool"] == [True] * 3


def test_a_misspelt_tool_or_keyword_is_refused_at_once(build, pay):
    with pytest.raises(tenure.InvalidArgument, match="Did you mean 'pay'"):
        build(pay, idempotent=["pai"])
    with pytest.raises(tenure.InvalidArgument, match="Did you mean 'read_only'"):
        build(pay, readonly=["pay"])


@pytest.mark.parametrize("keyword", ["input", "starting_agent", "tenant"])
def test_an_unknown_keyword_is_offered_none_that_would_be_refused(build, keyword):
    with pytest.raises(tenure.InvalidArgument, match="takes no keyword") as refusal:
        build(**{keyword: "x"})
    offered = set(re.findall(r"\w+", refusal.value.suggestion))
    assert not offered & {"agent", "graph", "input", "session", "message_history", "usage"}


@pytest.mark.parametrize(
    ("keyword", "value", "message"),
    [("step_nodes", "model", "list of their names"), ("config", dict, "must be a dict")],
)
def test_a_graphs_option_of_the_wrong_kind_is_refused(keyword, value, message):
    from tenure.integrations.langgraph import durable
    from tests.integrations.with_langgraph.graphs import Log
    from tests.integrations.with_langgraph.kit import chain

    with pytest.raises(tenure.InvalidArgument, match=message):
        durable(chain(Log, ("model", lambda _: {})), **{"step_nodes": ["model"], keyword: value})


@pytest.mark.parametrize("framework", FRAMEWORKS)
async def test_an_async_function_may_make_the_deps_or_context(framework, model, ran):
    from agents import RunContextWrapper
    from langchain.tools import ToolRuntime
    from pydantic_ai import RunContext

    kind, keyword = {
        "pydantic_ai": (RunContext, "deps"),
        "openai_agents": (RunContextWrapper, "context"),
        "langgraph": (ToolRuntime[dict], "context"),
    }[framework.__name__]

    def look_up():
        ran.append("looked up")
        return {"name": "Ann"}

    async def customer(turn):
        return await turn.step("customer", look_up)

    async def greet(runtime: kind) -> str:
        """Greets the customer."""
        ran.append(getattr(runtime, keyword)["name"])
        return "greeted"

    model.script = lambda messages: "done" if messages[-1]["role"] == "tool" else [("greet", {})]
    agent = framework(model.url, [greet], ask=["greet"], **{keyword: customer})
    async with throwaway(agent) as runtime:
        receipt = await (session := runtime.session()).send("go")
        asked = await question(session)
        await runtime.restart()
        await session.approve(asked.id)
        assert (await session.result(receipt.input_id)).output == "done"
    assert ran == ["looked up", "Ann"]


def test_one_name_in_place_of_a_list_is_refused(build):
    with pytest.raises(tenure.InvalidArgument, match="list of their names"):
        build(read_only="find")


async def test_each_try_of_a_model_call_waits_for_its_limit(build, model, pay):
    model.script = calling(("pay", {"to": "ada"}))
    async with throwaway(build(pay, limit="model"), limits={"model": {"per_minute": 1}}) as runtime:
        session = runtime.session()
        await session.send("go", input_id="m")

        async def waits():
            return "limit 'model'" in (await session.snapshot()).waiting_for

        await eventually(waits)
        assert results(model) == []
        await runtime.advance(60)
        assert (await session.result("m")).output == "All done."


async def test_a_message_that_answers_a_tools_question_is_heard_only_as_its_result(build, model):
    async def ask_name() -> str:
        """Asks the user."""
        return await current_turn().ask("Your name?")

    model.script = calling(("ask_name", {}))
    async with throwaway(build(ask_name), max_waiting=0) as runtime:
        await (session := runtime.session()).send("go")
        await question(session)
        await logged(session, "turn.suspended")
        await outcome_of(session, "Ada", as_answer=True)
        await outcome_of(session, "Thanks")
    assert [text for role, text in model.heard() if role == "user"] == ["go", "Thanks"]
    assert results(model) == ["Ada"]
