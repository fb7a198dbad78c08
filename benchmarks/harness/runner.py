"""Runs a benchmark's cases, each measurement in its own process, and judges the results."""

import contextlib
import json
import os
import signal
import statistics
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.harness import Benchmark, Case, Figures, Target
from benchmarks.harness.worker import OUTPUT, command_for
from tests.support.isolation import isolated

ROOT = Path(__file__).parents[2]


@dataclass
class Series:
    """Every round's figures for one case, or why it has none."""

    case: Case
    samples: dict[str, list[float]] = field(default_factory=dict)
    error: str | None = None

    def median(self, metric: str) -> float:
        return statistics.median(self.samples[metric])


@dataclass(frozen=True)
class Verdict:
    target: Target
    value: float
    met: bool
    compared_with: str | None


@dataclass(frozen=True)
class Run:
    name: str
    title: str
    series: Sequence[Series]
    verdicts: Sequence[Verdict]
    load: float
    """The machine's load average over the run's last minute, this benchmark included."""

    @property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys(metric for series in self.series for metric in series.samples))


def run(name: str, benchmark: Benchmark, cases: Sequence[Case], rounds: int, scratch: Path) -> Run:
    all_series = [Series(case) for case in cases]
    for _ in range(rounds):
        for series in all_series:
            if series.error:
                continue
            try:
                figures = _measure(series.case, benchmark, scratch)
            except ChildProcessError as error:
                series.samples, series.error = {}, str(error)
            else:
                for metric, value in figures.items():
                    series.samples.setdefault(metric, []).append(value)

    subject, *others = all_series
    targets = benchmark.targets if subject.case is benchmark.cases[0] else ()
    verdicts = [verdict for target in targets if (verdict := judge(target, subject, others))]
    return Run(name, benchmark.title, all_series, verdicts, os.getloadavg()[0])


def judge(target: Target, subject: Series, others: Sequence[Series]) -> Verdict | None:
    """Returns nothing when a case that the target needs has not run."""
    if subject.error:
        return None
    value, compared_with = subject.median(target.metric), None
    if target.relative:
        rivals = [series for series in others if target.metric in series.samples]
        if not rivals:
            return None
        pick = min if target.at_least is None else max
        best = pick(rivals, key=lambda series: series.median(target.metric))
        value, compared_with = value / best.median(target.metric), best.case.label
    too_low = target.at_least is not None and value < target.at_least
    too_high = target.at_most is not None and value > target.at_most
    return Verdict(target, value, not (too_low or too_high), compared_with)


def _measure(case: Case, benchmark: Benchmark, scratch: Path) -> Figures:
    command, timeout = command_for(case), benchmark.timeout
    if benchmark.isolated:
        _check_isolation()
        command = isolated(*command)
    with tempfile.TemporaryDirectory(prefix="tenure-bench-", dir=scratch) as directory:
        log = Path(directory, "worker.log")
        with log.open("w") as sink:
            worker = subprocess.Popen(
                command,
                cwd=directory,
                env=_environment(),
                stdin=subprocess.DEVNULL,
                stdout=sink,
                stderr=sink,
                start_new_session=True,
            )
        try:
            ending = f"exit status {worker.wait(timeout)}"
        except subprocess.TimeoutExpired:
            ending = f"no result after {timeout:g} s"
        finally:
            # Whatever the worker started is in its process group, and must not load the next one.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)
            worker.wait()
        if worker.returncode:
            raise ChildProcessError(f"{ending}\n{log.read_text(errors='replace')[-2000:]}")
        figures: Figures = json.loads(Path(directory, OUTPUT).read_text())
        return figures


def _check_isolation() -> None:
    try:
        trial = subprocess.run(isolated("true"), capture_output=True, text=True)
        trouble = trial.returncode and (trial.stderr.strip() or "`unshare` failed")
    except OSError as error:
        trouble = str(error)
    if trouble:
        raise ChildProcessError(
            "This benchmark runs only in a network namespace of its own, and none can be made "
            f"({trouble}). Run it on Linux, as root or with user namespaces allowed."
        )


def _environment() -> dict[str, str]:
    """Default settings for every system, no tracing service, and bytecode cached as installed."""
    systems = "TENURE_", "DBOS_", "LANGSMITH_", "LANGCHAIN_", "RESTATE_", "GRANIAN_"
    unwanted = (*systems, "OTEL_", "PYTHONDONTWRITEBYTECODE")
    kept = {key: value for key, value in os.environ.items() if not key.startswith(unwanted)}
    return kept | {"PYTHONPATH": str(ROOT), "LANGSMITH_TRACING": "false"}
