import asyncio
import json
import os
import re
import shlex
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

import tenure
from tenure.cli.blockers import find_blocker
from tenure.cli.run import pipe
from tenure.cli.run.formats import InputLine, TextLines
from tenure.cli.run.line_ids import LineIds
from tenure.cli.run.pipe import WINDOW_LINES, PipeRunner
from tenure.integrations.chat import text_question_in
from tenure.kernel.errors import Conflict
from tests.cli.app import agent
from tests.cli.commands import command, jsonl, outcomes, parsed, reported, run
from tests.support.waiting import DEADLINE, eventually, until

BLOCKED = ("blocked", None)


def test_each_line_of_text_is_a_turn_and_the_session_goes_on_in_the_next_run():
    first, second = run("hello\n\n  \nworld"), run("hello\n")
    assert (first.returncode, first.stdout, first.stderr) == (0, "1: hello\n2: world\n", "")
    assert second.stdout == "3: hello\n"


def test_the_setting_workers_puts_the_agent_in_a_worker():
    done = run("hello\nworld\n", workers=1)
    assert (done.returncode, done.stdout, done.stderr) == (0, "1: hello\n2: world\n", "")
    Path("where.py").write_text("import sys\nagent = lambda turn: sys.argv[0]")
    assert "worker_main" in run("hi", "--session", "s", app="where:agent", workers=1).stdout


def test_more_lines_than_a_queue_holds_are_all_answered_in_order():
    lines = [(f"s{n % 3}", f"line {n}", {"input_id": n}) for n in range(150)]
    done = run(jsonl(*lines), "--jsonl", queue_max=2, max_active=1)
    assert done.returncode == 0, done.stderr
    for s in range(3):
        assert [r for r in parsed(done.stdout) if r["session"] == f"s{s}"] == [
            {
                "session": f"s{s}",
                "input_id": str(n),
                "outcome": "succeeded",
                "output": f"{n // 3 + 1}: line {n}",
            }
            for n in range(s, 150, 3)
        ]


def test_a_rerun_prints_the_results_of_lines_with_ids_and_runs_none_again():
    text = jsonl(("a", "one", {"input_id": "1"}), ("a", "two", {"input_id": "2"}))
    assert run(text, "--jsonl").stdout == run(text, "--jsonl").stdout
    assert reported("show", "a")["turns"] == 2


def test_lines_without_ids_resume_a_killed_run_even_after_another_run(start):
    text = "yes\nyes\nwait\nyes\n"
    process = start()
    process.stdin.write(text)
    assert [process.stdout.readline() for _ in range(2)] == ["1: yes\n", "2: yes\n"]
    until(Path("waiting").exists)
    process.kill()
    process.wait()
    assert run("hello\n", "--session", "other").returncode == 0
    Path("open").touch()
    assert run(text).stdout == "1: yes\n2: yes\nthinking aloud, and done\n3: yes\n"
    assert run("yes\n").stdout == "4: yes\n"


def test_a_run_that_was_stopped_as_its_input_ended_is_resumed_but_not_by_other_input(start):
    process = start()
    process.stdin.write("yes\nno\n")
    assert [process.stdout.readline() for _ in range(2)] == ["1: yes\n", "2: no\n"]
    process.terminate()
    process.stdin.close()
    assert process.wait(DEADLINE) == 128 + signal.SIGTERM

    other = run("yes\nmaybe\n")
    assert other.returncode == 1 and "differs from it by line 2" in other.stderr
    again = run("yes\nno\nmore\n")
    assert again.stdout == "1: yes\n2: no\n3: more\n"
    assert "line 1 was sent before" in again.stderr


def ids_of(text):
    """One character a line, and a space for a bad one. The run is left unfinished."""
    ids = LineIds(Path())
    given = {c: ids.id_for(InputLine(n, 1, "s", c)) for n, c in enumerate(text, 1) if c != " "}
    ids.end_of_input()
    return given


@pytest.mark.parametrize("other", ["axc", "ac", "abxc", "ab c", "ab"])
def test_input_that_only_begins_as_an_unfinished_run_is_refused_until_that_is_forgotten(other):
    first = ids_of("abc")
    with pytest.raises(Conflict) as refusal:
        ids_of(other)
    assert ids_of("abc") == first
    Path(shlex.split(refusal.value.suggestion)[-1]).unlink()
    assert not set(ids_of(other).values()) & set(first.values())


def test_a_run_is_resumed_with_lines_fixed_and_added_and_its_file_torn():
    first = ids_of("a c")
    (file,) = Path("runs").iterdir()
    file.write_bytes(file.read_bytes() + b"0000")
    second = ids_of("abcd")
    assert first.items() < second.items()
    assert ids_of("abcd") == second


