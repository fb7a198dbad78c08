"""The process of one measurement: `worker MODULE:FUNCTION ARGUMENTS`."""

import asyncio
import inspect
import json
import pkgutil
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.harness import Case, Figures

OUTPUT = Path("figures.json")


def command_for(case: Case) -> list[str]:
    worker = [sys.executable, "-m", "benchmarks.harness.worker"]
    return [*worker, case.function, json.dumps(case.arguments)]


def in_new_process(measure: Callable[..., Any], /, **arguments: Any) -> Figures:
    """Runs one stage of a measurement in the same directory, with none of this process's memory."""
    subprocess.run(command_for(Case("", measure, **arguments)), check=True)
    figures: Figures = json.loads(OUTPUT.read_text())
    return figures


def until_killed(stage: Callable[..., Any], /, **arguments: Any) -> None:
    """Like `in_new_process`, for a stage that ends by sending itself SIGKILL."""
    status = subprocess.run(command_for(Case("", stage, **arguments))).returncode
    assert status == -signal.SIGKILL, f"{stage.__name__} ended with status {status}"


if __name__ == "__main__":
    function, arguments = sys.argv[1:]
    figures = pkgutil.resolve_name(function)(**json.loads(arguments))
    if inspect.iscoroutine(figures):
        figures = asyncio.run(figures)
    OUTPUT.write_text(json.dumps(figures))
