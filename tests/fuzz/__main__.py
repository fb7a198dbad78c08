"""Fuzzes one target with atheris, for some seconds of CPU time.

It goes on after a failure, and saves the first input of each kind in `.cache/fuzz/`. Once the fault
is fixed, move that file to `tests/fuzz/findings/`, where `make test` runs it.
"""

import argparse
import os
import sys
import time
import traceback
from contextlib import ExitStack
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from random import Random

import atheris

from tests.fuzz import TARGETS, mutation, past_findings


def mutate(data, size_max, seed):
    random = Random(seed)
    changed = mutation.mutated(data, random) if random.random() < 0.7 else None
    return (changed or atheris.Mutate(data, size_max))[:size_max]


def save(folder, data):
    folder.mkdir(parents=True, exist_ok=True)
    (path := folder / sha256(data).hexdigest()[:12]).write_bytes(data)
    return path


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=float, default=600)
    options = parser.parse_args()
    folder, kinds, executions = Path(".cache/fuzz", options.target), set(), 0

    def execute(data):
        nonlocal executions
        executions += 1
        try:
            feed(data)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            if (kind := (type(error), place.filename, place.lineno)) not in kinds:
                kinds.add(kind)
                print(f"{save(folder / 'failed', data)} fails:", flush=True)
                traceback.print_exception(error, limit=-6, file=sys.stdout)
        spent = time.process_time() - started
        if spent > options.seconds or executions % 1000 == 0:
            counts = f"{executions:,} executions, {len(kinds)} kinds of failure"
            print(f"{options.target}: {counts}, {spent:.0f} s of CPU", flush=True)
        if spent > options.seconds:
            resources.close()
            os._exit(bool(kinds))  # libFuzzer can stop only by the wall clock.

    with ExitStack() as resources:
        resources.enter_context(atheris.instrument_imports(include=["tenure", "tomllib"]))
        target = import_module(f"tests.fuzz.{options.target}")
        for data in [*target.seeds(), *past_findings(options.target)]:
            save(folder / "corpus", data)
        feed, started = resources.enter_context(target.fuzzing()), time.process_time()
        flags = ["-max_len=32768", "-timeout=300", "-verbosity=0", f"-artifact_prefix={folder}/"]
        atheris.Setup([sys.argv[0], *flags, str(folder / "corpus")], execute, custom_mutator=mutate)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
