"""`turn.tool`: a call's lifecycle, on the runtime's own records."""

import asyncio
import os
import signal
import socket

import psutil
import pytest

from tenure.api.service import Caller
from tenure.extensions.install.collect import collect
from tenure.extensions.install.installer import Installer
from tenure.extensions.manifest import MANIFEST
from tenure.extensions.run import runner
from tenure.host.host import Host
from tenure.host.settings import Settings
from tenure.kernel.errors import Conflict
from tests.extensions.agents import Bench, bench_at, caller, host_command
from tests.extensions.support import (
    edit,
    ext,
    grants_of,
    install,
    is_alive,
    lines,
    printed,
    running,
    set_policy,
)
from tests.support.waiting import eventually


def doing(command, log, how, **more):
    return f"kit.{command}", {"log": str(log), "how": how, **more}


def release_the(log):
    log.with_suffix(".go").touch()


async def family(log):
    (line,) = await eventually(lambda: lines(log.with_suffix(".pids")))
    return line.split()


def update(home, kit):
    edit(kit / "main.py", "version 1", "version 2")
    Installer(home).update("kit")


async def test_a_command_gets_typed_input_and_its_printing_is_not_its_result(bench):
    text = "NUL \0, 🙂 and $(touch nothing)"
    result = await bench.call("kit.say", {"text": text, "times": 2.0})

    assert result == {"text": text, "times": 2, "loud": False}
    assert [each["command"] for each in await bench.events("broker.decided")] == ["kit.echo"]


@pytest.mark.parametrize(
    ("name", "arguments", "code", "words"),
    [
        ("kit.echo", {}, "INVALID_ARGUMENT", "'text' is a required property"),
        ("kit.echo", {"text": 1}, "INVALID_ARGUMENT", "text: 1 is not of type 'string'"),
        ("kit.echo", {"text": "", "txet": 1}, "INVALID_ARGUMENT", "'txet' was unexpected"),
        ("kit.echo", [], "INVALID_ARGUMENT", "must be an object"),
        ("kit.sh", {"args": ["a\0b"]}, "INVALID_ARGUMENT", "args: 0"),
        ("kit.send", {"log": "", "cents": -5}, "INVALID_ARGUMENT", "from 0 up"),
        ("kit.nope", {}, "NOT_FOUND", "Its commands are: echo"),
        ("nope.echo", {}, "NOT_FOUND", "tenure ext install"),
        ("echo", {}, "INVALID_ARGUMENT", "EXTENSION.COMMAND"),
    ],
)
async def test_a_bad_call_is_explained_and_runs_nothing(bench, name, arguments, code, words):
    error = await bench.call(name, arguments)

    assert error["code"] == code and words in error["message"]
    assert await bench.decisions() == []


async def test_a_call_ends_in_one_of_five_outcomes(bench, home, log):
    assert await bench.call(*doing("read", log, "return")) == "done, version 1"
    assert "it went wrong" in (await bench.call(*doing("read", log, "fail")))["message"]
    assert "signal 9" in (await bench.call(*doing("read", log, "crash")))["message"]
    assert "out of time" in (await bench.call(*doing("brief", log, "wait")))["message"]
    grants_of(home).revoke("kit")
    assert "tenure ext allow kit" in (await bench.call(*doing("read", log, "return")))["message"]

    outcomes = ["succeeded", "command_failed", "execution_failed", "cancelled", "rejected"]
    assert await bench.outcomes() == outcomes
    assert len(lines(log)) <= 4, "none is run again"
    assert not list(home.glob("extensions/pins/*")) and not list(home.glob("extensions/leases/*"))


async def test_the_manifest_decides_between_a_step_and_an_effect(bench, log):
    for command in ("read", "put", "write"):
        await bench.call(*doing(command, log, "return"))

    completed = await bench.events("item.completed")
    kinds = {each["name"]: each["kind"] for each in completed if each["name"] != "prepare"}
    assert kinds == {"kit.read": "step", "kit.put": "effect", "kit.write": "effect"}
    intents = [each for each in await bench.events("item.started") if each["kind"] == "effect"]
    assert [each["idempotent"] for each in intents] == [True, False]
    assert [each["action_id"] for each in intents] == lines(log)[1:]


async def test_an_effect_whose_process_dies_waits_for_a_person(bench, log):
    result = await bench.start(*doing("write", log, "crash"))
    (pending,) = await eventually(bench.runtime.pending)
    await bench.runtime.session("s").resolve(pending.id, "done", "I checked")

    assert (await result).output == "I checked"
    assert lines(log) == [pending.action_id]
    assert await bench.outcomes() == ["execution_failed"]


