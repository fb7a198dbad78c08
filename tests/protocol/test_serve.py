"""`tenure serve` as a process: its standard streams, its signals and its exit status."""

import asyncio
import json
import signal
import socket
import subprocess
from pathlib import Path

import pytest

import tenure
from tests.protocol.hosts import APP, TENURE, environment, sidecar
from tests.protocol.wire import code_of, lines, request
from tests.support.sessions import output
from tests.support.waiting import DEADLINE, eventually

NOISY = """
import ctypes, os, subprocess, sys
print("at import")

async def agent(turn):
    print("from print")
    sys.__stdout__.write("from the first stdout\\n")
    os.write(1, b"from descriptor 1\\n")
    ctypes.CDLL(None).puts(b"from C")
    subprocess.run(["sh", "-c", "echo from a child; cat"], check=True)
    return sys.stdin.read() + os.read(0, 100).decode()
"""

HELLO = request(0, "initialize", protocolVersion="1.0")


def serve_stdio(app, frames, **settings):
    """With files for streams, which cannot be polled as pipes can."""
    Path("in").write_bytes(b"\r\n".join(frames))
    with open("in") as stdin, open("out", "w") as stdout:
        done = subprocess.run(
            [*TENURE, "serve", app, "--stdio"],
            stdin=stdin,
            stdout=stdout,
            stderr=subprocess.PIPE,
            env=environment(**settings),
            timeout=DEADLINE,
            text=True,
        )
    return done, [json.loads(line) for line in Path("out").read_text().splitlines()]


@pytest.fixture
async def child():
    Path("noisy.py").write_text(NOISY)
    started = []

    async def child(app):
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        started.append(
            await asyncio.create_subprocess_exec(*TENURE, "serve", app, "--stdio", **streams)
        )
        wire = lines(started[-1].stdout, started[-1].stdin)
        await wire.initialize()
        return started[-1], wire

    yield child
    for process in started:
        if process.returncode is None:
            process.kill()
        await process.wait()


async def test_stdout_has_frames_only_and_no_request_is_eaten(child):
    process, wire = await child("noisy.py:agent")
    for number in "123":
        await wire.call("session.sendMessage", sessionId="s", content=1, inputId=number)
        waiting = await wire.start("session.result", sessionId="s", inputId=number)
        for _ in range(20):
            await wire.call("session.list")
        assert (await wire.answer(waiting))["result"]["output"] == ""
    rest, noise = await process.communicate(b"")
    assert (process.returncode, rest) == (0, b"")
    for words in "at import", "print", "first stdout", "descriptor 1", "from C", "a child":
        assert words in noise.decode()


def test_at_the_end_of_input_every_call_is_answered_and_then_it_exits():
    frames = [
        b"\xef\xbb\xbf" + HELLO,
        b"nonsense",
        b"x" * 3_000_000,
        request(1, "session.resume", sessionId="s"),
        request(2, "session.sendMessage", sessionId="s", content=50, inputId="m", agent="count"),
        request(3, "session.result", sessionId="s", inputId="m"),
    ]
    done, said = serve_stdio(APP, frames)
    assert done.returncode == 0, done.stderr
    answers = [frame for frame in said if "id" in frame]
    assert [code_of(a) for a in answers if a["id"] is None] == ["INVALID_ARGUMENT"] * 2
    assert (answers[-1]["id"], answers[-1].get("result", {}).get("outcome")) == (3, "succeeded")
    events = [frame["params"] for frame in said if frame.get("method") == "event"]
    assert [event["seq"] for event in events] == list(range(1, len(events) + 1))
    assert "turn.ended" in [event["type"] for event in events]


async def test_it_does_not_stay_to_answer_a_parent_that_has_died(child):
    process, wire = await child(APP)
    await wire.call("session.sendMessage", sessionId="s", content="?", inputId="m", agent="ask")
    await wire.start("session.result", sessionId="s", inputId="m")
    process.stdin.close()
    process._transport.get_pipe_transport(1).close()
    assert await asyncio.wait_for(process.wait(), 25) == 0


def test_a_bad_setting_exits_78_with_nothing_on_stdout():
    done, said = serve_stdio(APP, [HELLO], listen="nowhere")
    assert (done.returncode, said) == (78, [])
    assert "'listen'" in done.stderr


async def test_sigterm_refuses_new_input_and_lets_a_running_effect_finish(home, world):
    async with sidecar(APP, home) as host, tenure.connect(home=home) as runtime:
        session = runtime.session("s", agent="pay")
        await session.send(str(world.folder), input_id="m")
        await world.reached()
        stopping = asyncio.create_task(host.stop())

        async def refused():
            return (await runtime.session().send("late")).code == "DEPENDENCY_UNAVAILABLE"

        await eventually(refused)
        world.open()
        assert await stopping == 0
        assert not (home / "endpoint.json").exists()
        await host.start()
        assert (await output(session, "m"), world.lines()) == ("paid", ["charged"])
        assert host.token not in host.log.read_text()


@pytest.mark.parametrize(("command", "status"), [("serve", 0), ("run", 128 + signal.SIGTERM)])
def test_sigterm_calls_off_a_start_that_is_still_waiting(home, command, status):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(DEADLINE)
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        variables = environment(home=home, required_endpoints=url, probe_timeout=10 * DEADLINE)
        pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen([*TENURE, command, APP], env=variables, **pipes) as process:
            try:
                with silent.accept()[0]:
                    process.terminate()
                    assert process.wait(DEADLINE) == status
            finally:
                process.kill()
            assert b"Traceback" not in process.stderr.read()


async def test_a_socket_file_that_a_crash_left_does_not_block_the_next_start(home, short_folder):
    async with sidecar(APP, home, socket=short_folder / "s") as host:
        await host.crash_and_restart()
        async with tenure.connect(f"unix:{short_folder / 's'}") as runtime:
            assert await runtime.sessions() == []
