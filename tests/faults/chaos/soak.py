"""Ten minutes of load, actor kills and store failures in one process, which must not grow."""

import re
import sys
import tempfile
from pathlib import Path
from statistics import median

import psutil

from tenure.cli.diagnostics.chaos import show
from tenure.testing.chaos.harness import ChaosHarness

ROOM = {"other MB": 1.05, "objects": 1.05, "threads": 1.5, "tasks": 1.5, "descriptors": 1.25}
"""How far the last quarter's median may be above the second's. The first quarter warms up."""


# SQLite's page caches fill up to their fixed size as the file grows, so they are counted apart.
TARGET = """
import apsw, threading, time
from tenure.testing.chaos.target import main

def tell():
    while True:
        print("sqlite", apsw.memory_used(), flush=True)
        time.sleep(1)

threading.Thread(target=tell, daemon=True).start()
main(None)
"""


class Soak(ChaosHarness):
    target_command = (sys.executable, "-c", TARGET)

    def __init__(self, folder, seconds):
        super().__init__(folder, seed=1)
        self.seconds, self.samples = seconds, []

    def faults(self):
        """A new process would start level again, so this one is never killed."""
        return {self.stop_process: 1, self.fail_store: 2}

    def sample(self, seconds, faults):
        process = psutil.Process(self.processes[0].pid)
        if usage := [note for note in self.recorder.notes_for("") if note["saw"] == "usage"]:
            told = re.findall(r"sqlite (\d+)", (self.folder / "hosts.log").read_text())
            sqlite = max(map(int, told[-4:]))  # The spare process tells too, and has none.
            outside = {
                "SQLite MB": sqlite / 1e6,
                "other MB": (process.memory_info().rss - sqlite) / 1e6,
                "threads": process.num_threads(),
                "descriptors": process.num_fds(),
            }
            self.samples.append(usage[-1] | outside)
        return seconds >= self.seconds

    def quarters(self, gauge):
        size = len(self.samples) // 4
        parts = (self.samples[at * size : (at + 1) * size] for at in range(4))
        return [median(sample[gauge] for sample in part) for part in parts]


def main(seconds=600):
    with tempfile.TemporaryDirectory(prefix="tenure-soak-") as folder:
        soak = Soak(Path(folder), float(seconds))
        report = soak.run(soak.sample)
    show(report)
    grown = False
    print("SQLite MB  ", "".join(f"{each:12,.1f}" for each in soak.quarters("SQLite MB")))
    for gauge, room in ROOM.items():
        quarters = soak.quarters(gauge)
        level = quarters[3] <= quarters[1] * room
        grown |= not level
        medians = "".join(f"{each:12,.1f}" for each in quarters)
        print(f"{gauge:12}{medians}  {'level' if level else 'GROWS'}")
    return grown or bool(report.violations)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