BAD_LINES = {
    b'{"session": "a", "content": ': "not JSON",
    b'["a", "b"]': "not a JSON object",
    b'{"session": "a"}': "no content",
    b'{"content": "x"}': "no session",
    b'{"session": "", "content": "x"}': "1 to 256 characters",
    b'{"session": "a", "content": "x", "inputId": "1"}': "no key 'inputId'",
    b'{"session": "a", "content": "x", "policy": "later"}': "no policy 'later'",
    b'{"session": "a", "content": "x", "policy": []}': "no policy []",
    b'{"session": "a", "content": NaN}': "NaN",
    b'{"session": "a", "content": "caf\xe9"}': "not UTF-8",
    b'{"session": "a", "content": %s}' % (b"[" * 200 + b"]" * 200): "nested more than 128",
    b'{"session": "a", "content": %s}' % (b"[" * 99_999 + b"]" * 99_999): "nested too deeply",
    b'{"session": "a", "content": "%s"}' % (b"x" * 2**26): "longer than",
}


def test_bad_lines_are_reported_by_number_and_the_others_run():
    good = b'{"session": "a", "content": "good"}\n'
    done = run(b"".join(bad + b"\n" + good for bad in BAD_LINES), "--jsonl")
    assert done.returncode == 1
    assert [out for _, out in outcomes(done.stdout, "a")] == [
        f"{n + 1}: good" for n in range(len(BAD_LINES))
    ]
    problems = dict(re.findall(r"^tenure: line (\d+): (.*)", done.stderr, re.MULTILINE))
    assert len(problems) == len(BAD_LINES) and "this run has ended" in done.stderr
    for n, cause in enumerate(BAD_LINES.values()):
        assert cause in problems[str(2 * n + 1)]


def test_a_file_saved_on_windows_reads_the_same():
    text = jsonl(("a", "one"), ("a", "two")).replace("\n", "\r\n\r\n").encode("utf-8-sig")
    assert outcomes(run(text, "--jsonl").stdout, "a") == [
        ("succeeded", "1: one"),
        ("succeeded", "2: two"),
    ]
    assert run(b"\xef\xbb\xbfone\r\ntwo\r\n").stdout == "1: one\n2: two\n"


def test_any_text_comes_back_as_it_was_sent_on_one_line():
    text = "same \x00 \x1b[2J \x85 \u2028 é 🙂"
    line = json.dumps({"content": text}, ensure_ascii=False)
    assert outcomes(run(line, "--jsonl", "--session", "s").stdout, "s") == [("succeeded", text)]


def test_agent_code_can_neither_write_into_the_output_nor_eat_the_input():
    done = run("noisy\nnext\n")
    assert done.stdout == "read ''\n1: next\n"
    assert "from print" in done.stderr and "from a child" in done.stderr


def test_a_failed_turn_and_a_reused_id_are_reported_and_later_lines_run():
    ids = ({"input_id": id} for id in "112")
    done = run(jsonl(*zip("aaa", ["fail 7", "other", "on"], ids, strict=True)), "--jsonl")
    failed, rejected, last = parsed(done.stdout)
    assert (failed["outcome"], failed["error"]) == ("failed", "ValueError: no such order 7")
    assert rejected["outcome"] == "rejected" and "other content" in rejected["error"]
    assert (last["output"], done.returncode) == ("1: on", 1)


def test_a_line_with_policy_interrupt_overtakes_the_turn_that_runs():
    done = run(jsonl(("a", "wait"), ("a", "x"), ("a", "now", {"policy": "interrupt"})), "--jsonl")
    ends = [("cancelled", None), ("dropped", None), ("succeeded", "1: now")]
    assert (outcomes(done.stdout, "a"), done.returncode) == (ends, 0)


def test_with_no_terminal_an_approval_is_denied_with_a_hint():
    done = run("ask 7\n")
    assert done.stdout.startswith("refused: No one is there to ask.")
    assert "TENURE_APPROVALS=ask" in done.stderr


def test_an_approval_that_was_already_open_is_never_denied():
    text = jsonl(("a", "ask 7"), ("a", "after"))
    assert outcomes(run(text, "--jsonl", approvals="ask").stdout, "a") == [BLOCKED] * 2
    (question,) = reported("pending")
    assert outcomes(run(text, "--jsonl").stdout, "a") == [BLOCKED] * 2
    command("approve", question["id"])
    done = run(text, "--jsonl")
    assert [output for _, output in outcomes(done.stdout, "a")] == ["refunded 7", "1: after"]


