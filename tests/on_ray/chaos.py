"""`python -m tests.on_ray.chaos [FAULTS [SEED [NODES]]]`: faults from outside, of every kind."""

import os
import secrets
import shutil
import sys
import tempfile
from pathlib import Path

from tenure.cli.diagnostics.chaos import show
from tenure.testing.chaos.ray import RayHarness
from tests.cluster.chaos import from_outside, until
from tests.support.isolation import isolated, require_isolation
from tests.support.servers import Postgres, program


class Harness(RayHarness):
    postgres = Postgres
    wanted = 0

    def faults(self):
        """Once there have been enough, it makes those that chance has left out."""
        made, weights = self._fault_counts(), super().faults()
        left = {
            f: weight for f, weight in weights.items() if not made[f.__name__.replace("_", " ")]
        }
        return left if left and from_outside(made) + len(left) >= self.wanted else weights


def main(wanted=100, seed=None, nodes=3):
    require_isolation()
    seed = secrets.randbelow(10**6) if seed is None else seed
    folder = Path(tempfile.mkdtemp(prefix="tenure-chaos-"))
    print(f"Seed {seed}. The notes and the gateways' output are in {folder}.", flush=True)
    harness = Harness(folder, seed, hosts=2 if nodes > 2 else 1)
    harness.wanted, harness.nodes = wanted, nodes
    report = harness.run(until(wanted))
    show(report)
    if failed := bool(report.violations or not report.effects):
        return failed
    return shutil.rmtree(folder)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--inside"]:
        sys.exit(main(*map(int, sys.argv[2:])))
    program("initdb")
    command = isolated(sys.executable, "-m", __spec__.name, "--inside", *sys.argv[1:])
    os.execvp(command[0], command)
