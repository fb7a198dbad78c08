"""The harness's own arithmetic and plumbing. No figure is asserted here."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest

from benchmarks.harness import Benchmark, Case, Target, chart, report, runner, servers
from tests.support import isolation


async def constant(value):
    return {"speed": value}


def whereabouts():
    Path("mark").touch(exist_ok=False)
    return {"pid": os.getpid(), "at": time.time()}


def broken():
    raise ValueError("no such peer")


def leaves_a_child():
    return {"pid": subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"]).pid}


def network():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        socket.create_connection(listener.getsockname()).close()
    isolation.require_isolation()
    return {"namespace": os.stat("/proc/self/ns/net").st_ino}


def run(tmp_path, cases, targets=(), rounds=1, **options):
    benchmark = Benchmark("b", "Title", cases, targets, **options)
    return runner.run("s.b", benchmark, cases, rounds, tmp_path)


def series(label, *values):
    return runner.Series(Case(label, constant), {"speed": list(values)})


def test_cases_run_mailboxs_each_in_a_new_process_and_directory(tmp_path):
    first, second = run(tmp_path, [Case("a", whereabouts), Case("b", whereabouts)], rounds=2).series

    a, b = first.samples, second.samples
    assert len({*a["pid"], *b["pid"]}) == 4
    assert a["at"][0] < b["at"][0] < a["at"][1] < b["at"][1]


def test_a_failed_case_is_reported_and_the_others_still_run(tmp_path):
    cases = [Case("ours", constant, value=5), Case("peer", broken)]

    text = report.markdown(run(tmp_path, cases, [Target("speed", at_least=2, relative=True)]))

    assert "| ours | 5 " in text
    assert "ValueError: no such peer" in text
    assert "Met" not in text


def test_what_a_measurement_started_ends_with_it(tmp_path):
    (pid,) = run(tmp_path, [Case("a", leaves_a_child)]).series[0].samples["pid"]

    deadline = time.monotonic() + 30
    with pytest.raises(psutil.NoSuchProcess):
        while time.monotonic() < deadline:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                raise psutil.ZombieProcess(pid)
            time.sleep(0.01)


def test_an_isolated_benchmark_has_a_loopback_of_its_own(tmp_path):
    (ours,) = run(tmp_path, [Case("a", network)], isolated=True).series

    assert ours.samples["namespace"] != [os.stat("/proc/self/ns/net").st_ino]


def test_an_isolated_benchmark_is_refused_where_no_namespace_can_be_made(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))

    (ours,) = run(tmp_path, [Case("a", constant, value=1)], isolated=True).series

    assert "only in a network namespace of its own" in ours.error
    assert not ours.samples


def test_restate_is_not_started_where_there_is_a_way_out(monkeypatch):
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    monkeypatch.setattr(isolation, "_is_up", lambda name: True)
    monkeypatch.delattr(servers, "serving")

    with pytest.raises(SystemExit, match="here is eth0"), servers.restate():
        pass


@pytest.mark.parametrize(
    ("target", "value", "met", "compared_with"),
    [
        (Target("speed", at_least=20), 20, True, None),
        (Target("speed", at_most=19), 20, False, None),
        (Target("speed", at_least=3, relative=True), 2, False, "high"),
        (Target("speed", at_most=5, relative=True), 5, True, "low"),
    ],
)
def test_a_target_judges_the_median_against_the_best_rival(target, value, met, compared_with):
    verdict = runner.judge(
        target, series("ours", 1, 20, 900), [series("low", 4), series("high", 10)]
    )

    assert verdict == runner.Verdict(target, value, met, compared_with)


def test_the_charts_bars_are_in_proportion_and_its_labels_stay_text():
    compared = runner.Run("s.b", "A <title>", [series("a & b", 10), series("c", 5)], [], load=1)

    image = ElementTree.fromstring(chart.svg([compared]))

    _, first, second = image.findall("{*}rect")
    assert float(first.get("width")) == 2 * float(second.get("width"))
    assert {"A <title>", "a & b"} <= set(image.itertext())
