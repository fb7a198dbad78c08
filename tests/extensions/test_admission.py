"""The check just before sending. `kit.send` appends to `log` only once it is admitted."""

import asyncio
import json
import os
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import pytest
import secretstorage

import tenure
from tenure.adapters.sqlite.store import SqliteStore
from tenure.extensions.run import runner
from tenure.ports.store import StoreDown
from tests.extensions.agents import bench_at
from tests.extensions.support import cli, grants_of, install, lines, running, serving, set_policy
from tests.support.servers import free_port, program
from tests.support.waiting import eventually, until

BANK = '[resources.bank]\nurl = "https://bank.test"\n'
RULE = '[[allow]]\nsubject = "local"\ncommand = "*"\n'
BUDGET = {"budget": {"cents": 10}}


@pytest.fixture(autouse=True)
def _bank(home):
    set_policy(home, BANK)


@pytest.fixture
def gate(tmp_path):
    """While it exists, a command that is given it waits just short of asking for admission."""
    (tmp_path / "gate").touch()
    return tmp_path / "gate"


def send(log, **more):
    return "kit.send", {"log": str(log), **{name: str(value) for name, value in more.items()}}


async def at_the_gate(bench, log, gate):
    result = await bench.start(*send(log, gate=gate), **BUDGET)
    await eventually(lambda: lines(gate))
    return result


async def assert_nothing_sent(bench, log, error, code, words):
    assert (error["outcome"], error["code"]) == ("rejected", code), error
    assert words in error["message"]
    assert not lines(log) and not await bench.runtime.pending()
    assert await bench.budget() == {"cents": 10}


async def test_an_admitted_action_is_audited_first_and_spends_its_budget(bench, log):
    assert await bench.call(*send(log), **BUDGET) == "done, version 1"

    assert await bench.decisions() == [("dispatch", "allow"), ("action", "allow")]
    assert [(await bench.events("broker.decided"))[1]["action_id"]] == lines(log)
    assert await bench.budget() == {"cents": 9}


async def test_nothing_is_sent_if_access_is_revoked_between_prepare_and_admit(
    bench, home, log, gate
):
    result = await at_the_gate(bench, log, gate)
    await asyncio.to_thread(cli, home, "ext", "revoke", "kit")
    gate.unlink()

    await assert_nothing_sent(bench, log, (await result).output, "PERMISSION_DENIED", "revoked")
    assert await bench.decisions() == [("dispatch", "allow"), ("action", "deny")]


async def test_nothing_is_sent_if_the_target_moves_after_prepare(bench, home, log, gate):
    result = await at_the_gate(bench, log, gate)
    set_policy(home, BANK.replace("bank.test", "elsewhere.test"))
    gate.unlink()

    await assert_nothing_sent(bench, log, (await result).output, "PERMISSION_DENIED", "address")


async def test_nothing_is_sent_by_a_call_that_is_already_finishing(bench, log, gate, monkeypatch):
    monkeypatch.setattr(runner, "GRACE_SECONDS", 60)
    result = await at_the_gate(bench, log, gate)
    (node,) = await bench.nodes()
    await bench.runtime.kill(node.path)  # SIGTERM makes the command hurry on and ask.

    assert (await result).output["outcome"] == "cancelled"
    assert not lines(log) and await bench.budget() == {"cents": 10}
    assert "finishing" in (await bench.events("broker.decided"))[-1]["reason"]


async def test_a_cancel_gives_an_action_in_flight_time_to_finish(bench, log, monkeypatch):
    monkeypatch.setattr(runner, "IN_FLIGHT_SECONDS", 60)
    result = await bench.start(*send(log, how="wait"))
    await eventually(lambda: lines(log))
    await bench.runtime.session("s").interrupt()
    log.with_suffix(".go").touch()

    assert (await result).outcome == "cancelled"
    assert await bench.outcomes() == ["succeeded"] and not await bench.runtime.pending()


