"""`python -m tests.faults.chaos.big [SEED [KILLS]]`: 10,000 actor kills and 200 process kills.

Two hosts share them, side by side and each on a store of its own. One has workers. It takes longer
to start again, so the other gets most of the process kills.
"""

import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tenure.cli.diagnostics.chaos import show
from tenure.testing.chaos.harness import ChaosHarness

ENDS_WORKERS = ("/", "/workers", "/workers/1", "/workers/2")


class Big(ChaosHarness):
    def __init__(self, seed, workers, actor_kills, process_kills):
        folder = Path(tempfile.mkdtemp(prefix="tenure-chaos-"))
        super().__init__(folder, seed, settings={"workers": workers})
        self.job |= {"callers": 24, "kills_a_second": 25, "session_share": 0.8, "at_once": 2}
        self.job["weights"] = dict.fromkeys(ENDS_WORKERS, 0.05) if workers else {}
        self.drain_timeout = 900.0  # Thousands of turns have queued up by the last fault.
        self.wanted = Counter({"kill actor": actor_kills, "kill process": process_kills})
        self.name, self._behind, self._shown_at = f"With {workers} workers", False, 0

    def faults(self):
        """Processes are killed in step with actors, so that on a slow machine each gets to work."""
        faults = super().faults() | {self.kill_process: 100 if self._behind else 0}
        return faults | {fault: weight / 5 for fault, weight in self.worker_faults().items()}

    def enough(self, seconds, faults):
        done = {fault: faults[fault] / wanted for fault, wanted in self.wanted.items()}
        self._behind = done["kill process"] < min(1, done["kill actor"])
        if seconds > self._shown_at + 30:
            self._shown_at = seconds
            print(f"{self.name}, {seconds:.0f} s: {dict(faults)}", flush=True)
        return faults >= self.wanted


def main(seed=1, kills=10_000):
    halves = Big(seed, 0, kills // 2, kills * 9 // 500), Big(seed, 2, kills // 2, kills // 500)
    with ThreadPoolExecutor() as pool:
        reports = list(pool.map(lambda half: half.run(half.enough), halves))
    for half, report in zip(halves, reports, strict=True):
        print(f"\n{half.name}, {report.seconds:.0f} s. Its home and notes are in {half.folder}.")
        killed = Counter(note["actor"] for note in half.recorder.notes_for("") if "actor" in note)
        print(f"Actors:   {dict(killed.most_common())}")
        show(report)
    return any(report.violations for report in reports)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
