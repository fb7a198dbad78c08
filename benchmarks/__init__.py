"""Benchmarks. Each module here is a suite: it lists its benchmarks in `BENCHMARKS`."""
