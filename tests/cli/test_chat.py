import signal
import termios
from pathlib import Path

import pexpect
import pytest

from tests.cli.commands import APP, TENURE, reported
from tests.support.waiting import DEADLINE, until


@pytest.fixture
def chat(monkeypatch):
    """Opens the chat on a real pseudo-terminal."""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("PROMPT_TOOLKIT_NO_CPR", "1")
    terminals = []

    def chat(*flags):
        terminal = pexpect.spawn(
            TENURE[0],
            [*TENURE[1:], "run", APP, *flags],
            encoding="utf-8",
            timeout=DEADLINE,
            dimensions=(50, 200),
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        terminals.append(terminal)
        terminal.expect_exact("Ctrl-D leaves")
        return terminal

    yield chat
    for terminal in terminals:
        terminal.close(force=True)


def say(terminal, text, *, expect):
    terminal.send(f"{text}\r")
    terminal.expect_exact(expect)


def status(terminal):
    terminal.expect(pexpect.EOF)
    return terminal.wait()


def test_text_streams_while_the_prompt_takes_the_next_message(chat):
    terminal = chat()
    say(terminal, "wait", expect="aloud")
    say(terminal, "hello", expect="Queued at position 1.")
    Path("open").touch()
    terminal.expect_exact("thinking aloud, and done")
    terminal.expect_exact("1: hello")
    terminal.send("/quit\r")
    assert status(terminal) == 0


def test_an_approval_takes_only_an_answer_typed_after_it_was_asked(chat):
    terminal = chat()
    say(terminal, "wait", expect="aloud")
    say(terminal, "ask 7", expect="Queued")
    terminal.send("yes")
    terminal.expect_exact("yes")
    Path("open").touch()
    terminal.expect_exact("Approve 'refund'?")
    say(terminal, "\rmaybe", expect="That is no answer")
    say(terminal, "n too dear", expect="refused: too dear")


def test_a_sub_agents_approval_is_asked_and_can_be_edited(chat):
    terminal = chat()
    say(terminal, "delegate ask 7", expect="Approve 'refund'?")
    say(terminal, "edit 8", expect="refunded 8")


def test_after_a_kill_it_asks_about_the_effect_and_checks_the_result(chat):
    terminal = chat()
    terminal.send("die 7\r")
    status(terminal)
    terminal = chat()
    terminal.expect_exact("Did effect 'pay' take place?")
    say(terminal, "done 5", expect="returns a JSON string")
    say(terminal, 'done "R-5"', expect="paid R-5")
    assert Path("ledger").read_text() == "7\n"


def test_a_turn_can_be_interrupted_and_a_failed_one_retried(chat):
    terminal = chat()
    say(terminal, "wait", expect="aloud")
    say(terminal, "/interrupt", expect="The turn was interrupted.")
    say(terminal, "fail 7", expect="ValueError: no such order 7")
    Path("mended").touch()
    say(terminal, "/retry", expect="mended\r")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_restores_the_terminal_and_the_turn_goes_on_at_the_next_start(chat, stop):
    terminal = chat()
    say(terminal, "slow 7", expect="working")
    until(Path("waiting").exists)
    terminal.sendintr() if stop is signal.SIGINT else terminal.kill(stop)
    terminal.expect_exact("Stopping")
    until(lambda: termios.tcgetattr(terminal.child_fd)[3] & termios.ICANON)
    Path("open").touch()
    assert status(terminal) == 128 + stop
    assert reported("pending") == []
    chat().expect_exact("paid R-1")
    assert Path("ledger").read_text() == "7\n"


def test_the_next_message_answers_a_question_and_a_misfit_leaves_it_open(chat):
    terminal = chat()
    say(terminal, "book table", expect="Type your answer.")
    say(terminal, "Ada", expect="Answer with a whole number.")
    say(terminal, "many", expect="The answer does not fit")
    say(terminal, "4", expect="Ada, 4")
