"""`python -m tests.cluster.chaos [FAULTS [SEED [WORKERS]]]`: three hosts, faults from outside."""

import secrets
import sys
import tempfile
from pathlib import Path

from tenure.cli.diagnostics.chaos import show
from tenure.testing.chaos.cluster import ClusterHarness
from tests.support.servers import Postgres, Redis


class Harness(ClusterHarness):
    servers = Postgres, Redis


def from_outside(faults):
    return faults.total() - faults["kill actor"] - faults["reload"]


def until(wanted):
    """Ends a run at so many faults from outside, and shows how far it is."""

    def enough(seconds, faults):
        if (made := from_outside(faults)) and made % 10 == 0:
            print(f"{seconds:5.0f} s: {dict(faults)}", flush=True)
        return made >= wanted

    return enough


def main(wanted=500, seed=None, workers=1):
    seed = secrets.randbelow(10**6) if seed is None else seed
    folder = Path(tempfile.mkdtemp(prefix="tenure-chaos-"))
    print(f"Seed {seed}. The notes and the hosts' output are in {folder}.", flush=True)
    harness = Harness(folder, seed, hosts=3, settings={"workers": workers})
    # A worker that is killed as often as any other actor is would never get to work.
    harness.job["weights"] = dict.fromkeys(["/", "/workers", "/workers/1"], 0.05)
    report = harness.run(until(wanted))
    show(report)
    return bool(report.violations)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
