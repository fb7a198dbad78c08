"""Any JSON value comes back as it was sent, and anything else is refused at the door."""

import functools

import pytest

import tenure
from tests.contract.cast import agent, echo
from tests.support.sessions import leaves_memory, log, outcome_of, output, output_of, question

pytestmark = pytest.mark.asyncio(loop_scope="session")

SENT = "nul \0, half \ud83d, whole 😀, six \\u0000, lines \n\r\u2028\x85 end"
KEPT = SENT.replace("\ud83d", "\ufffd")


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), 0)


@pytest.mark.parametrize(
    "content",
    [None, "", [0, 1.0, True, -0.0, 1e300, 2**80], {"z": 1, "a": {"snake_case": []}}, nested(128)],
    ids=["null", "empty", "numbers", "keys", "deep"],
)
async def test_any_json_value_comes_back_exactly(start, content, request):
    session, expected = start(echo), repr(content)
    if "typescript" in request.node.name:  # JavaScript has one kind of number.
        expected = expected.replace("1.0", "1").replace("-0.0", "0")
    assert repr(await output_of(session, content)) == expected
    assert expected in repr(await log(session))


@agent
async def says_awkward_things(turn, world):
    def fail():
        raise ValueError(SENT)

    turn.emit(SENT)
    await world.wait()  # A turn that parks before anyone listens drops its text.
    await turn.approve(SENT, preview={SENT: SENT})
    turn.state[SENT] = await turn.effect(SENT, lambda: SENT, key=SENT)
    try:
        await turn.step(SENT, fail)
    except ValueError as error:
        return [turn.session_id[32:], turn.inputs[0], turn.state[SENT], str(error), SENT]


async def test_awkward_text_is_the_same_everywhere(runtime, start, world):
    session = start(says_awkward_things, suffix=SENT)
    receipt = await session.send({SENT: SENT}, input_id=SENT, policy="coalesce", coalesce_key=SENT)
    assert receipt.input_id == KEPT
    deltas = session.stream(SENT)
    assert await anext(deltas) == KEPT
    await deltas.aclose()
    world.open()
    asked = await question(session)
    assert (asked.session_id[32:], asked.name, asked.preview) == (KEPT, KEPT, {KEPT: KEPT})
    await leaves_memory(runtime, session)
    assert asked in await runtime.pending()
    assert session.id in [each.id for each in await runtime.sessions()]
    await session.approve(asked.id, reason=SENT)
    assert await output(session, SENT) == [KEPT, {KEPT: KEPT}, KEPT, KEPT, KEPT]


@agent
async def raises_awkwardly(turn, world):
    raise ValueError(SENT)


async def test_awkward_text_survives_in_a_turns_error(start):
    assert (await outcome_of(start(raises_awkwardly))).error == f"ValueError: {KEPT}"


@pytest.mark.parametrize(
    "content",
    [float("nan"), {"a": [float("inf")]}, b"bytes", object(), {1: 2}, nested(129), nested(5000)],
    ids=["nan", "infinity", "bytes", "object", "number as key", "too deep", "far too deep"],
)
async def test_what_json_cannot_hold_is_refused_at_the_door(start, content):
    session = start(echo)
    with pytest.raises(tenure.InvalidArgument) as refusal:
        await session.send(content)
    assert (refusal.value.code, refusal.value.retryable) == ("INVALID_ARGUMENT", False)
    assert refusal.value.suggestion
    assert await log(session) == []


@pytest.mark.parametrize(
    ("options", "named"),
    [({"policy": "later"}, "queue"), ({"input_id": ""}, "input_id"), ({"input_id": 7}, "input_id")],
    ids=str,
)
async def test_a_bad_option_is_refused_with_the_way_out(start, options, named):
    with pytest.raises(tenure.InvalidArgument, match=named):
        await start(echo).send("hello", **options)


async def test_an_unknown_agent_is_refused_with_those_that_there_are(runtime):
    with pytest.raises(tenure.InvalidArgument, match="echo"):
        await runtime.session(agent="nobody").send("hello")


async def test_a_session_id_has_up_to_256_characters(start):
    assert await output_of(start(echo, suffix="😀" * 224), "hello") == "hello"
    with pytest.raises(tenure.InvalidArgument, match="256"):
        await start(echo, suffix="x" * 225).send("hello")


@agent
async def multiplies(turn, world):
    turn.state["last"] = await turn.step("grow", lambda text: text * 8, turn.text)
    return turn.state["last"]


async def test_large_values_come_back_whole(runtime, start):
    session, text = start(multiplies), "0123456789é" * 20_000
    assert await output_of(session, text, input_id="m") == text * 8
    await leaves_memory(runtime, session)
    assert await output(session, "m") == text * 8
    assert [e.payload["content"] for e in await log(session) if "content" in e.payload] == [text]


@pytest.mark.parametrize(
    "call",
    [
        lambda runtime: runtime.sessions(after=None),
        lambda runtime: runtime.kill(5),
        lambda runtime: runtime.tree(limit=float("nan")),
    ],
    ids=["sessions", "kill", "tree"],
)
async def test_a_bad_argument_to_the_runtime_is_refused_in_every_profile(runtime, call):
    with pytest.raises(tenure.InvalidArgument, match="must be"):
        await call(runtime)


async def test_arguments_that_do_not_fit_a_method_raise_an_error_that_names_it(start):
    with pytest.raises(TypeError, match=r"Session\.interrupt\(\) takes 1 positional"):
        await start(echo).interrupt("why")
    with pytest.raises(TypeError, match=r"Session\.resolve\(\) takes from 3 to 4 positional"):
        await start(echo).resolve("id", "done", 1, "a reason without its keyword")
