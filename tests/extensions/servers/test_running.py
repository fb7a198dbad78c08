"""Servers that stay running between calls."""

import asyncio

import psutil
import pytest

import tenure
from tenure.extensions.callers import mcp_server
from tenure.extensions.install import mcp_servers
from tenure.extensions.manifest import MANIFEST
from tenure.extensions.run.lifecycle import CallState
from tenure.extensions.servers import running
from tests.extensions.agents import Bench, bench_at, host_command
from tests.extensions.servers import notes
from tests.extensions.servers.support import add_notes, mcp_client, server_nodes, started_servers
from tests.extensions.support import edit, ext, is_alive, lines, set_policy
from tests.extensions.support import running as started
from tests.support.waiting import DEADLINE, eventually
from tests.workers.support import serving

RECALL = "notes.recall", {}


def note(text, **more):
    return "notes.note", {"text": text, **more}


@pytest.fixture(autouse=True)
def _quick_checks(monkeypatch):
    monkeypatch.setattr(running, "CHECK_SECONDS", 0.05)


@pytest.fixture
def patient_host(monkeypatch):
    """A worker that a busy machine holds up is not passed over for another."""
    monkeypatch.setattr("tenure.workers.worker._UNRESPONSIVE_SECONDS", DEADLINE)


@pytest.fixture
def gate(tmp_path):
    (tmp_path / "gate").touch()
    return tmp_path / "gate"


async def none_is_left(bench):
    async def check():
        return not await server_nodes(bench)

    await eventually(check)


async def test_each_session_keeps_a_server_of_its_own_and_each_call_is_recorded(home):
    add_notes(home)
    async with bench_at(home) as bench:
        first = await bench.call(*note("one"))
        again = await bench.call(*note("two"))
        other = await bench.call(*RECALL, session="t")
        nodes = await server_nodes(bench)

        assert (again["instance"], again["notes"]) == (first["instance"], ["one", "two"])
        assert other["instance"] != first["instance"] and other["notes"] == []
        assert sorted(node.detail["session"] for node in nodes) == ["s", "t"]
        finished = await bench.events("tool.finished")
        assert [each["action_id"] for each in finished] == [first["action"], again["action"]]
        assert await bench.decisions() == [("dispatch", "allow")] * 3

        await bench.runtime.session("s").delete()
        assert (await bench.call(*RECALL))["notes"] == []
        await bench.runtime.session("t").close()
        await eventually(lambda: not any(is_alive(node.detail["pid"]) for node in nodes))
        nodes = await server_nodes(bench)
    assert not any(is_alive(node.detail["pid"]) for node in nodes)


@pytest.mark.parametrize(("lifetime", "recalled"), [("tenant", ["one"]), ("call", [])])
async def test_a_server_may_be_shared_in_a_tenant_or_started_for_each_call(
    home, lifetime, recalled
):
    add_notes(home, lifetime=lifetime)
    set_policy(home, '[[allow]]\nsubject = "tenant:acme"\ncommand = "notes.*"')
    async with bench_at(home) as bench:
        await bench.call(*note("one"))
        assert (await bench.call(*RECALL, session="t"))["notes"] == recalled
        assert (await Bench(bench.runtime.tenant("acme")).call(*RECALL))["notes"] == []
        assert len(await server_nodes(bench)) == 2 * len(recalled)


async def test_a_shared_server_outlives_its_sessions_but_not_its_tenant(home):
    add_notes(home, lifetime="tenant")
    set_policy(home, '[[allow]]\nsubject = "tenant:acme"\ncommand = "notes.*"')
    async with bench_at(home) as bench:
        acme = Bench(bench.runtime.tenant("acme"))
        await acme.call(*note("one"))
        await acme.runtime.session("s").delete()
        assert (await acme.call(*RECALL, session="t"))["notes"] == ["one"]
        await bench.runtime.delete_tenant("acme")
        await none_is_left(bench)


