"""`python -m benchmarks [NAME...]`"""

import importlib
import json
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

import benchmarks
from benchmarks.harness import Benchmark, chart, report, runner

_DIRECTORY = click.Path(file_okay=False, path_type=Path)


@click.command()
@click.argument("names", nargs=-1)
@click.option("--list", "list_only", is_flag=True, help="Name the benchmarks, and run none.")
@click.option("--only", default="", metavar="TEXT", help="Run the cases with TEXT in their label.")
@click.option("--rounds", type=click.IntRange(min=1), help="Measurements of each case.")
@click.option("--out", type=_DIRECTORY, default=".cache/bench", help="Where the results go.")
@click.option(
    "--scratch",
    type=_DIRECTORY,
    default="/var/tmp",  # /tmp is often in memory, where fsync costs nothing.
    help="Where the stores go: a directory on the disk to measure.",
)
@click.option("--publish", is_flag=True, help="Redraw the chart of docs/performance.md.")
def main(
    names: Sequence[str],
    list_only: bool,
    only: str,
    rounds: int | None,
    out: Path,
    scratch: Path,
    publish: bool,
) -> None:
    """Run the benchmarks in NAMES, each a SUITE or SUITE.BENCHMARK, or else the default ones."""
    if list_only:
        for name, benchmark in _select(names or _suites()):
            click.echo(
                f"{name:28}{benchmark.title}{'' if benchmark.default else ' (by name only)'}"
            )
        return

    if publish and only:
        raise click.UsageError("--publish needs every case of a benchmark; leave out --only.")
    chosen = [(name, b) for name, b in _select(names or _suites()) if names or b.default]
    machine, runs = report.machine(), []
    out.mkdir(parents=True, exist_ok=True)
    for name, benchmark in chosen:
        if cases := [case for case in benchmark.cases if only in case.label]:
            runs.append(runner.run(name, benchmark, cases, rounds or benchmark.rounds, scratch))
            click.echo(report.markdown(runs[-1]))
    if not runs:
        raise click.UsageError(f"No case has {only!r} in its label.")

    results = {"machine": machine, "benchmarks": report.as_json(runs)}
    (out / "results.json").write_text(json.dumps(results, indent=1))
    (out / "results.md").write_text("\n".join(map(report.markdown, runs)))
    (out / "results.svg").write_text(chart.svg(runs))
    click.echo(f"Wrote results.json, results.md and results.svg in {out}.")
    complete = [run for run in runs if not any(series.error for series in run.series)]
    if publish:
        _publish(complete)
    sys.exit(len(complete) < len(runs))


def _publish(runs: Sequence[runner.Run]) -> None:
    if compared := [run for run in runs if run.name.startswith("compare.")]:
        (runner.ROOT / "docs" / "performance.svg").write_text(chart.svg(compared), "utf-8")


def _suites() -> list[str]:
    modules = pkgutil.iter_modules(benchmarks.__path__)
    return [module.name for module in modules if not module.ispkg and module.name[0] != "_"]


def _select(names: Sequence[str]) -> Iterator[tuple[str, Benchmark]]:
    for name in names:
        suite, _, wanted = name.partition(".")
        known = suite in _suites() and importlib.import_module(f"benchmarks.{suite}").BENCHMARKS
        matches = [benchmark for benchmark in known or () if wanted in ("", benchmark.name)]
        if not matches:
            raise click.UsageError(f"No benchmark is named {name!r}; --list shows the names.")
        yield from ((f"{suite}.{benchmark.name}", benchmark) for benchmark in matches)


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")
