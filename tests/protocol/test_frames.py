"""JSON-RPC as a client in any language meets it, at its best and at its worst."""

import asyncio
from random import Random

import pytest
from websockets.exceptions import ConnectionClosed

from tenure.protocol import frames
from tenure.protocol.channel import LineChannel
from tenure.protocol.rate_limit import NotificationPacer
from tenure.protocol.registry import METHODS
from tenure.protocol.server import connection, http
from tests.protocol.wire import code_of, request
from tests.support.sessions import log, output_of, question
from tests.support.waiting import eventually

BAD_FRAMES = {
    b"{not json": -32700,
    b'{"a": NaN}': -32700,
    b"\xff\xfe\x00": -32700,
    b"[" * 100_000: -32700,
    b"1" * 5000: -32700,
    b"[]": -32600,
    b"42": -32600,
    b'{"id": 1, "method": "session.list"}': -32600,
    b'{"jsonrpc": "2.0", "id": {}, "method": "session.list"}': -32600,
    b'{"jsonrpc": "2.0", "id": 1e999, "method": "session.list"}': -32600,
    b'{"jsonrpc": "2.0", "id": 1, "method": "session.list", "params": [1]}': -32602,
    request(1, "session.explode"): -32601,
    request(1, "session.sendMessage", sessionId="s"): -32602,
    request(1, "session.sendMessage", sessionId=7, content=1): -32602,
    request(1, "session.sendMessage", sessionId="s", content=1, input_id="a"): -32602,
    request(1, "session.sendMessage", sessionId="s", content="x" * 3_000_000): -32600,
}


async def test_each_bad_frame_gets_its_error_and_the_connection_goes_on(served, way):
    wire = await served.wire(way)
    for frame, number in BAD_FRAMES.items():
        await wire.send(frame)
        error = (await wire.next())["error"]
        assert error["code"] == number, frame[:80]
        assert error["data"].keys() == {"code", "retryable", "suggestion", "traceId"}
        assert error["data"]["suggestion"]
    assert await wire.call("session.list") == []


async def test_a_websocket_message_too_large_to_hold_closes_that_connection_alone(
    serve, monkeypatch
):
    monkeypatch.setattr(http, "MESSAGE_MAX", 4096)
    served = await serve(frame_max_bytes=1024)
    wire, other = await served.wire(), await served.wire()
    await wire.send(b"x" * 4096)
    assert code_of(await wire.next()) == "INVALID_ARGUMENT"
    await wire.send(b"x" * 4097)
    with pytest.raises(ConnectionClosed, match="1009"):
        await wire.next()
    assert await other.call("session.list") == []


async def test_a_call_before_initialize_is_refused_and_does_nothing(served, way):
    wire = await served.dial(way)
    answer = await wire.ask("session.sendMessage", sessionId="s", content="early")
    assert "initialize" in answer["error"]["data"]["suggestion"]
    await wire.initialize()
    assert await wire.call("session.list") == []
    assert await wire.refusal("initialize", protocolVersion="1.0") == "CONFLICT"


@pytest.mark.parametrize("version", ["2.0", "0.9", "one", ""])
async def test_another_major_version_is_refused_with_the_way_out(served, version):
    answer = await (await served.dial()).ask("initialize", protocolVersion=version)
    assert code_of(answer) == "UNSUPPORTED_CAPABILITY"
    assert "1.x" in answer["error"]["data"]["suggestion"]


async def test_a_client_of_an_older_minor_version_works(served, monkeypatch):
    monkeypatch.setattr(frames, "VERSION", "1.3")
    wire = await served.dial()
    assert (await wire.initialize(protocolVersion="1.0"))["protocolVersion"] == "1.0"
    await wire.call("session.sendMessage", sessionId="s", content="hi", inputId="m")
    assert (await wire.call("session.result", sessionId="s", inputId="m"))["output"] == "hi"


@pytest.mark.parametrize("version", ["1.0", "1.1"])
async def test_a_result_that_was_null_in_version_1_0_stays_so_for_its_clients(served, version):
    """The Python client of that version refuses anything else, after the call has taken effect."""
    wire, session = await served.dial(), served.runtime.session("s", agent="ask")
    await wire.initialize(protocolVersion=version)
    await session.send("hi", input_id="m")
    id = (await question(session)).id
    answered = await wire.call("approval.respond", sessionId="s", id=id, decision="approve")
    assert (await session.result("m")).outcome == "succeeded"
    deleted = await wire.call("session.delete", sessionId="s")
    assert await served.runtime.sessions() == []
    if version == "1.0":
        assert (answered, deleted) == (None, None)
    else:
        assert (answered["verdict"], deleted["sessions"]) == ("approved", 1)


async def test_a_newer_client_is_told_what_both_sides_support(served):
    wire = await served.dial()
    welcome = await wire.initialize(
        protocolVersion="1.9", capabilities={"telepathy": True}, somethingNew=1
    )
    assert (welcome["protocolVersion"], welcome["capabilities"]) == ("1.1", {"batches": False})