@pytest.mark.usefixtures("patient_host")
async def test_each_worker_has_a_shared_server_and_a_limit_of_its_own(home, log, gate):
    add_notes(home, lifetime="tenant")
    set_policy(home, "limits.servers = 1")
    async with bench_at(home, "tests.extensions.agents:caller", workers=2) as bench:
        await serving(bench.runtime, 2)
        calls = [await bench.start(*note(s, gate=str(gate)), session=s) for s in "abcd"]
        await eventually(lambda: len(lines(log)) == 4)
        gate.unlink()
        assert len({(await each).output["instance"] for each in calls}) == 2


async def test_a_slip_in_the_policy_cuts_off_no_call(home, log, gate):
    add_notes(home)
    async with bench_at(home) as bench:
        held = await bench.start(*note("one", gate=str(gate)))
        await eventually(lambda: lines(log))
        set_policy(home, "[[allow")
        await asyncio.sleep(5 * running.CHECK_SECONDS)
        gate.unlink()
        assert (await asyncio.wait_for(held, 20)).output["notes"] == ["one"]


@pytest.mark.usefixtures("patient_host")
async def test_a_server_in_a_worker_ends_with_a_session_that_another_host_deletes(
    home, postgres_url, monkeypatch
):
    monkeypatch.setenv("TENURE_STORE", postgres_url)
    add_notes(home)
    async with (
        bench_at(home, "tests.extensions.agents:caller", workers=2) as bench,
        tenure.open({}, home=home.with_name("other")) as other,
    ):
        for text in "abc":
            seen = await bench.call(*note(text))
        assert seen["notes"] == [*"abc"]
        (node,) = await eventually(lambda: started_servers(bench))
        await other.session("s").delete()
        await none_is_left(bench)
        assert not is_alive(node.detail["pid"])


async def test_an_idle_server_stops_and_at_the_limit_the_longest_idle_makes_room(home, log, gate):
    add_notes(home)
    set_policy(home, "limits.servers = 2")
    async with bench_at(home) as bench:
        for session in "aba":
            await bench.call(*note(session), session=session)
        busy = [await bench.start(*note(s, gate=str(gate)), session=s) for s in "ca"]
        await eventually(lambda: len(lines(log)) == 5)
        assert sorted(node.detail["session"] for node in await server_nodes(bench)) == ["a", "c"]
        assert (await bench.call(*note("d"), session="d"))["code"] == "RATE_LIMITED"

        set_policy(home, "limits.server_idle = 0.01")
        gate.unlink()
        assert [(await each).output["notes"] for each in busy] == [["c"], ["a"] * 3]
        await none_is_left(bench)


async def test_a_revocation_an_update_and_a_new_secret_take_effect_at_once(home, tmp_path):
    (key := tmp_path / "key").write_text("first-key")
    add_notes(home, secrets={"NOTES_KEY": f"file:{key}"})
    async with bench_at(home) as bench:
        first = await bench.call(*RECALL)
        assert first["env"] == {"NOTES_KEY": "[redacted]"}
        key.write_text("second-key")
        second = await bench.call(*RECALL)
        assert second["reversed key"] == "second-key"[::-1]
        assert len(await server_nodes(bench)) == 1

        mcp_servers.refresh(home, "notes", lambda name: notes.TOOLS[:2], pytest.fail)
        assert (await bench.call(*RECALL))["instance"] != second["instance"]

        ext(home, "revoke", "notes")
        assert (await bench.call(*RECALL))["code"] == "PERMISSION_DENIED"
        await none_is_left(bench)
    assert not any(b"second-key" in file.read_bytes() for file in home.glob("tenure.db*"))


@pytest.mark.parametrize("how", ["it exits", "its node is killed"])
async def test_a_servers_end_leaves_every_call_in_flight_uncertain(home, log, gate, how):
    add_notes(home, lifetime="tenant")
    async with bench_at(home) as bench:
        (await bench.start(*note("one", gate=str(gate)), session="a")).cancel()
        await eventually(lambda: lines(log))
        last = note("two", die=True) if how == "it exits" else note("two", gate=str(gate))
        (await bench.start(*last, session="b")).cancel()
        await eventually(lambda: len(lines(log)) == 2)
        if how == "its node is killed":
            (node,) = await server_nodes(bench)
            await bench.runtime.kill(node.path)

        async def both_are_pending():
            return len(await bench.runtime.pending()) == 2

        await eventually(both_are_pending)
        assert (await bench.call(*RECALL))["notes"] == []
        (finished,) = await bench.events("tool.finished", "a")
    assert [line for line in lines(log) if line != "cancelled"] == ["one", "two"]
    said = "status 3. It printed: Out of ink." if how == "it exits" else "was stopped"
    assert said in finished["message"]