async def test_consent_is_an_approval_of_the_fixed_target_and_payload(bench, home, log):
    set_policy(home, BANK + RULE + "consent = 600")
    result = await bench.start(*send(log), **BUDGET)
    (pending,) = await eventually(bench.runtime.pending)

    assert pending.preview["target"] == "https://bank.test"
    assert pending.preview["payload"]["log"] == str(log)
    assert await bench.budget() == {"cents": 10}, "preparing holds nothing"
    await bench.runtime.session("s").deny(pending.id)
    await assert_nothing_sent(bench, log, (await result).output, "PERMISSION_DENIED", "consent")

    result = await bench.start(*send(log))
    (pending,) = await eventually(bench.runtime.pending)
    await bench.runtime.session("s").approve(pending.id)
    assert (await result).output == "done, version 1"


async def test_nothing_is_sent_once_consent_has_expired(home, kit, log):
    set_policy(home, BANK + RULE + "consent = 0.2")
    async with bench_at(home) as bench:
        (await bench.start(*send(log), **BUDGET)).cancel()
        (pending,) = await eventually(bench.runtime.pending)
    async with tenure.open({}, home=home) as operator:
        await operator.session("s").approve(pending.id)
    expiry = time.time() + 0.2
    await eventually(lambda: time.time() > expiry)

    async with bench_at(home) as bench:
        (ended,) = await eventually(lambda: bench.events("turn.ended"))
        await assert_nothing_sent(bench, log, ended["output"], "PERMISSION_DENIED", "expired")


async def test_nothing_is_sent_while_the_audit_write_fails(bench, home, log, gate, monkeypatch):
    append, refused = SqliteStore.append, []

    def failing(store, appends):
        if any(event.type == "broker.decided" for each in appends for event in each.events):
            refused.append(appends)
            raise StoreDown("The disk is full.")
        return append(store, appends)

    result = await at_the_gate(bench, log, gate)
    with monkeypatch.context() as patch:
        patch.setattr(SqliteStore, "append", failing)
        gate.unlink()
        await eventually(lambda: len(refused) > 2)
        assert not lines(log)
        grants_of(home).revoke("kit")

    # The allow is committed after the revocation, and the check that comes last overrules it.
    await assert_nothing_sent(bench, log, (await result).output, "PERMISSION_DENIED", "revoked")
    assert (await bench.decisions())[1:] == [("action", "allow"), ("action", "deny")]


async def test_a_guarantee_that_the_resource_lacks_is_rejected(bench, log):
    error = await bench.call("kit.send-if", {"log": str(log)}, **BUDGET)

    await assert_nothing_sent(bench, log, error, "UNSUPPORTED_CAPABILITY", "idempotency")


async def test_a_precondition_is_checked_at_admission(bench, home, log):
    set_policy(home, BANK + 'guarantees = ["idempotency"]')
    log.with_suffix(".sold").touch()
    error = await bench.call("kit.send-if", {"log": str(log)}, **BUDGET)
    await assert_nothing_sent(bench, log, error, "PERMISSION_DENIED", "precondition")

    log.with_suffix(".sold").unlink()
    assert await bench.call("kit.send-if", {"log": str(log)}) == "done, version 1"


async def test_consent_to_an_action_covers_its_precondition(bench, home, log):
    set_policy(home, BANK + 'guarantees = ["idempotency"]\n' + RULE + "consent = 600")
    result = await bench.start("kit.send-if", {"log": str(log)})
    (pending,) = await eventually(bench.runtime.pending)
    await bench.runtime.session("s").approve(pending.id)

    assert (await result).output == "done, version 1"


@pytest.mark.parametrize("kind", ["a program that fails", "a wrong result"])
async def test_any_failure_after_admission_is_uncertain_and_holds_its_budget(bench, log, kind):
    program = "kit.bank-sh", {"args": ["-c", f"echo sent > '{log}'; exit 52"]}
    order = send(log, how="garble") if kind == "a wrong result" else program
    (await bench.start(*order, **BUDGET)).cancel()

    (pending,) = await eventually(bench.runtime.pending)
    assert (pending.kind, pending.name) == ("confirmation", order[0])
    assert len(lines(log)) == 1 and await bench.budget() == {"cents": 9}