async def test_fields_are_camel_case_and_users_keys_are_left_alone(served, way):
    wire, content = await served.wire(way), {"snake_key": ["\0", "😀", "half \ud83d"]}
    receipt = await wire.call("session.sendMessage", sessionId="s", content=content)
    result = await wire.call("session.result", sessionId="s", inputId=receipt["inputId"])
    assert result["output"] == {"snake_key": ["\0", "😀", "half \ufffd"]}
    assert "lastSeq" in await wire.call("session.attach", sessionId="s")


async def test_a_result_far_larger_than_a_frame_may_be_arrives_whole(served, way):
    wire = await served.wire(way)
    await wire.call("session.sendMessage", sessionId="s", content=20**5, inputId="m", agent="grow")
    assert len((await wire.call("session.result", sessionId="s", inputId="m"))["output"]) == 20**5


async def test_a_batch_is_answered_as_one_and_a_notification_not_at_all(served, way):
    wire = await served.wire(way)
    quiet = b'{"jsonrpc": "2.0", "method": "session.create", "params": {"sessionId": "s"}}'
    await wire.send(b"[%b, %b, 5]" % (quiet, request("a", "pending.list")))
    answers = {answer["id"]: code_of(answer) for answer in await wire.next()}
    assert answers == {"a": None, None: "INVALID_ARGUMENT"}
    assert [session["id"] for session in await wire.call("session.list")] == ["s"]


async def test_inputs_sent_without_waiting_are_admitted_in_order(served, way):
    wire = await served.wire(way)
    ids = [await wire.start("session.sendMessage", sessionId="s", content=n) for n in range(30)]
    for id in ids:
        await wire.answer(id)
    events = await log(served.runtime.session("s"))
    admitted = [e.payload["content"] for e in events if e.type == "session.input.admitted"]
    assert admitted == list(range(30))


async def test_a_call_resent_with_its_request_id_acts_once(served):
    wire = await served.wire()
    await wire.call("session.create", sessionId="s", budget={"usd": 1})
    for _ in range(2):
        await wire.call("session.topUp", sessionId="s", amounts={"usd": 5}, requestId="once")
    assert (await wire.call("session.attach", sessionId="s"))["budget"] == {"usd": 6}


async def test_a_subscription_brings_events_deltas_phases_and_approvals(served, world, way):
    wire = await served.wire(way)
    id = (await wire.call("session.resume", sessionId="s", fromSeq=0))["subscription"]
    world.open_all()
    await wire.call("session.sendMessage", sessionId="s", content=str(world.folder), agent="talk")
    asked = await wire.hear("approval.requested", subscription=id, preview={"some_key": 1})
    assert (asked["choices"], asked["expiresAt"]) == (["approve", "deny"], None)
    await wire.call("approval.respond", sessionId="s", id=asked["id"], decision="approve")
    await wire.hear("event", type="turn.ended", sessionId="s", sensitivity="content")
    await wire.hear("agent.phase", name="talking", progress=0.5)
    deltas = [note["params"]["text"] for note in wire.heard if note["method"] == "delta"]
    assert "".join(deltas) == "One 😀 two three."


async def test_resuming_past_the_tail_is_a_conflict_that_names_the_tail(served):
    wire = await served.wire()
    await wire.call("session.create", sessionId="s")
    answer = await wire.ask("session.resume", sessionId="s", fromSeq=99)
    assert code_of(answer) == "CONFLICT"
    assert "seq 1" in answer["error"]["message"]


async def test_an_archived_session_refuses_attach_and_can_still_be_read(served):
    wire = await served.wire()
    for method in "session.create", "session.close", "session.archive":
        await wire.call(method, sessionId="s")
    assert await wire.refusal("session.attach", sessionId="s") == "CONFLICT"
    assert await wire.call("session.events", sessionId="s")


async def test_cancel_ends_a_subscription_and_a_wait_but_no_turn(served):
    wire, feed = await served.wire(), served.host.system.hub
    await wire.call("session.sendMessage", sessionId="s", content="?", inputId="m", agent="ask")
    subscription = (await wire.call("session.resume", sessionId="s"))["subscription"]
    waiting = await wire.start("session.result", sessionId="s", inputId="m")
    await wire.hear("approval.requested")
    for id in subscription, waiting:
        await wire.call("cancel", id=id)
    assert "cancelled" in (await wire.answer(waiting))["error"]["message"]
    await eventually(lambda: not feed.followed())
    assert len(await wire.call("pending.list")) == 1


async def test_a_client_that_vanishes_leaves_nothing_behind(served, way):
    wire = await served.wire(way)
    await wire.call("session.sendMessage", sessionId="s", content="?", inputId="m", agent="ask")
    await wire.start("session.result", sessionId="s", inputId="m")
    await wire.call("session.resume", sessionId="s")
    (wire.writer if way == "unix" else wire.socket).transport.abort()
    await eventually(lambda: not served.host.serving.context.connections, deadline=20)
    await eventually(lambda: not served.host.system.hub.followed())


