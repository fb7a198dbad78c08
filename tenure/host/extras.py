"""The refusal to start when a setting needs one of Tenure's extras, and that is not installed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tenure.kernel.errors import CannotStart


@contextmanager
def importing(extra: str, who_needs: str = "These settings need") -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise missing(extra, error.name or extra, who_needs) from None


def missing(extra: str, module: str, who_needs: str) -> CannotStart:
    return CannotStart(
        f"{who_needs} Tenure's {extra} extra, and {module} is missing.",
        f'Install it from Tenure\'s folder: pip install ".[{extra}]"',
    )
