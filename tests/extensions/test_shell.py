"""`tenure ext`, `tenure x` and `tenure audit`, run as a user runs them."""

import asyncio
import json
import os
import pty
import select
import shlex
import signal
import subprocess
import termios
from contextlib import contextmanager

import pytest
from click.testing import CliRunner

from tenure.cli.main import tenure
from tenure.extensions.install.installer import Installer
from tenure.extensions.manifest import MANIFEST
from tenure.host.endpoint import find_endpoint
from tenure.host.host import Host
from tenure.host.settings import load_settings
from tests.extensions.agents import bench_at
from tests.extensions.support import (
    TENURE,
    cli,
    edit,
    environment,
    ext,
    hello,
    is_alive,
    lines,
    outer_pid,
    printed,
    running,
    set_policy,
    signed_archive,
)
from tests.support.waiting import until

BANK = '[resources.bank]\nurl = "https://bank.test"\n'
CONSENT = BANK + '[[allow]]\nsubject = "local"\ncommand = "kit.send"\nconsent = 600\n'


class Screen:
    def __init__(self, descriptor):
        self.descriptor, self.text = descriptor, ""

    def shows(self, words):
        def has_appeared():
            while select.select([self.descriptor], [], [], 0)[0]:
                self.text += os.read(self.descriptor, 4096).decode(errors="replace")
            return words in self.text

        return until(has_appeared)

    def type(self, line):
        os.write(self.descriptor, f"{line}\n".encode())


@contextmanager
def at_a_terminal(home, *args):
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    try:
        with running([*TENURE, *args], env=environment(home, TERM="xterm"), **streams) as process:
            yield process, Screen(ours)
    finally:
        os.close(ours)
        os.close(theirs)


def in_background(home, *args):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return running([*TENURE, *args], env=environment(home), text=True, **pipes)


def audit(home):
    """The broker's decisions."""
    records = map(json.loads, printed(home, "audit", "--json").splitlines())
    return [record for record in records if record["stage"] != "change"]


def test_a_new_extension_runs_once_it_is_allowed_and_until_it_is_revoked(tmp_path):
    home = tmp_path / "new home"

    def greet():
        return cli(None, "x", "hello", "greet", "--name", "Ada", "--home", home, check=False)

    ext(home, "init", "hello")
    ext(home, "install", "./hello")
    before = greet()
    ext(home, "allow", "hello")
    allowed = greet()
    ext(home, "revoke", "hello")

    assert (allowed.returncode, allowed.stdout, allowed.stderr) == (0, "Hello, Ada!\n", "")
    for refused in (before, greet()):
        assert (refused.returncode, refused.stdout) == (77, "")
        assert "`tenure ext allow hello`" in refused.stderr
    records = audit(home)
    assert [record["decision"] for record in records] == ["deny", "allow", "deny"]
    wanted = {"subject": "local", "command": "hello.greet", "resource": None, "session": "shell"}
    assert wanted.items() <= records[2].items() and "revoked" in records[2]["reason"]
    assert home.stat().st_mode & 0o077 == 0


def test_a_publisher_packs_and_signs_and_an_operator_trusts_and_installs(home, tmp_path):
    hello(tmp_path / "hello")
    packed = json.loads(ext(home, "pack", "hello", "--json"))
    sign = "sign", packed["archive"], "--key", "acme.pem", "--new-key", "--json"
    ext(home, "trust", "acme", json.loads(ext(home, *sign))["key"])
    ext(home, "install", packed["archive"], "--digest", packed["digest"])

    (listed,) = json.loads(ext(home, "list", "--json"))
    assert (listed["digest"], listed["access"]) == (packed["digest"], "by policy only")


def test_a_download_shows_a_progress_bar_at_a_terminal(home, tmp_path, site, key):
    signed_archive(hello(tmp_path / "hello"), key, site.folder / "hello.tar.gz")
    with at_a_terminal(home, "ext", "install", f"{site.url}/hello.tar.gz") as (_, screen):
        assert screen.shows("Downloading") and screen.shows("install hello 0.1.0")


def test_options_are_parsed_by_the_manifests_types(home, kit):
    options = "--text", "007", "--times", "3", "--loud", "--tags", "1", "--tags", "b"
    done = cli(home, "x", "kit", "say", *options, "--json")

    result = {"text": "007", "times": 3, "loud": True, "tags": ["1", "b"]}
    assert json.loads(done.stdout) == {"outcome": "succeeded", "result": result}
    assert done.stderr == "printed, and no result\n"
    wrong = cli(home, "x", "kit", "echo", "--text", "", "--times", "many", check=False)
    assert "times: 'many' is not of type 'integer'" in wrong.stderr