async def test_a_client_that_stops_reading_holds_up_no_one_and_misses_nothing(served):
    stalled, session = await served.wire("unix"), served.runtime.session("s", agent="grow")
    await stalled.call("session.resume", sessionId="s")
    stalled.writer.transport.pause_reading()
    for _ in range(150):
        await output_of(session, 20_000)
    assert await (await served.wire("unix")).call("session.list")
    stalled.writer.transport.resume_reading()
    last = (await session.snapshot()).last_seq
    while not stalled.heard or stalled.heard[-1]["params"]["seq"] < last:
        stalled.heard.append(await stalled.next())
    assert [note["params"]["seq"] for note in stalled.heard] == list(range(1, last + 1))


async def test_a_crowd_of_listeners_takes_turns_and_leaves_the_loop_free_between():
    pacer, passed, rounds = NotificationPacer(), [], []

    async def listener(number):
        for _ in range(5):
            await pacer.enter()
            passed.append(number)

    crowd = [asyncio.create_task(listener(number)) for number in range(1000)]
    await asyncio.sleep(0)
    for leaving in crowd[500:600]:
        leaving.cancel()
    while not all(task.done() for task in crowd):
        rounds.append(len(passed))
        await asyncio.sleep(0)
        assert len(passed) - rounds[-1] < 150 and len(rounds) < 5000
    assert len(passed) == 900 * 5


async def test_a_crowd_of_subscriptions_all_get_every_event_in_order(served):
    wire = await served.wire("unix")
    ids = [await wire.start("session.resume", sessionId="s") for _ in range(200)]
    await output_of(served.runtime.session("s"))
    seqs = [event.seq for event in await log(served.runtime.session("s"))]
    while len(wire.heard) < len(ids) * len(seqs):
        await wire._take()
    heard = {id: [] for id in ids}
    for note in wire.heard:
        heard[note["params"]["subscription"]].append(note["params"]["seq"])
    assert heard == dict.fromkeys(ids, seqs)


async def test_calls_past_the_limit_of_a_connection_are_refused(served, monkeypatch):
    monkeypatch.setattr(connection, "CALLS_MAX", 3)
    wire = await served.wire()
    codes = [await wire.refusal("session.resume", sessionId="s") for _ in range(4)]
    assert codes == [None, None, None, "RATE_LIMITED"]


@pytest.mark.parametrize("seed", range(20))
async def test_lines_come_out_the_same_however_the_bytes_are_cut(seed):
    random, limit = Random(seed), 50
    sent = [b"x" * random.choice([1, 49, 50, 51, 500]) for _ in range(40)]
    data, reader = b"\n\n".join(sent), asyncio.StreamReader()

    async def feed():
        at = 0
        while at < len(data):
            reader.feed_data(data[at : (at := at + random.randint(1, 120))])
            await asyncio.sleep(0)
        reader.feed_eof()

    feeding, channel = asyncio.create_task(feed()), LineChannel(reader, None, limit)
    for line in sent:
        assert (await channel.receive())[: limit + 1] == line[: limit + 1]
    assert await channel.receive() is None
    await feeding


ODD_VALUES = [
    *(None, True, 0, -1, 1.5, 10**18, 10**400, 1e308, "", "s", "s", "\0", "\ud800", "x" * 300),
    *("done", "approve", "queue", [], [[]], {}, {"usd": 1}, {"\ud800": -1}, {"a": None}),
]


def odd_frame(random):
    method = METHODS[random.choice(sorted(METHODS))]
    names = [name for name in method.names if random.random() < 0.8]
    names += [name for name in ("requestId", "traceparent", "\ud800") if random.random() < 0.05]
    params = {name: random.choice(ODD_VALUES) for name in names}
    if "sessionId" in params and random.random() < 0.8:
        params["sessionId"] = "s"
    id = random.choice(ODD_VALUES) if random.random() < 0.1 else 1
    frame = bytearray(request(id, method.name, **params))
    for _ in range(random.choice([0, 0, 0, 1, 5])):
        at = random.randrange(len(frame))
        frame[at : at + random.randint(0, 3)] = random.randbytes(random.randint(1, 3))
    return bytes(frame)


@pytest.mark.parametrize("seed", range(3))
async def test_fuzzed_frames_break_nothing(served, seed, caplog):
    random, wire = Random(seed), await served.wire("unix")

    async def read():
        while True:
            answer = await wire.next()
            assert code_of(answer) != "INTERNAL_ERROR", caplog.text
            if answer.get("id") == "last":
                return answer

    reading = asyncio.create_task(read())
    for _ in range(2000):
        await wire.send(odd_frame(random))
    await wire.send(request("last", "session.create", sessionId="after"))
    assert (await reading)["result"] == {"sessionId": "after"}
    assert [record.message for record in caplog.records if record.levelname == "ERROR"] == []
    assert await output_of(served.runtime.session("after"), "well") == "well"
