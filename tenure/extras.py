"""The refusal when something needs one of Tenure's extras, and that is not installed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from tenure.kernel.errors import CannotStart, TenureError


@contextmanager
def importing(
    extra: str, who_needs: str = "These settings need", refusal: type[TenureError] = CannotStart
) -> Iterator[None]:
    """Turns a failed import in the block into an error that says which extra to install."""
    try:
        yield
    except ImportError as error:
        raise refusal(
            f"{who_needs} Tenure's {extra} extra, and {error.name or extra} is missing.",
            f'Install it from Tenure\'s folder: pip install ".[{extra}]"',
        ) from error


def require_modules(*modules: str) -> None:
    """Raises as importing a missing module would, without the time that an import takes."""
    for module in modules:
        if not find_spec(module):
            raise ModuleNotFoundError(name=module)
