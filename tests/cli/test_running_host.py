"""The operator's commands, beside a `tenure run` in another process."""

import asyncio
import json
from contextlib import closing
from pathlib import Path

import apsw
import pytest

from tests.cli.commands import command, jsonl, reported
from tests.support.waiting import until


@pytest.fixture
def host(start, monkeypatch):
    monkeypatch.setenv("TENURE_APPROVALS", "ask")
    monkeypatch.setenv("TENURE_IDLE_TIMEOUT", "600")
    process = start("--jsonl")
    process.send = lambda *lines: process.stdin.write(jsonl(*lines))
    process.result = lambda: json.loads(process.stdout.readline())
    process.send(("first", "hello"))
    assert process.result()["outcome"] == "succeeded"
    return process


def actors(*flags):
    def walk(node):
        yield node["path"], node
        for child in node["children"]:
            yield from walk(child)

    return dict(walk(reported("tree", *flags)))


def test_the_tree_and_the_stack_answer_while_a_handler_blocks_the_event_loop(host):
    host.send(("stuck", "block"))
    until(Path("waiting").exists)
    assert actors()["/sessions/default/stuck"]["detail"]["state"] == "RUNNING"
    assert "stuck" in command("tree")
    shown = command("show", "stuck")
    assert "Waiting for: The agent's own code, in turn 1." in shown
    assert ", in block" in shown
    Path("open").touch()
    assert host.result()["output"] == "unblocked"


def test_the_tree_answers_while_the_store_is_down_and_the_pipe_drops_no_line(host):
    with closing(apsw.Connection(".tenure/tenure.db")) as intruder:
        intruder.set_busy_timeout(60_000)
        intruder.execute("BEGIN IMMEDIATE")
        host.send(("first", "again"))
        assert any("waiting for the store" in line for line in host.stderr)
        assert actors()["/journal"]["detail"]["read_only"]
        assert "read only" in command("tree")
    assert host.result()["output"] == "2: again"


def test_large_branches_fold_and_a_killed_actor_is_found_by_its_restart(host):
    host.send(*[(f"s{n}", "hello") for n in range(29)])
    for _ in range(29):
        host.result()
    assert "… 10 more" in command("tree")
    assert "more" not in command("tree", "--all")
    assert actors("--limit", "6")["/sessions/default"]["hidden"] == 24
    above = ["/", "/sessions", "/sessions/default"]
    assert list(actors("--filter", "S17")) == [*above, "/sessions/default/s17"]

    command("kill", "/sessions/default/s28")
    until(lambda: asyncio.to_thread(lambda: actors()["/sessions/default/s28"]["restarts"]))
    assert list(actors("--troubled")) == [*above, "/sessions/default/s28"]
    assert "last error: Killed" in command("tree", "--troubled")
    assert "No actor is at" in command("kill", "/sessions/default/none", status=1)


def test_an_approval_given_from_outside_reaches_the_turn_and_tail_follows_it(host, start):
    host.send(("s", "ask 7"))
    (question,) = until(lambda: asyncio.to_thread(reported, "pending"))
    tail = start(command=("tail", "s", "--follow"))
    assert any("approval 'refund' asked" in line for line in tail.stdout)
    command("approve", question["id"], "--reason", "fine")
    assert any('turn 1 succeeded: "refunded 7"' in line for line in tail.stdout)
