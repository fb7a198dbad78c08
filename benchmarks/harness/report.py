"""Results as Markdown tables and as JSON."""

import os
import platform
from collections.abc import Sequence
from dataclasses import asdict
from importlib import metadata
from typing import Any

import psutil

from benchmarks.harness.runner import Run, Series, Verdict

_PACKAGES = {"tenure", "apsw", "psycopg", "dbos", "langgraph", "temporalio", "restate-sdk"}


def number(value: float) -> str:
    """Three significant digits, and whole numbers in full."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def summary(series: Series, metric: str) -> str:
    """The median, then the range if the rounds differed."""
    if metric not in series.samples:
        return "failed" if series.error else ""
    low, high = number(min(series.samples[metric])), number(max(series.samples[metric]))
    return low if low == high else f"{number(series.median(metric))} ({low} to {high})"


def markdown(run: Run) -> str:
    rows = [["", *run.metrics]]
    rows += [[s.case.label, *(summary(s, metric) for metric in run.metrics)] for s in run.series]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    table = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
    verdicts = [f"- {_sentence(verdict)}" for verdict in run.verdicts]
    errors = [f"- {s.case.label} FAILED: {s.error}" for s in run.series if s.error]
    blocks = [
        [f"### {run.title}"],
        [f"`{run.name}`, at load {run.load:.1f}"],
        table,
        verdicts + errors,
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"


def _sentence(verdict: Verdict) -> str:
    target = verdict.target
    bounds = {"at least": target.at_least, "at most": target.at_most}
    goal = " and ".join(f"{word} {number(n)}" for word, n in bounds.items() if n is not None)
    unit = f" times that of {verdict.compared_with}" if verdict.compared_with else ""
    outcome = "Met" if verdict.met else "MISSED"
    return f"{outcome}: {target.metric} is {number(verdict.value)}{unit}; the target is {goal}."


def machine() -> dict[str, Any]:
    return {
        "platform": platform.platform(),
        "python": platform.python_version(),
        "cores": os.cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "packages": {d.name: d.version for d in metadata.distributions() if d.name in _PACKAGES},
    }


def as_json(runs: Sequence[Run]) -> dict[str, Any]:
    return {
        run.name: {
            "title": run.title,
            "load": run.load,
            "cases": {
                s.case.label: {
                    "arguments": s.case.arguments,
                    "samples": s.samples,
                    "error": s.error,
                }
                for s in run.series
            },
            "verdicts": [asdict(verdict) for verdict in run.verdicts],
        }
        for run in runs
    }