def test_in_a_pipe_bytes_stay_data_and_a_question_is_a_refusal(home, kit, log):
    done = cli(home, "x", "kit", "upper", input=b"ab\xff\x00\x1b[31m\r\n")
    assert (done.stdout, done.stderr) == (b"AB\xff\x00\x1b[31M\r\n", b"a diagnostic\n")

    set_policy(home, CONSENT)
    for command in (["ask"], ["send", "--log", log]):
        refused = cli(home, "x", "kit", *command, input="y\n", check=False)
        assert (refused.returncode, refused.stdout) == (77, "") and "no terminal" in refused.stderr
    assert not lines(log)


def test_a_passthrough_gets_every_word_and_gives_its_exit_status(home, kit):
    words = "--help", "--", "--json", "--home", home
    done = cli(home, "x", "kit", "sh", "-c", 'echo "$@"; exit 3', "sh", *words, check=False)

    assert (done.returncode, done.stdout, done.stderr) == (
        3,
        f"--help -- --json --home {home}\n",
        "",
    )


def test_calls_can_be_piped_into_each_other(home, kit):
    x = shlex.join([*TENURE, "x", "kit"])
    pipeline = f"{x} sh -c 'yes | head -n 100000' | {x} upper | {x} sh -c 'uniq -c'"

    output = subprocess.check_output(pipeline, shell=True, env=environment(home), timeout=120)

    assert output.split() == [b"100000", b"Y"]


def test_a_call_goes_to_the_host_that_is_serving_the_home(home, tmp_path, kit, log):
    (tmp_path / "app.py").write_text("async def agent(turn): pass")
    with in_background(home, "serve", "app.py:agent") as host:
        until(lambda: find_endpoint(home))
        assert cli(home, "x", "kit", "upper", input="piped").stdout == "PIPED"

        with in_background(home, "x", "kit", "read", "--log", log, "--how", "wait"):
            pid = outer_pid(*until(lambda: lines(log)), log.parent)
            assert "kit.read" in printed(home, "tree")
        until(lambda: not is_alive(pid))  # Its caller was killed.
        assert host.poll() is None


def test_a_call_goes_to_a_tenure_run_that_holds_the_home(home, tmp_path, kit):
    (tmp_path / "app.py").write_text("async def agent(turn): return turn.text")
    with in_background(home, "run", "app.py:agent") as host:
        until(lambda: find_endpoint(home))
        assert cli(home, "x", "kit", "upper", input="piped").stdout == "PIPED"

        assert host.communicate("still here\n")[0] == "still here\n" and host.returncode == 0


async def test_a_call_goes_to_a_program_that_listens(home, kit):
    async with bench_at(home, listen="127.0.0.1:0") as bench:
        done = await asyncio.to_thread(cli, home, "x", "kit", "upper", input="piped")

        assert done.stdout == "PIPED" and await bench.outcomes("shell") == ["succeeded"]


def test_at_a_terminal_tenure_asks_the_questions(home, kit, log):
    set_policy(home, CONSENT)
    with at_a_terminal(home, "x", "kit", "ask") as (process, screen):
        screen.shows("Which one?")
        screen.type("the blue")
        assert screen.shows("You said the blue.") and process.wait() == 0
    with at_a_terminal(home, "x", "kit", "look") as (process, screen):
        assert screen.shows('"terminal":false') and process.wait() == 0
    with at_a_terminal(home, "x", "kit", "send", "--log", log) as (process, screen):
        assert screen.shows("https://bank.test") and screen.shows("[y/N]") and not lines(log)
        screen.type("y")
        assert screen.shows("done, version 1") and process.wait() == 0


def test_a_terminal_whose_user_is_no_approver_waits_for_one(home, kit, log):
    set_policy(home, CONSENT + 'approvers = "token:boss"')
    with at_a_terminal(home, "x", "kit", "send", "--log", log) as (process, screen):
        screen.shows("Waiting for someone else's consent")
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130 and not lines(log)


def test_a_terminal_is_lent_to_a_passthrough_and_taken_back_as_it_was(home, kit):
    script = 'read line; stty raw -echo; echo "got $line"; sleep 600'
    with at_a_terminal(home, "x", "kit", "sh", "-c", script) as (process, screen):
        screen.type("this")
        screen.shows("got this")
        process.send_signal(signal.SIGINT)

        assert screen.shows("cancelled") and process.wait() == 130
        assert termios.tcgetattr(screen.descriptor)[3] & termios.ECHO


def test_ctrl_c_cancels_a_flooding_call_that_no_one_reads(home, kit, log):
    with running(
        [*TENURE, "x", "kit", "read", "--log", log, "--how", "flood"],
        env=environment(home),
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as process:
        pid = outer_pid(*until(lambda: lines(log)), log.parent)
        process.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGINT)

        assert process.wait() == 130 and not is_alive(pid)


def test_a_call_whose_caller_was_killed_is_not_started_again(home, kit, log):
    with in_background(home, "x", "kit", "put", "--log", log, "--how", "wait"):
        until(lambda: lines(log))

    assert cli(home, "x", "kit", "upper", input="next").stdout == "NEXT"
    assert len(lines(log)) == 1


