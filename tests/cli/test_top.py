"""`tenure top`, driven by its keys against a host that it reaches over a socket."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

import pexpect
import pytest
from textual.widgets import DataTable, Input, Static

from tenure.api.service import Caller
from tenure.cli.options import open_runtime
from tenure.cli.top.view import Top
from tenure.host.host import Host
from tenure.host.settings import load_settings
from tenure.ports.store import StoreDown
from tests.cli.app import agent
from tests.cli.commands import TENURE, command, run
from tests.protocol.conftest import Served
from tests.support.sessions import leaves_memory, logged, node_of, output, question, reaches
from tests.support.waiting import DEADLINE, eventually


class Outage:
    """A store that fails every call while `down`."""

    down = False

    def around(self, ports):
        self.store = ports.store
        return replace(ports, store=self)

    def __getattr__(self, name):
        def call(*arguments):
            if self.down:
                raise StoreDown("The cable is out.")
            return getattr(self.store, name)(*arguments)

        return call


@pytest.fixture
def outage():
    return Outage()


@pytest.fixture
async def host(outage):
    settings = load_settings({"listen": "127.0.0.1:0", "idle_timeout": 600, "max_waiting": 0})
    async with Host({"default": agent}, settings, outage.around) as host:
        yield host


@pytest.fixture
def runtime(host):
    return host.runtime()


class Operator:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    async def press(self, *keys):
        """One at a time, since the pilot only guesses when a key in mid-sequence has been heard."""
        for key in keys:
            await self.pilot.press(key)

    async def types(self, text):
        await eventually(lambda: isinstance(self.app.focused, Input))
        await self.press(*text, "enter")

    def text(self):
        screen = self.app.screen
        rows = [
            " ".join(map(str, table.get_row_at(row)))
            for table in screen.query(DataTable)
            for row in range(table.row_count)
        ]
        return "\n".join([*(str(each.content) for each in screen.query(Static)), *rows])

    async def sees(self, text):
        await eventually(lambda: text in self.text())
        await self.pilot.pause()

    async def sees_rows(self, *ids):
        def rows():
            tables = self.app.screen.query(DataTable)
            return tuple(str(cell) for table in tables for cell in table.get_column_at(0))

        await eventually(lambda: rows() == ids)


@asynccontextmanager
async def top():
    async with open_runtime(None) as runtime, Top(runtime).run_test(size=(140, 50)) as pilot:
        operator = Operator(pilot)
        await operator.sees("tenure top")
        yield operator


async def sent(runtime, id, *contents):
    session = runtime.session(id)
    for number, content in enumerate(contents):
        await session.send(content, input_id=f"m{number}")
    return session


async def test_it_sorts_by_time_queue_and_restarts_and_filters(runtime):
    await sent(runtime, "old", "wait")
    await sent(runtime, "long", "wait", "a", "b")
    await sent(runtime, "shaky", "wait", "a")
    await runtime.kill("/sessions/default/shaky")
    async with top() as operator:
        await operator.sees_rows("old", "long", "shaky")
        await operator.press("s")
        await operator.sees_rows("long", "shaky", "old")
        await operator.press("s")
        await operator.sees_rows("shaky", "long", "old")
        await operator.press("slash")
        await operator.types("sha")
        await operator.sees_rows("shaky")
        await operator.press("escape")
        await operator.sees_rows("shaky", "long", "old")


async def test_the_cursor_stays_with_its_session_and_interrupting_asks_first(runtime):
    first, second = await sent(runtime, "a", "wait"), await sent(runtime, "b", "wait")
    async with top() as operator:
        await operator.sees_rows("a", "b")
        await operator.press("up", "i")
        await operator.sees("Cancel the turn of session 'a'?")
        await operator.press("enter", "n")
        await operator.sees_rows("a", "b")
        await operator.press("s")
        await second.send("more")
        await operator.sees_rows("b", "a")
        assert (await first.snapshot()).running == ["m0"]
        await operator.press("i")
        await operator.sees("Cancel the turn of session 'a'?")
        await operator.press("y")
        assert (await first.result("m0")).outcome == "cancelled"
        assert (await second.snapshot()).running == ["m0"]


async def test_it_opens_a_session_at_its_stack_and_kills_its_actor(runtime):
    session = await sent(runtime, "a", "wait")
    async with top() as operator:
        await operator.sees_rows("a")
        await operator.press("enter")
        await operator.sees("in until_file")
        await operator.press("k")
        await operator.sees("Kill and restart /sessions/default/a?")
        await operator.press("y")
        await operator.sees("turn 1 resumed")
        assert (await node_of(runtime, session)).restarts == 1
        await operator.press("escape")
        await operator.sees_rows("a")
        await operator.press("t")
        await operator.sees("journal")
        await operator.press("down", "k")
        await operator.sees("Kill and restart /journal?")
        await operator.press("y")
        await operator.sees("last error: Killed")


@pytest.mark.parametrize(("key", "expected"), [("y", "refunded [b]7"), ("n", "refused: None")])
async def test_it_lists_and_answers_an_approval_that_has_left_memory(runtime, key, expected):
    session = await sent(runtime, "[red]\x1b", "ask [b]7")
    await question(session)
    await leaves_memory(runtime, session)
    async with top() as operator:
        await operator.sees_rows(r"[red]\x1b")
        await operator.press("a")
        await operator.sees('{"order": "[b]7"}')
        await operator.types(key)
        assert await output(session, "m0") == expected


async def test_it_resolves_an_uncertain_effect_once_the_result_fits(runtime):
    session = await sent(runtime, "a", "doubt 7")
    await reaches(session, "WAITING_APPROVAL")
    async with top() as operator:
        await operator.sees_rows("a")
        await operator.press("a")
        await operator.sees("Did effect 'pay' take place?")
        await operator.types("done")
        await operator.sees("returns a JSON string")
        await operator.types('done "fr"')
        assert await output(session, "m0") == "paid fr"
    assert Path("ledger").read_text() == "7\n"


async def test_another_tenants_session_is_never_taken_for_ones_own(host, runtime):
    await sent(host.runtime(Caller("other")), "theirs", "wait")
    await sent(runtime, "mine", "wait")
    async with top() as operator:
        await operator.sees_rows("mine")


async def test_with_the_store_down_it_says_so_and_still_shows_the_tree(runtime, outage):
    await sent(runtime, "a", "wait")
    outage.down = True
    async with top() as operator:
        await operator.sees("The store cannot be read. The cable is out.")
        await operator.sees_rows("a")
        outage.down = False
        await eventually(lambda: "cable" not in operator.text())


async def test_while_the_host_does_not_answer_it_says_so_over_the_last_rows(runtime, monkeypatch):
    await sent(runtime, "a", "wait")
    async with top() as operator:
        await operator.sees_rows("a")
        monkeypatch.setattr("tenure.cli.top.listing._TIMEOUT", 0)
        await operator.sees("The host does not answer")
        await operator.sees_rows("a")


async def test_a_reader_is_shown_a_running_session_without_its_stack(host, runtime):
    await logged(await sent(runtime, "a", "wait"), "item.started")
    served = Served(host, None)
    flags = "--url", served.url, f"--token={served.new_token(role='reader')}"
    shown = await asyncio.to_thread(command, "show", "a", *flags)
    assert "The end of step 'wait'" in shown and "until_file" not in shown


def test_it_opens_on_a_real_terminal_and_on_nothing_else(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    run("doubt 7\n")
    assert "needs a terminal" in command("top", status=1)
    with pexpect.spawn(TENURE[0], [*TENURE[1:], "top"], timeout=DEADLINE) as terminal:
        terminal.expect_exact("WAITING_APPROVAL")
        terminal.send("q")
        terminal.expect(pexpect.EOF)
        assert terminal.wait() == 0