async def test_cancelling_one_call_spares_the_others(home, log, gate):
    add_notes(home, lifetime="tenant")
    async with bench_at(home) as bench:
        a, b = [await bench.start(*note(s, gate=str(gate)), session=s) for s in "ab"]
        await eventually(lambda: len(lines(log)) == 2)
        await bench.runtime.session("a").interrupt()
        await eventually(lambda: "cancelled" in lines(log))
        gate.unlink()

        assert sorted((await b).output["notes"]) == ["a", "b"]
        assert (await a).outcome == "cancelled"
        assert [each.session_id for each in await bench.runtime.pending()] == ["a"]
        assert len((await bench.call(*RECALL))["notes"]) == 2


async def test_a_server_that_a_timed_out_call_blocks_is_replaced(home, log, gate, monkeypatch):
    def cancel_once_it_has_arrived(state, reason, cancel=CallState.cancel):
        if lines(log):
            cancel(state, reason)
        else:
            asyncio.get_running_loop().call_later(0.01, state.cancel, reason)

    monkeypatch.setattr(running, "PING_SECONDS", 0.1)
    add_notes(home, "--one-at-a-time")
    async with bench_at(home) as bench:
        await bench.call(*RECALL)
        monkeypatch.setattr(CallState, "cancel", cancel_once_it_has_arrived)
        (await bench.start(*note("stuck", gate=str(gate)), {"timeout": 0.001})).cancel()
        await eventually(bench.runtime.pending)
        await none_is_left(bench)


async def test_an_mcp_client_keeps_its_server_between_calls_that_overlap_or_pause(
    home, log, gate, monkeypatch
):
    monkeypatch.setattr(mcp_server, "LINGER_SECONDS", 0)
    add_notes(home)
    async with mcp_client(home) as client:
        names = {tool.title: tool.name for tool in (await client.list_tools()).tools}
        await client.call_tool(names["notes.note"], {"text": "one"})
        held = {"text": "two", "gate": str(gate)}
        slow = asyncio.create_task(client.call_tool(names["notes.note"], held))
        await eventually(lambda: len(lines(log)) == 2)
        recalled = await client.call_tool(names["notes.recall"], {})
        gate.unlink()
        await slow
    assert recalled.structured_content["notes"] == ["one", "two"]


async def test_a_resources_credential_reaches_only_the_server_of_its_own_commands(home):
    add_notes(home)
    manifest = home / "extensions/servers/notes" / MANIFEST
    uses_bank = '[commands.note]\nresource = "bank"\ncredential_env = "NOTES_KEY"\n'
    edit(manifest, "[commands.note]\n", uses_bank)
    mcp_servers.refresh(home, "notes", lambda name: notes.TOOLS, pytest.fail)
    set_policy(home, f'[resources.bank]\nurl = "https://bank.test"\nsecret = "file:{home}/key"')
    ext(home, "allow", "notes")
    async with bench_at(home) as bench:
        for key in ("first-key", "second-key"):
            (home / "key").write_text(key)
            seen = await bench.call(*note(key[0]))
            assert (seen["reversed key"], seen["notes"]) == (key[::-1], [key[0]])
        assert (await bench.call(*RECALL))["env"] == {}


async def test_a_server_goes_with_its_killed_host_and_its_call_is_not_repeated(home, log, gate):
    add_notes(home)
    with started(host_command(home, note("one", gate=str(gate)))) as host:
        await eventually(lambda: lines(log))
        family = psutil.Process(host.pid).children(recursive=True)
    await eventually(lambda: not any(is_alive(each.pid) for each in family))

    async with bench_at(home) as bench:
        (pending,) = await eventually(bench.runtime.pending)
    assert pending.name == "notes.note" and lines(log) == ["one"]
