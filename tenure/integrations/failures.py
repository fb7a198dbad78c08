"""A tool's failures that a framework hands over as values. Tenure must record them as failures."""

from __future__ import annotations

from tenure.kernel.errors import NotDone
from tenure.kernel.events import Json

MCP_UNANSWERED = (-32000, -32001)
"""JSON-RPC's codes for a connection that closed and for a request that timed out."""


class Failed(Exception):
    """The tool failed, and may have acted first. `value` is the framework's own account of it."""

    value: Json = None
    """It is None also where it was too long to record."""

    def __init__(self, message: str, value: Json = None) -> None:
        super().__init__(message)
        self.value = value


class NotRun(Failed, NotDone):
    """The tool certainly did nothing."""


class ServerError(Failed):
    """An MCP server answered `isError`."""