async def test_a_call_that_has_acted_is_never_reported_as_not_done(bench, log, monkeypatch):
    def fail(*_):
        raise Conflict("Something went wrong in the host.")

    monkeypatch.setattr(runner._Child, "ending", fail)
    (await bench.start(*doing("write", log, "return"))).cancel()

    (pending,) = await eventually(bench.runtime.pending)
    assert lines(log) == [pending.action_id]


async def test_an_idempotent_command_that_dies_is_not_retried(bench, log):
    assert (await bench.call(*doing("put", log, "crash")))["outcome"] == "execution_failed"
    assert len(lines(log)) == 1


async def test_a_program_that_dies_before_it_is_ready_leaves_nothing_uncertain(
    bench, home, kit, log
):
    edit(kit / "main.py", "import ctypes", "import no_such_module")
    Installer(home).update("kit")

    error = await bench.call(*doing("write", log, "return"))

    assert error["outcome"] == "execution_failed" and "no_such_module" in error["message"]


@pytest.mark.parametrize(
    ("how", "stall", "words"),
    [("stall", 3, "was silent for 3 s"), ("babble", 60, "broke the control protocol")],
)
@pytest.mark.usefixtures("no_sandbox")
async def test_a_child_that_misuses_its_channel_is_stopped(bench, home, log, how, stall, words):
    set_policy(home, f"limits.stall = {stall}")
    error = await bench.call(*doing("read", log, how))

    assert error["outcome"] == "execution_failed" and words in error["message"]
    assert not any(map(is_alive, lines(log)))


async def test_a_quiet_child_that_answers_pings_is_left_to_work(bench, home, log):
    await bench.call("kit.look", {})  # The start of the fork server would count as silence.
    set_policy(home, "limits.stall = 3")
    error = await bench.call(*doing("read", log, "wait"), {"timeout": 4})

    assert "out of time" in error["message"]


async def test_a_result_that_breaks_the_manifest_is_not_passed_on(bench):
    error = await bench.call("kit.wrong", {})

    assert error["outcome"] == "execution_failed" and "not of type 'integer'" in error["message"]


@pytest.mark.parametrize("missing", ["socketpair", "send_fds"])
async def test_with_no_channel_or_supervision_the_child_does_not_run(
    bench, log, monkeypatch, missing
):
    def unavailable(*_):
        raise OSError(24, "Too many open files")

    with monkeypatch.context() as patch:
        patch.setattr(socket, missing, unavailable)
        error = await bench.call(*doing("write", log, "return"))

    assert (error["outcome"], error["code"]) == ("rejected", "UNSUPPORTED_CAPABILITY")
    assert not lines(log)


async def test_a_passthrough_gets_its_arguments_with_no_shell_between(bench):
    words = ["two words", "$(touch nothing)", "*", "", "main.py"]
    result = await bench.call("kit.sh", {"args": ["-c", 'printf "%s|" "$@"', "sh", *words]})

    assert result["stdout"] == "".join(f"{word}|" for word in words)
    assert (await bench.call("kit.sh", {"args": ["-c", "exit 3"]}))["outcome"] == "command_failed"


async def test_a_passthrough_needs_permission_for_the_whole_program(bench, home, kit):
    grants_of(home).forget("kit")
    install(home, kit)

    assert "allow kit --for program" in (await bench.call("kit.sh", {}))["message"]


async def test_an_alias_has_its_commands_rights(bench, home):
    set_policy(home, '[[deny]]\ncommand = "kit.echo"')

    assert (await bench.call("kit.say", {"text": ""}))["code"] == "PERMISSION_DENIED"


async def test_a_child_inherits_no_secret_and_no_descriptor(bench, monkeypatch):
    monkeypatch.setenv("CLOUD_KEY", "hunter2")
    seen = await bench.call("kit.look", {})

    assert "hunter2" not in str(seen) and "PYTHONPATH" not in seen["env"]
    assert seen["settings"] == {"colour": "red"}
    script = "for n in 0 1 2 3 4 5 6 7 8 9; do (: >&$n) 2>/dev/null && printf $n; done; true"
    assert (await bench.call("kit.sh", {"args": ["-c", script]}))["stdout"].endswith("12")


async def test_a_turn_has_no_one_to_answer_a_question(bench):
    error = await bench.call("kit.ask", {})

    assert error["outcome"] == "rejected" and "no terminal" in error["message"]


async def test_a_turn_is_offered_only_what_it_may_call(home, kit):
    async def agent(turn):
        return {tool.name: [tool.model_name, tool.kind] for tool in turn.tools()}

    set_policy(home, '[[deny]]\ncommand = "kit.write"')
    async with bench_at(home, agent) as bench:
        offered = await bench.call("")

    assert offered["kit.echo"] == ["kit_echo", "read"] and "kit.write" not in offered