def test_a_killed_callers_uncertain_effect_blocks_no_later_call(home, kit, log):
    mine = "x", "--session", "mine", "kit"
    with in_background(home, *mine, "write", "--log", log, "--how", "wait"):
        until(lambda: lines(log))

    assert cli(home, *mine, "upper", input="next").stdout == "NEXT"
    assert "kit.write" in printed(home, "pending") and len(lines(log)) == 1


def test_with_every_slot_taken_no_call_is_recorded(home, kit, log):
    set_policy(home, "limits.slots = 1")
    with in_background(home, "x", "kit", "read", "--log", log, "--how", "wait") as first:
        until(lambda: lines(log))
        refused = cli(home, "x", "kit", "look", check=False)
        log.with_suffix(".go").touch()
        first.wait()

    assert refused.returncode == 77 and "RATE_LIMITED" in refused.stderr
    sessions = printed(home, "sessions", "--json")
    assert "shell:2" not in sessions and len(audit(home)) == 1


def test_a_call_spends_its_sessions_budget(home, kit, log):
    set_policy(home, BANK)

    def send(cents):
        options = "--session", "petty cash", "--budget", "cents=10"
        return cli(home, "x", *options, "kit", "send", "--log", log, "--cents", cents, check=False)

    assert [send(cents).returncode for cents in (7, 7, 3)] == [0, 77, 0]
    assert len(lines(log)) == 2


def test_help_and_completion_run_no_code_and_print_no_escape_sequence(home, tmp_path, kit):
    (kit / "main.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit(kit / MANIFEST, "Any text.", r"Any \u001b[2Jtext.")
    Installer(home).update("kit")

    def say(*args, **variables):
        variables["TENURE_HOME"] = str(home)
        return CliRunner().invoke(tenure, args, env=variables, prog_name="tenure").stdout

    def complete(line):
        words = {"COMP_WORDS": line, "COMP_CWORD": str(len(line.split()) - 1)}
        return say(_TENURE_COMPLETE="bash_complete", **words).split()

    assert "kit" in say("x", "--help")
    assert "Give back what was given." in say("x", "kit", "--help")
    assert r"Any \x1b[2Jtext." in say("x", "kit", "echo", "--help")
    assert complete("tenure x k") == ["plain,kit"]
    assert complete("tenure x kit ec") == ["plain,echo"]
    assert complete("tenure x kit echo --mood g") == ["plain,glad"]
    assert not (tmp_path / "ran").exists()


def test_describe_is_a_call_with_rights_of_its_own(home, tmp_path):
    Installer(home).install(str(hello(tmp_path / "hello")))
    ext(home, "allow", "hello")
    assert "--for describe" in cli(home, "ext", "describe", "hello", check=False).stderr

    ext(home, "allow", "hello", "--for", "describe")
    described = json.loads(cli(home, "ext", "describe", "hello").stdout)

    assert described["commands"]["greet"]["signature"] == "(name: str) -> str"


def test_allowing_one_operation_allows_no_other_and_lifts_no_revocation(home, kit):
    def decisions(command):
        asked = [ext(home, "explain", "kit", command, "--for", each, "--json") for each in both]
        return [json.loads(answer)["decision"] for answer in asked]

    both = "run", "reconcile"
    ext(home, "allow", "kit", "--by-policy")
    ext(home, "allow", "kit", "put")
    ext(home, "revoke", "kit", "read")
    ext(home, "allow", "kit", "--for", "reconcile")

    assert decisions("write") == ["deny", "allow"]
    assert decisions("put") == ["allow", "allow"]
    assert decisions("read") == ["deny", "deny"]
    ext(home, "revoke", "kit")
    with pytest.raises(AssertionError, match="would not lift"):
        ext(home, "allow", "kit", "--for", "reconcile")


def test_explain_says_why_and_records_nothing(home, kit):
    set_policy(home, CONSENT + "limit.cents = 50")

    def explain(*args):
        return json.loads(ext(home, "explain", "kit", "send", *args, "--json"))

    assert explain()["decision"] == "allow" and "allow rule 1" in explain()["reason"]
    assert "permits 50 at a time" in explain("--spend", "cents=51")["reason"]
    assert explain("--subject", "token:ci")["decision"] == "deny"
    assert audit(home) == []


def test_a_bad_policy_stops_a_command_with_status_78(home, kit):
    set_policy(home, "\n[[allow]]\nsubject = 5")
    done = cli(home, "x", "kit", "look", check=False)

    assert (done.returncode, done.stdout) == (78, "") and "line 3" in done.stderr


@pytest.mark.parametrize("guess", ["0" * 32, "../lock"])
async def test_an_input_cannot_pass_for_a_call_from_the_shell(home, kit, log, guess):
    async with Host({}, load_settings({"home": home}), takes_tool_calls=True) as host:
        session = host.runtime().session("shell", agent="tenure.tools")
        order = {"tool": "kit.write", "arguments": {"log": str(log)}, "ticket": guess}
        result = await session.result((await session.send(order)).input_id)

    assert result.outcome == "failed" and not lines(log)
