"""What measuring functions read: time, processor time, memory and disk."""

import contextlib
import math
import resource
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil


def percentile(samples: Sequence[float], rank: float) -> float:
    return sorted(samples)[math.ceil(len(samples) * rank / 100) - 1]


def p95(samples: Sequence[float]) -> float:
    return percentile(samples, 95)


@contextlib.contextmanager
def timed(timings: list[float]) -> Iterator[None]:
    """Appends the milliseconds that the block took."""
    started = time.perf_counter()
    yield
    timings.append((time.perf_counter() - started) * 1000)


def cpu_seconds() -> float:
    """Processor time of this process and all that it started, so a system's server counts too."""
    process = psutil.Process()
    own = process.cpu_times()
    total = time.process_time() + own.children_user + own.children_system
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            used = child.cpu_times()
            total += used.user + used.system + used.children_user + used.children_system
    return float(total)


def memory_mb(pid: int | None = None) -> float:
    """Resident memory now."""
    return float(psutil.Process(pid).memory_info().rss) / 1e6


def peak_memory_mb() -> float:
    """The most resident memory that this process has had."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024) / 1e6


def disk_mb(directory: str | Path) -> float:
    return sum(path.stat().st_size for path in Path(directory).rglob("*") if path.is_file()) / 1e6
