"""Half an hour of load, actor kills and store failures on two hosts, which must not grow.

Each has a store of its own, and one has two workers. That one is reloaded while it warms up. From
then on its second worker keeps being killed, and its first is spared, and must not grow either.
"""

import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

from tenure.cli.diagnostics.chaos import show
from tenure.testing.chaos.harness import ChaosHarness
from tests.faults.chaos import memory

ROOM = {"other MB": 1.05, "objects": 1.05, "threads": 1.5, "tasks": 1.5, "descriptors": 1.25}
"""How far the last quarter's median may be above the second's. The first quarter warms up."""
WORKER_ROOM = {"worker MB": 1.05, "worker threads": 1.5, "worker descriptors": 1.25}
FREE_MB = 48
"""The most that malloc may keep free in the last quarter.

Each of its arenas, of which two cores get 16, may have held a reader's page cache of 2 MB. Half as
much again is for the holes between blocks.
"""


class Soak(ChaosHarness):
    target_command = (sys.executable, "-m", "tests.faults.chaos.memory")

    def __init__(self, folder, seconds, workers):
        # The default is kept, lest a busy machine get the spared worker killed.
        super().__init__(folder, seed=1, settings={"workers": workers, "worker_block_timeout": 90})
        self.seconds, self.samples, self._warming_up = seconds, [], True
        self.rooms = ROOM | (WORKER_ROOM if workers else {})
        if workers:
            self.job["weights"] = {"/": 0, "/workers": 0, "/workers/1": 0, "/workers/2": 0.2}

    def faults(self):
        """A new process would start level again, so the host's is never killed."""
        reloads = 0.3 * (self._warming_up and bool(self.settings["workers"]))
        return {self.stop_process: 1, self.fail_store: 2, self.ask_for_reload: reloads}

    def sample(self, seconds, faults):
        self._warming_up = seconds < self.seconds / 10
        process = psutil.Process(self.processes[0].pid)
        told = memory.last_told((self.folder / "hosts.log").read_text(), process.pid)
        if told and (usage := self.recorder.seen("usage")):
            outside = {"threads": process.num_threads(), "descriptors": process.num_fds()}
            self.samples.append(usage[-1] | told | outside | self._oldest_worker())
        return seconds >= self.seconds

    def _oldest_worker(self):
        for note in self.recorder.seen("worker"):
            with suppress(psutil.Error):
                if (worker := psutil.Process(note["pid"])).create_time() == note["started"]:
                    return {
                        "worker": worker.pid,
                        "worker MB": worker.memory_info().rss / 1e6,
                        "worker threads": worker.num_threads(),
                        "worker descriptors": worker.num_fds(),
                    }
        return {}

    def quarters(self, gauge):
        size = len(self.samples) // 4
        parts = (self.samples[at * size : (at + 1) * size] for at in range(4))
        return [median(sample.get(gauge, 0) for sample in part) for part in parts]

    def show_growth(self):
        """Returns whether anything has grown, or could not be watched."""
        failed = False
        for gauge, room in ({"SQLite MB": None, "free MB": None} | self.rooms).items():
            quarters = self.quarters(gauge)
            failed |= (grows := bool(room and quarters[3] > quarters[1] * room))
            medians = "".join(f"{each:12,.1f}" for each in quarters)
            print(f"{gauge:18}{medians}  {'GROWS' if grows else 'level' if room else ''}")
        if self.quarters("free MB")[3] > FREE_MB:
            print(f"The heap is fragmented: malloc keeps over {FREE_MB} MB free.")
            failed = True
        if len({each.get("worker") for each in self.samples[len(self.samples) // 3 :]}) > 1:
            print("The spared worker was replaced, so its figures say nothing.")
            return True
        return failed


def main(seconds=1800):
    folder = tempfile.mkdtemp(prefix="tenure-soak-")
    with ThreadPoolExecutor() as pool:
        soaks = [Soak(Path(folder, str(workers)), float(seconds), workers) for workers in (0, 2)]
        reports = list(pool.map(lambda soak: soak.run(soak.sample), soaks))
    failed = False
    for soak, report in zip(soaks, reports, strict=True):
        print(f"\nWith {soak.settings['workers']} workers, {report.seconds:.0f} s.")
        show(report)
        failed |= soak.show_growth() or bool(report.violations)
    if failed:
        print(f"The homes and the notes are in {folder}.")
    else:
        shutil.rmtree(folder)
    return failed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
