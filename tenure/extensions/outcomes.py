"""The outcomes of a tool call, and how their errors turn into recorded data and back."""

from typing import Any, Literal

from tenure.kernel.errors import ERROR_BY_CODE, Code, TenureError
from tenure.logs import redact

CallOutcome = Literal["succeeded", "command_failed", "rejected", "execution_failed", "cancelled"]


class ToolFailed(TenureError):
    """A tool call ended as `command_failed`, `execution_failed` or `cancelled`: see `outcome`."""

    code = Code.CONFLICT

    def __init__(
        self, message: str, suggestion: str = "", outcome: CallOutcome = "command_failed"
    ) -> None:
        super().__init__(message, suggestion)
        self.outcome = outcome


def outcome_of(error: TenureError | None) -> CallOutcome:
    if error is None:
        return "succeeded"
    return error.outcome if isinstance(error, ToolFailed) else "rejected"


def report_of(error: TenureError) -> dict[str, str]:
    return {
        "outcome": outcome_of(error),
        "code": error.code,
        "message": redact(error.message),
        "suggestion": error.suggestion,
    }


def error_from(report: dict[str, Any]) -> TenureError:
    if report["outcome"] == "rejected":
        return ERROR_BY_CODE[report["code"]](report["message"], report["suggestion"])
    return ToolFailed(report["message"], report["suggestion"], report["outcome"])
