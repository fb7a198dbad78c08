"""`python -m tests.cluster.chaos [FAULTS [SEED]]`: three hosts, and 500 faults from outside."""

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
    return faults.total() - faults["kill actor"]


def main(wanted=500, seed=None):
    seed = secrets.randbelow(10**6) if seed is None else seed
    folder = Path(tempfile.mkdtemp(prefix="tenure-chaos-"))
    print(f"Seed {seed}. The notes and the hosts' output are in {folder}.", flush=True)
    report = Harness(folder, seed, hosts=3).run(lambda _, faults: from_outside(faults) >= wanted)
    show(report)
    return bool(report.violations)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
