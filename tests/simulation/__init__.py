"""A deterministic simulator: the real kernel, actors and supervisors, on fakes of all else.

One seed fixes the settings, the callers, every latency and every fault. Run seeds with
`python -m tests.simulation`.
"""