async def test_an_update_during_a_call_affects_only_later_calls(bench, home, kit, log):
    first = await bench.start(*doing("write", log, "wait"))
    await eventually(lambda: lines(log))
    update(home, kit)

    removed, kept = collect(home, keep=0)

    assert removed == ["revision 1"] and "kit.write" in kept[0]
    assert await bench.call(*doing("read", log, "return"), session="t") == "done, version 2"
    release_the(log)
    assert (await first).output == "done, version 1"
    assert len(collect(home, keep=0).removed) == 1


async def test_a_replay_runs_the_release_that_the_call_was_prepared_with(home, kit, log):
    with running(host_command(home, doing("put", log, "wait"))):
        await eventually(lambda: lines(log))
    await eventually(lambda: not list(home.glob("extensions/leases/*")))
    update(home, kit)
    assert "Kept" in ext(home, "gc", "--keep", 0)
    release_the(log)

    async with bench_at(home) as bench:
        (ended,) = await eventually(lambda: bench.events("turn.ended"))

    assert ended["output"] == "done, version 1"
    assert len(lines(log)) == 2 and len(set(lines(log))) == 1, "the same action id"


async def test_access_checks_stay_current_for_a_pinned_call(home, kit, log):
    with running(host_command(home, doing("read", log, "wait"))):
        await eventually(lambda: lines(log))
    grants_of(home).revoke("kit")

    async with bench_at(home) as bench:
        (ended,) = await eventually(lambda: bench.events("turn.ended"))

    assert ended["output"]["code"] == "PERMISSION_DENIED" and len(lines(log)) == 1


async def test_an_uncertain_calls_files_are_kept_until_it_is_resolved(home, kit, log):
    async with bench_at(home) as bench:
        result = await bench.start(*doing("write", log, "wait"))
        await eventually(lambda: lines(log))
        await bench.runtime.session("s").interrupt()
        assert (await result).outcome == "cancelled"
        (pending,) = await bench.runtime.pending()
    update(home, kit)
    assert "Kept" in ext(home, "gc", "--keep", 0)

    async with bench_at(home) as bench:
        await bench.runtime.session("s").resolve(pending.id, "fail")
    assert "Removed releases/" in ext(home, "gc", "--keep", 0)


@pytest.mark.parametrize("tenant", ["default", "acme"])
async def test_gc_drops_the_pin_of_a_settled_call_in_any_tenant(home, kit, log, tenant):
    async with Host({"caller": caller}, Settings(home=home)) as host:
        bench = Bench(host.runtime(Caller(tenant)))
        set_policy(home, '[[allow]]\nsubject = "*"\ncommand = "kit.*"')
        result = await bench.start(*doing("write", log, "wait"))
        await eventually(lambda: lines(log))
        await bench.runtime.session("s").interrupt()
        await result
        (pending,) = await bench.runtime.pending()
    ext(home, "gc")
    assert list(home.glob("extensions/pins/*"))

    printed(home, "resolve", pending.id, "fail", "--tenant", tenant)
    ext(home, "gc")

    assert not list(home.glob("extensions/pins/*"))


@pytest.mark.parametrize("command", ["read", "write"])
@pytest.mark.usefixtures("no_sandbox")
async def test_an_interrupt_leaves_no_child_or_grandchild(home, kit, log, command):
    async with bench_at(home, cancel_timeout=600) as bench:
        result = await bench.start(*doing(command, log, "hidden family"))
        pids = await family(log)
        await bench.runtime.session("s").interrupt()

        assert (await result).outcome == "cancelled"
        assert not any(map(is_alive, pids))
        assert await eventually(bench.outcomes) == ["cancelled"]


@pytest.mark.usefixtures("no_sandbox")
async def test_a_call_that_succeeds_leaves_no_descendant(bench, log):
    assert await bench.call(*doing("read", log, "leave family")) == "done, version 1"
    assert not any(map(is_alive, await family(log)))


@pytest.mark.usefixtures("no_sandbox")
async def test_killing_the_host_leaves_no_child_or_grandchild(home, kit, log):
    with running(host_command(home, doing("write", log, "hidden family"))):
        pids = await family(log)

    await eventually(lambda: not any(map(is_alive, pids)))
    async with bench_at(home) as bench:
        (pending,) = await eventually(bench.runtime.pending)
    assert lines(log) == [pending.action_id]


