"""One real run that goes on until it has made 10,000 actor kills and 200 process kills."""

import sys
import tempfile
from collections import Counter
from pathlib import Path

from tenure.cli.diagnostics.chaos import show
from tenure.testing.chaos.harness import ChaosHarness

WANTED = Counter({"kill actor": 10_000, "kill process": 200})


class Big(ChaosHarness):
    ahead = False

    def faults(self):
        """Processes are killed in step with actors, so that on a slow machine each gets to work."""
        return super().faults() | {self.kill_process: 0 if self.ahead else 6}

    def enough(self, seconds, faults):
        self.ahead = faults["kill process"] * 50 > faults["kill actor"] + 100
        print(f"\r{seconds:5.0f} s, to make: {dict(WANTED - faults)}  ", end="", file=sys.stderr)
        return faults >= WANTED


def main(seed=1, workers=0):
    folder = Path(tempfile.mkdtemp(prefix="tenure-chaos-"))
    harness = Big(folder, int(seed), settings={"workers": int(workers)})
    harness.job["kills_a_second"] = 60
    report = harness.run(harness.enough)
    print(f"\nSeconds:  {report.seconds:.0f}. The home and the notes are in {folder}.")
    killed = Counter(note["actor"] for note in harness.recorder.notes_for("") if "actor" in note)
    print(f"Actors:   {dict(killed.most_common())}")
    show(report)
    return bool(report.violations)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