def test_an_uncertain_effect_blocks_its_session_alone_until_the_printed_command_is_run():
    text = jsonl(("a", "one"), ("a", "die 7"), *[("a", "more")] * 40, ("b", "hello"))
    flags = "--jsonl", "--home", "my home"
    assert run(text, *flags).returncode == -signal.SIGKILL

    blocked = run(text, *flags)
    assert blocked.returncode == 1
    assert outcomes(blocked.stdout, "a") == [("succeeded", "1: one"), *[BLOCKED] * 41]
    assert outcomes(blocked.stdout, "b") == [("succeeded", "1: hello")]

    printed = re.search(r"tenure (resolve \w+ done .*)", blocked.stderr)[1]
    command(*shlex.split(printed, comments=True), "--result", '"R-9"')
    done = run(text, *flags)
    assert done.returncode == 0
    more = [f"{n}: more" for n in range(2, 42)]
    assert [output for _, output in outcomes(done.stdout, "a")] == ["1: one", "paid R-9", *more]
    assert Path("ledger").read_text() == "7\n"


def test_a_sub_agents_uncertain_effect_blocks_its_parent_instead_of_hanging():
    done = run("delegate doubt 7\n")
    (question,) = reported("pending")
    assert done.returncode == 1 and f"tenure resolve {question['id']} done" in done.stderr


