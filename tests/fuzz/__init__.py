"""Fuzzers for the parsers that Tenure wrote.

Each target is a module with two functions. `seeds()` gives valid inputs, and `fuzzing()` is a
context manager for a function that takes one input. That function feeds the real parser, and raises
on anything but a result or the parser's documented refusal.
"""

from pathlib import Path

TARGETS = ("frames", "imports", "manifests", "control")
FINDINGS = Path(__file__).with_name("findings")


def past_findings(target):
    return [path.read_bytes() for path in sorted((FINDINGS / target).glob("*"))]
