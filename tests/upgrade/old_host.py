"""Runs in an old release: leaves each case unfinished, and then stops or is killed."""

import asyncio
import os
import signal
import sys
import time
import traceback
from pathlib import Path

WEEK = 7 * 86_400


def set_the_clock_back():
    """Whenever the data is opened, a deadline that was a day away has long passed."""
    now = time.time
    time.time = lambda: now() - WEEK


def hide_paths():
    """Tracebacks are stored under checksums, so their paths cannot be taken out later."""
    format_frame = traceback.StackSummary.format_frame_summary

    def without_folders(summary, frame):
        return format_frame(summary, frame).replace(frame.filename, Path(frame.filename).name)

    traceback.StackSummary.format_frame_summary = without_folders


async def main(source, ending):
    import tenure
    from tenure.cli.main import tenure as command
    from tests.upgrade.case import Ledger
    from tests.upgrade.hosting import CASES, hosted

    assert Path(tenure.__file__).is_relative_to(source), tenure.__file__
    Path("cases.txt").write_text("".join(f"{name}\n" for name in CASES))
    ledger = Ledger(Path("ledger.jsonl"))
    settings = {"cancel_timeout": 600, "shutdown_timeout": 1, "lease_ttl": 10}
    async with hosted(CASES, ledger, upgraded=False, **settings) as (runtime, cases):
        pruned = cases.pop("PrunedWithAFailedTurn")
        await pruned.before(pruned.session(runtime))
        prune = ["prune", "--older-than", "0", "--archives", "archives"]
        await asyncio.to_thread(command.main, prune, standalone_mode=False)
        await asyncio.gather(*(case.before(case.session(runtime)) for case in cases.values()))
        if ending == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
    os._exit(0)  # Closing the loop would wait for the agent that swallows its cancellation.


if __name__ == "__main__":
    set_the_clock_back()
    hide_paths()
    asyncio.run(main(*sys.argv[1:]))