def test_reading_stops_a_window_ahead_of_the_answers(start):
    line = "x" * 999 + "\n"
    Path("input").write_text("wait\n" + line * 3 * WINDOW_LINES)
    with open("input") as source:
        process = start(stdin=source)

        def lines_read():
            return os.lseek(source.fileno(), 0, os.SEEK_CUR) // len(line)

        until(lambda: Path("waiting").exists() and lines_read() >= WINDOW_LINES - 1)
        process.terminate()
        process.wait()
        assert lines_read() < WINDOW_LINES + 200


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_a_running_effect_finish_and_the_rerun_reuses_it(start, stop):
    process = start(preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    process.stdin.write("slow 7\n")
    until(Path("waiting").exists)
    process.send_signal(stop)
    assert any("Stopping" in line for line in process.stderr)
    Path("open").touch()
    assert process.wait() == 128 + stop
    assert "Traceback" not in process.stderr.read()
    assert run("slow 7\n").stdout == "paid R-1\n"
    assert Path("ledger").read_text() == "7\n"


def test_a_second_signal_ends_a_process_whose_agent_blocks_the_event_loop(start):
    process = start()
    process.stdin.write("block\n")
    until(Path("waiting").exists)
    assert until(lambda: process.terminate() or process.poll()) == -signal.SIGTERM


def test_a_reader_that_leaves_ends_the_run_quietly(start):
    process = start()
    process.stdout.close()
    process.stdin.write("hello\n")
    assert (process.wait(), process.stderr.read()) == (128 + signal.SIGPIPE, "")


@pytest.mark.parametrize(
    ("flags", "settings", "cause"),
    [
        (["--agent", "other"], {}, "no agent 'other'"),
        ([], {"queue_max": "many"}, "'queue_max'"),
        (["--home", f"{os.devnull}/home"], {}, "not a writable folder"),
    ],
)
def test_a_run_that_cannot_start_says_why_with_status_78(flags, settings, cause):
    done = run("hello\n", *flags, **settings)
    assert (done.returncode, done.stdout) == (78, "")
    assert cause in done.stderr and "Traceback" not in done.stderr


def test_no_line_answers_a_question_ahead_of_an_earlier_one():
    names = [f"Guest {number}" for number in range(8)]
    done = run("".join(f"delegate book\n{name}\n" for name in names))
    assert done.stdout.splitlines() == [f"Hello, {name}" for name in names for _ in range(2)]
    assert done.stderr.count("asks: Your name?") == len(names)


def test_the_next_line_answers_a_text_question_and_a_command_any_other():
    text = "delegate book\nAda\nbook table\nBob\n"
    first = run(text)
    assert (first.returncode, first.stdout) == (1, "Hello, Ada\nHello, Ada\n")
    assert first.stderr.count("asks: Your name?") == 2
    [asked] = reported("pending")
    assert f"tenure answer {asked['id']} ANSWER" in first.stderr
    assert "still open" in command("answer", asked["id"], "many", status=1)
    command("answer", asked["id"], "4")
    command("signal", asked["session_id"], "paid", '{"usd": 5}', "--id", "1")
    assert "Unread signals: 1 'paid'" in command("show", asked["session_id"])
    assert run(f"{text}collect paid\n").stdout.splitlines()[2:] == ["Bob, 4"] * 2 + ['{"usd":5}']


@contextmanager
def piped(home):
    """A run in this process, which prints to the file `out`, and the pipe that feeds it."""
    source, feed = os.pipe()
    with open(feed, "wb", buffering=0) as writer, open("out", "w") as out:
        sink = out.fileno()
        yield PipeRunner(TextLines("s", sink), source, sink, home, None, ["default"], ""), writer


async def test_a_last_line_that_comes_just_as_the_session_is_looked_at_is_its_answer(
    home, monkeypatch
):
    async def overtaken(runtime, snapshot):
        if runner._shown and not writer.closed:
            with writer:
                writer.write(b"Ada\n")
            await eventually(lambda: runner._all_read)
        return await find_blocker(runtime, snapshot)

    monkeypatch.setattr("tenure.cli.run.pipe.find_blocker", overtaken)
    with piped(home) as (runner, writer):
        writer.write(b"book\n")
        async with tenure.open({"default": agent}, home=home) as runtime:
            assert await runner.run(runtime) == 0
    assert Path("out").read_text() == "Hello, Ada\n" * 2


def questions_in(stderr):
    return re.findall(r"asks: (\w+)\?", stderr)


async def asks(turn):
    return f"{turn.text}={await turn.ask(f'{turn.text}?')}"


async def test_lines_answer_concurrent_sub_agents_in_the_order_printed(home, capfd):
    async def asks_after_the_next(turn):
        await turn.step("wait", eventually, lambda: turn.text == order[len(asked)])
        return await asks(turn)

    async def parent(turn):
        return " ".join(await asyncio.gather(*(turn.child("kid", name) for name in "abc")))

    async def watch(session):
        async for event in session.events(follow=True):
            if question := text_question_in(event):
                asked.append(question)

    order, asked = "cab", []
    agents = {"default": parent, "kid": asks_after_the_next}
    with piped(home) as (runner, writer):
        async with tenure.open(agents, home=home) as runtime:
            await (session := runtime.session("s", agent="default")).send("go")
            watching = asyncio.create_task(watch(session))
            await eventually(lambda: len(asked) == 3)
            watching.cancel()
            with writer:
                writer.write(b"1\n2\n3\n")
            assert await runner.run(runtime) == 0
    assert questions_in(capfd.readouterr().err) == [*order]
    assert Path("out").read_text() == "a=2 b=3 c=1\n" * 3


async def test_a_question_that_goes_ahead_just_as_a_line_is_sent_is_the_one_printed(
    home, monkeypatch, capfd
):
    async def parent(turn):
        async def own():
            await turn.step("wait", is_sending.wait)
            return await asks(turn)

        return " ".join(await asyncio.gather(own(), turn.child("kid", "kid")))

    async def late(session, line, as_answer):
        async def has_own_question():
            return (await session.snapshot()).pending

        if as_answer and not is_sending.is_set():
            is_sending.set()
            await eventually(has_own_question)
        return await offer(session, line, as_answer)

    is_sending, offer = asyncio.Event(), pipe._offer
    monkeypatch.setattr(pipe, "_offer", late)
    with piped(home) as (runner, writer):
        with writer:
            writer.write(b"own\n1\n2\n")
        async with tenure.open({"default": parent, "kid": asks}, home=home) as runtime:
            assert await runner.run(runtime) == 0
    # The sub-agent's is also printed first if the session was looked at before it had the lines.
    assert questions_in(capfd.readouterr().err) in (["own", "kid"], ["kid", "own", "kid"])
    assert Path("out").read_text() == "own=1 kid=2\n" * 3


async def test_a_session_is_not_blocked_while_the_answer_is_on_its_way_to_a_sub_agent(
    home, monkeypatch
):
    async def lingers(turn):
        output = await agent(turn)
        await turn.step("linger", looked.wait)
        return output

    async def behind(runtime, snapshot):
        """Once the last line has joined the turn, the sub-agent still seems to ask."""
        if len(snapshot.running) == 2 and not looked.is_set():
            looked.set()
            return seen[-1]
        seen.append(await find_blocker(runtime, snapshot))
        return seen[-1]

    looked, seen = asyncio.Event(), []
    monkeypatch.setattr("tenure.cli.run.pipe.find_blocker", behind)
    with piped(home) as (runner, writer):
        with writer:
            writer.write(b"delegate book\nAda\n")
        async with tenure.open({"default": lingers}, home=home) as runtime:
            assert await runner.run(runtime) == 0
    assert Path("out").read_text() == "Hello, Ada\n" * 2
