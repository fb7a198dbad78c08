"""`tenure demo`: the four policies, then a real kill in the middle of a refund."""

from __future__ import annotations

import asyncio
import shlex
import signal
import sys
import tempfile
from pathlib import Path

import click
from rich.text import Text

from tenure.api.runtime import Runtime
from tenure.cli.demo import support
from tenure.cli.demo.support import CUSTOMER, REQUEST_ID, SupportAgent, ledger_in, refunds_in
from tenure.cli.describe import indented, print_lines, question_lines
from tenure.cli.options import FOLDER
from tenure.cli.sessions.report import load_report
from tenure.kernel.errors import CannotStart, InternalError
from tenure.kernel.results import Admission, Policy, Receipt

_MESSAGES = ("delivery", "returns", "prices")
_PAUSE_SECONDS = 1.2


@click.command()
@click.option(
    "--home",
    type=FOLDER,
    help="A new folder for the demo's store and ledger.  [default: a temporary one]",
)
@click.option("--console", is_flag=True, help="Keep a busy system running, in the web console.")
@click.option("--print", "print_only", is_flag=True, help="With --console, open no browser.")
def demo(home: Path | None, console: bool, print_only: bool) -> None:
    """Watch a support agent survive kill -9 in the middle of a refund."""
    if home and home.exists() and any(home.iterdir()):
        raise CannotStart(f"{home} is not empty.", "Give the demo a new folder, or no --home.")
    home = home or Path(tempfile.mkdtemp(prefix="tenure-demo-"))
    if console:
        from tenure.cli.demo.shop import run_shop

        asyncio.run(run_shop(home, print_only))
    else:
        asyncio.run(_demo(home))


async def _demo(home: Path) -> None:
    await _heading("1. A session runs one turn at a time. A policy says what else happens.")
    agent = SupportAgent(home)
    async with agent.host() as host:
        _say("Three messages are sent at once, under each policy:")
        for policy in Policy:
            await _show_policy(host.runtime(), agent, policy)

    await _heading("2. A customer wants a refund, and the process dies halfway.")
    await _kill_in_mid_refund(home)

    await _heading("3. A new process opens the same home.")
    agent = SupportAgent(home)
    async with agent.host() as host:
        runtime = host.runtime()
        report = await load_report(runtime, CUSTOMER)
        print_lines(report.timeline())
        await _heading("4. Tenure cannot know whether the money moved, so it asks.")
        (question,) = report.pending
        print_lines(Text("   ") + line for line in question_lines(question))
        (entry,) = (each for each in refunds_in(home) if each["key"] == question.action_id)
        _say(f"The ledger has that action id, as {entry['reference']}, so the answer is: done.")
        session = runtime.session(CUSTOMER)
        await session.resolve(question.id, "done", entry["reference"])
        _say(f"The agent finishes: {(await session.result(REQUEST_ID)).output}", "green")
        _say(f"Calls that ran again: {', '.join(agent.ran) or 'none'}. The rest came from the log.")

    await _heading(f"5. Refunds in the ledger: {len(refunds_in(home))}")
    _say(f"{ledger_in(home)}\n{ledger_in(home).read_text()}")
    _say(f"\nLook around: tenure show {CUSTOMER} --home {shlex.quote(str(home))}", "cyan")


async def _show_policy(runtime: Runtime, agent: SupportAgent, policy: Policy) -> None:
    session = runtime.session(policy.value)
    agent.may_answer.clear()
    receipts = [await session.send(text, input_id=text, policy=policy) for text in _MESSAGES]
    agent.may_answer.set()
    _say(f"\n{policy}", "cyan")
    for receipt in receipts:
        if receipt.status is Admission.REJECTED:
            ending = f"{receipt.code}: {receipt.reason}"
        else:
            result = await session.result(receipt.input_id)
            ending = f"{result.outcome}: {result.output or result.error}"
        _say(f"  {receipt.input_id:<10}{_receipt_words(receipt):<25}{ending}")


def _receipt_words(receipt: Receipt) -> str:
    if receipt.merged_into:
        return f"{receipt.status} into {receipt.merged_into}"
    return f"{receipt.status}, position {receipt.position}" if receipt.position else receipt.status


async def _kill_in_mid_refund(home: Path) -> None:
    process = await asyncio.create_subprocess_exec(sys.executable, "-m", support.__name__, home)
    try:
        _say(f"Process {process.pid} looks up the order, gets approval, and calls the bank.")
        while not refunds_in(home):
            if process.returncode is not None:
                raise InternalError("The demo's process ended early.", "Its error is above.")
            await asyncio.sleep(0.02)
        _say("The bank has written the refund to its ledger, but has not replied yet.")
    finally:
        if process.returncode is None:
            process.kill()
        status = await process.wait()
    _say(f"kill -9 {process.pid}: it died of {signal.Signals(-status).name}.", "red")


async def _heading(text: str) -> None:
    """Prints a heading. At a terminal it first leaves a moment to read what came before."""
    if sys.stdout.isatty() and not text.startswith("1."):
        await asyncio.sleep(_PAUSE_SECONDS)
    print_lines([Text(), Text(text, "bold")])


def _say(text: str, style: str = "") -> None:
    print_lines(indented(text, 3, style))