async def test_damaged_logins_decide_nothing_and_that_is_audited(bench, home, log):
    set_policy(home, BANK + '[logins.corp]\nissuer = "https://id.test"\nclient_id = "c"')
    (home / "extensions" / "logins.json").write_text("{")
    error = await bench.call(*send(log), **BUDGET)

    await assert_nothing_sent(bench, log, error, "DEPENDENCY_UNAVAILABLE", "cannot be read")
    assert await bench.decisions() == [("prepare", "undecided")]


async def test_a_credential_reaches_the_command_and_never_the_log(bench, home, log, monkeypatch):
    set_policy(home, BANK + 'secret = "env:BANK_KEY"')
    monkeypatch.setenv("BANK_KEY", "hunter-two")

    assert await bench.call(*send(log, how="tell")) == "I hold [redacted]"
    assert lines(log) == ["hunter-two"]
    assert not any(b"hunter-two" in file.read_bytes() for file in home.glob("tenure.db*"))


@pytest.fixture
def keyring(tmp_path, monkeypatch):
    """GNOME Keyring, unlocked, on a message bus of its own that can start no prompter."""
    (config := tmp_path / "bus.conf").write_text(
        "<busconfig><type>session</type><listen>unix:tmpdir=/tmp</listen>"
        '<policy context="default"><allow own="*"/><allow send_destination="*"/>'
        '<allow receive_sender="*"/></policy></busconfig>'
    )
    bus_command = [program("dbus-daemon"), f"--config-file={config}", "--nofork", "--print-address"]
    with running(bus_command, stdout=subprocess.PIPE, text=True) as bus:
        monkeypatch.setenv("DBUS_SESSION_BUS_ADDRESS", bus.stdout.readline().strip())
        private = {name: str(tmp_path) for name in ("HOME", "XDG_DATA_HOME", "XDG_RUNTIME_DIR")}
        daemon_path = program("gnome-keyring-daemon")
        libraries = daemon_path.parent.parent.glob("lib/*-linux-gnu")  # if it was only unpacked
        private["LD_LIBRARY_PATH"] = os.pathsep.join(map(str, libraries))
        command = [daemon_path, "--foreground", "--unlock", "--components=secrets"]
        with running(command, stdin=subprocess.PIPE, env=os.environ | private) as daemon:
            daemon.stdin.write(b"password")
            daemon.stdin.close()

            def collection():
                try:
                    return secretstorage.Collection(connection)
                except secretstorage.SecretStorageException:
                    return None

            connection = secretstorage.dbus_init()
            yield until(collection)
            connection.close()


async def test_nothing_is_sent_when_the_keyring_is_locked(bench, home, tmp_path, log, keyring):
    store = 'credentials.store = "keyring.backends.SecretService.Keyring"\n'
    set_policy(home, store + BANK + 'secret = "stored"')
    error = await bench.call(*send(log), **BUDGET)
    await assert_nothing_sent(bench, log, error, "UNAUTHENTICATED", "tenure login bank")
    await asyncio.to_thread(cli, home, "login", "bank", input="hunter-two\n")
    await bench.call(*send(tmp_path / "told", how="tell"), session="t")
    assert lines(tmp_path / "told") == ["hunter-two"]

    keyring.lock()
    error = await bench.call(*send(log))

    await assert_nothing_sent(bench, log, error, "DEPENDENCY_UNAVAILABLE", "keyring is locked")
    assert [d for stage, d in await bench.decisions() if stage == "action"] == [
        "login_required",
        "undecided",
    ]


def test_a_machine_with_no_keyring_gets_an_explicit_refusal(home):
    set_policy(home, BANK + 'secret = "stored"')
    no_keyring = {"PYTHON_KEYRING_BACKEND": "keyring.backends.fail.Keyring"}

    done = cli(home, "login", input="hunter-two", env=no_keyring, check=False)

    assert done.returncode == 1 and 'store = "file"' in done.stderr


