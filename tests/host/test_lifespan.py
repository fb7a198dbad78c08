"""An app that is an async context manager function, which opens what its agents need."""

import json
import subprocess
import sys
from contextlib import asynccontextmanager
from functools import partial

import pytest

import tenure

APP = """
import contextlib, os

@contextlib.asynccontextmanager
async def app():
    with open("ledger", "a", buffering=1) as ledger:
        print("open", file=ledger)

        async def agent(turn):
            await turn.effect("note", lambda: print(turn.text, file=ledger))
            return turn.text.upper()

        try:
            yield {"clerk": agent}
        finally:
            print("close", file=ledger)
"""


async def ask(runtime, text):
    session = runtime.session("s")
    return (await session.result((await session.send(text)).input_id)).output


async def pooled(ledger):
    ledger.append("open")
    yield lambda turn: ledger.append(turn.text) or len(ledger)
    ledger.append("close")


class Pooled:
    def __init__(self, ledger):
        self.ledger = ledger

    async def __aenter__(self):
        self.ledger.append("open")
        return lambda turn: self.ledger.append(turn.text) or len(self.ledger)

    async def __aexit__(self, *error):
        self.ledger.append("close")


@pytest.mark.parametrize("lifespan", [pooled, asynccontextmanager(pooled), Pooled])
async def test_it_opens_before_the_first_turn_and_closes_after_the_last(lifespan):
    ledger = []
    async with tenure.open(partial(lifespan, ledger)) as runtime:
        assert [await ask(runtime, "a"), await ask(runtime, "b")] == [2, 3]
    assert ledger == ["open", "a", "b", "close"]


async def test_an_agent_whose_turn_has_a_default_is_still_an_agent():
    async with tenure.open(lambda turn=None: turn.text) as runtime:
        assert await ask(runtime, "hi") == "hi"


@pytest.mark.parametrize("way", [tenure.open, tenure.spawn])
async def test_it_can_be_named(way, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "pooled_app.py").write_text(APP)
    async with way("pooled_app.py:app") as runtime:
        assert await ask(runtime, "hi") == "HI"
    assert (tmp_path / "ledger").read_text().split() == ["open", "hi", "close"]


def test_the_command_line_takes_it(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    command = [sys.executable, "-m", "tenure", "run", "app:app", "--jsonl", "--agent", "clerk"]
    line = b'{"session": "s", "content": "hi"}'
    assert json.loads(subprocess.check_output(command, input=line, cwd=tmp_path))["output"] == "HI"
    assert (tmp_path / "ledger").read_text().split() == ["open", "hi", "close"]


async def cannot_connect():
    raise ConnectionError("no database")
    yield


async def yields_nothing():
    yield


@pytest.mark.parametrize(
    ("app", "why"),
    [
        (cannot_connect, "Opening the app raised ConnectionError: no database"),
        (yields_nothing, "yields nothing"),
        (lambda: "hello", "takes no turn"),
    ],
)
async def test_one_that_cannot_open_says_why(app, why):
    with pytest.raises(tenure.CannotStart, match=why):
        async with tenure.open(app):
            pass


@asynccontextmanager
async def as_for_a_web_app(app):
    yield print


@pytest.mark.parametrize("app", [as_for_a_web_app, as_for_a_web_app(None)])
async def test_a_context_manager_is_not_taken_for_an_agent(app):
    with pytest.raises(tenure.InvalidArgument, match="no parameters, given uncalled"):
        async with tenure.open(app):
            pass
