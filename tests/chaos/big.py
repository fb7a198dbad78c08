"""One real run that goes on until it has made 10,000 actor kills and 200 process kills."""

import sys
import tempfile
from collections import Counter
from pathlib import Path

from tenure.cli.chaos import show
from tenure.testing.chaos.arena import Arena

WANTED = Counter({"kill actor": 10_000, "kill process": 200})


def enough(seconds, faults):
    print(f"\r{seconds:5.0f} s, still to make: {dict(WANTED - faults)}  ", end="", file=sys.stderr)
    return faults >= WANTED


def main(seed=1):
    folder = Path(tempfile.mkdtemp(prefix="tenure-chaos-"))
    arena = Arena(folder, int(seed))
    arena.job["kills_a_second"] = 50
    verdict = arena.run(enough)
    print(f"\nSeconds:  {verdict.seconds:.0f}. The home and the notes are in {folder}.")
    killed = Counter(note["actor"] for note in arena.witness.about("") if "actor" in note)
    print(f"Actors:   {dict(killed.most_common())}")
    show(verdict)
    return bool(verdict.violations)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