class DecisionService(BaseHTTPRequestHandler):
    def do_POST(self):
        service = self.server.service
        question = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        service.asked.append(question)
        if question["stage"] == "action":
            service.may_answer.wait(120)
        self.send_response(service.status)
        self.end_headers()
        self.wfile.write(json.dumps(service.answer).encode())

    def log_message(self, *_):
        pass


def ask_service(home, url, timeout=60):
    set_policy(home, f'{BANK}[service]\nurl = "{url}"\ntimeout = {timeout}\n{RULE}service = true')


@pytest.fixture
def service(home):
    with serving(DecisionService) as server:
        service = server.service = SimpleNamespace(
            url=server.url, asked=[], status=200, answer={"decision": "allow"}
        )
        service.may_answer = threading.Event()
        service.may_answer.set()
        ask_service(home, server.url)
        yield service
        service.may_answer.set()


async def test_an_outside_decision_is_used_once_and_nothing_stands_in_for_it(
    bench, home, tmp_path, log, service
):
    assert await bench.call(*send(tmp_path / "sent"), session="t") == "done, version 1"
    assert [question["stage"] for question in service.asked] == ["dispatch", "action"]
    assert service.asked[1]["subjects"] == ["local"] and service.asked[1]["spend"] == {"cents": 1}

    service.answer = {"decision": "deny", "reason": "Not on Fridays."}
    error = await bench.call(*send(log), **BUDGET)
    await assert_nothing_sent(bench, log, error, "PERMISSION_DENIED", "Not on Fridays")

    for service.status, service.answer in [(500, {"decision": "allow"}), (200, {"decision": 1})]:
        error = await bench.call(*send(log))
        await assert_nothing_sent(bench, log, error, "DEPENDENCY_UNAVAILABLE", "service failed")


async def test_nothing_is_sent_when_the_decision_service_is_down(bench, home, log):
    ask_service(home, f"http://127.0.0.1:{free_port()}")
    error = await bench.call(*send(log), **BUDGET)

    await assert_nothing_sent(bench, log, error, "DEPENDENCY_UNAVAILABLE", "service failed")
    assert await bench.decisions() == [("dispatch", "undecided")]


async def test_nothing_is_sent_when_the_decision_service_answers_late(bench, home, log, service):
    ask_service(home, service.url, timeout=1)
    service.may_answer.clear()
    error = await bench.call(*send(log), **BUDGET)
    service.may_answer.set()

    await assert_nothing_sent(bench, log, error, "DEPENDENCY_UNAVAILABLE", "too late")


async def test_a_revocation_beats_an_older_allow_however_late_that_arrives(
    bench, home, kit, log, service
):
    service.may_answer.clear()
    result = await bench.start(*send(log), **BUDGET)
    await eventually(lambda: len(service.asked) == 2)
    grants_of(home).revoke("kit")
    install(home, kit)  # Allowing it anew does not revive the answer to the old question.
    service.may_answer.set()

    await assert_nothing_sent(bench, log, (await result).output, "PERMISSION_DENIED", "revoked")


async def test_an_answer_is_reused_only_within_its_stated_limit(bench, home, kit, service):
    service.answer["reuse"] = {"seconds": 600, "uses": 3}
    counts = []
    for text in "aaaab":
        await bench.call("kit.echo", {"text": text})
        counts.append(len(service.asked))
    grants_of(home).revoke("kit")
    install(home, kit)
    await bench.call("kit.echo", {"text": "b"})

    assert [*counts, len(service.asked)] == [1, 1, 1, 2, 3, 4]


async def only_reads(question):
    return {"decision": "deny" if question["resource"] else "allow"}


async def test_a_decision_service_can_be_a_function(bench, home, log):
    set_policy(home, f'{BANK}[service]\nadapter = "{__name__}:only_reads"\n{RULE}service = true')

    assert (await bench.call("kit.echo", {"text": "hi"}, **BUDGET))["text"] == "hi"
    error = await bench.call(*send(log))
    await assert_nothing_sent(bench, log, error, "PERMISSION_DENIED", "service refuses")