@pytest.mark.usefixtures("no_sandbox")
async def test_orphans_of_a_killed_reaper_are_reported_at_the_next_start(home, kit, log, caplog):
    with running(host_command(home, doing("write", log, "family"))) as host:
        pids = await family(log)
        reaper = psutil.Process(int(pids[0])).parent()
        host.send_signal(signal.SIGSTOP)
        reaper.kill()
    await eventually(lambda: not is_alive(reaper.pid))
    assert all(map(is_alive, pids))

    async with bench_at(home):
        assert not any(map(is_alive, pids))
    assert "tool.orphan.detected" in caplog.text and all(pid in caplog.text for pid in pids)


@pytest.mark.usefixtures("no_sandbox")
async def test_a_process_that_cannot_be_killed_is_reported_and_keeps_its_files(
    bench, home, kit, log, monkeypatch
):
    result = await bench.start(*doing("read", log, "family"))
    child, _, grandchild = map(int, await family(log))
    reaper = psutil.Process(child).parent()
    monkeypatch.setattr(psutil.Process, "kill", lambda process: None)
    os.kill(reaper.pid, signal.SIGKILL)
    try:
        assert (await result).output["outcome"] == "execution_failed"
        assert (await bench.events("tool.finished"))[0]["survivors"] == [grandchild]
        update(home, kit)
        removed, kept = collect(home, keep=0)
        assert removed == ["revision 1"] and "could not be killed" in kept[0]
    finally:
        os.kill(grandchild, signal.SIGKILL)


@pytest.mark.usefixtures("no_sandbox")
async def test_a_flood_of_output_cannot_starve_a_cancel_or_change_its_reason(home, kit, log):
    async with bench_at(home, cancel_timeout=600) as bench:
        result = await bench.start(*doing("put", log, "flood"))
        (node,) = await eventually(lambda: lines(log) and bench.nodes())
        await eventually(lambda: len(psutil.Process(node.detail["pid"]).children()) == 2)
        await bench.runtime.kill(node.path)
        await bench.runtime.session("s").interrupt()
        await result

        (finished,) = await bench.events("tool.finished")
    assert finished["outcome"] == "cancelled" and "node in the tree" in finished["message"]
    assert not is_alive(node.detail["pid"])


@pytest.mark.usefixtures("no_sandbox")
async def test_a_running_call_is_in_the_tree(bench, log):
    result = await bench.start(*doing("read", log, "wait"))
    (pid,) = await eventually(lambda: lines(log))

    (node,) = await bench.nodes()
    assert node.path.startswith("/extensions/kit.read-")
    assert node.detail == {"phase": "Running", "pid": int(pid), "session": "s"}
    release_the(log)
    await result
    assert await bench.nodes() == []


async def test_with_every_slot_taken_a_call_is_refused(bench, home, log):
    set_policy(home, "limits.slots = 1")
    first = await bench.start(*doing("read", log, "wait"))
    await eventually(lambda: lines(log))

    assert (await bench.call(*doing("write", log, "return"), session="t"))["code"] == "RATE_LIMITED"
    assert await bench.outcomes("t") == [] and await bench.decisions("t") == []
    release_the(log)
    await first


async def test_shutdown_lets_a_running_effect_finish(home, kit, log):
    async with bench_at(home) as bench:
        (await bench.start(*doing("write", log, "wait"))).cancel()
        await eventually(lambda: lines(log))
        asyncio.get_running_loop().call_later(0.3, release_the, log)

    async with bench_at(home) as bench:
        (ended,) = await eventually(lambda: bench.events("turn.ended"))
    assert ended["output"] == "done, version 1" and len(lines(log)) == 1


@pytest.mark.usefixtures("no_sandbox")
async def test_shutdown_cleans_up_a_call_that_outlasts_its_timeout(home, kit, log):
    async with bench_at(home, shutdown_timeout=1) as bench:
        (await bench.start(*doing("write", log, "family"))).cancel()
        pids = await family(log)

    assert not any(map(is_alive, pids))
    async with bench_at(home) as bench:
        assert await eventually(bench.runtime.pending)


async def test_any_language_can_speak_the_control_channel(bench, home, tmp_path):
    (folder := tmp_path / "plain").mkdir()
    (folder / MANIFEST).write_text(
        'name = "plain"\nversion = "1"\nrun = ["sh", "main.sh"]\n[commands.start]\nkind = "read"'
    )
    (folder / "main.sh").write_text(
        """echo '{"type": "ready", "protocol": 1}' >&3
        read -r start <&3
        printf '{"type": "result", "value": %s}\\n' "$start" >&3"""
    )
    install(home, folder)

    start = await bench.call("plain.start", {})

    assert start == {
        "type": "start",
        "command": "start",
        "input": {},
        "settings": {},
        "action_id": None,
    }
