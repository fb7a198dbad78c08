"""The answers that a client gives to approvals, questions, confirmations and calls of its tools."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import BaseModel, StrictBool, ValidationError

from tenure.api.session import Session
from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Json
from tenure.kernel.model import QUESTION
from tenure.kernel.results import Pending

CANCELLED = object()
"""The answer of a person who has dismissed the question."""


# The forms of the answers. A docstring here would become part of the schema that clients get.
class _Approval(BaseModel, extra="forbid", title="Approval"):
    approved: StrictBool
    reason: str | None = None
    editedArgs: Any = None


class _Confirmation(BaseModel, extra="forbid", title="Confirmation"):
    verdict: Literal["done", "retry", "fail"]
    result: Any = None


_FORMS: dict[str, type[_Approval | _Confirmation]]
_FORMS = {"approval": _Approval, "confirmation": _Confirmation}


def schema_of(pending: Pending) -> Json:
    return pending.schema if pending.kind == QUESTION else _FORMS[pending.kind].model_json_schema()


async def answer(session: Session, pending: Pending, given: Json) -> None:
    if given is CANCELLED:
        # No answer or verdict is made up: the turn is cancelled, and an effect stays listed.
        await (session.deny(pending.id) if pending.kind == "approval" else session.interrupt())
        return
    if pending.kind == QUESTION:
        await session.answer(pending.id, given)
        return
    try:
        form = _FORMS[pending.kind].model_validate(given)
    except ValidationError as error:
        raise InvalidArgument(
            f"The answer to {pending.kind} {pending.id} does not fit: {problem(error)}",
            "Follow its schema.",
        ) from None
    if isinstance(form, _Confirmation):
        await session.resolve(pending.id, form.verdict, form.result)
    elif form.approved:
        await session.approve(pending.id, reason=form.reason, arguments=form.editedArgs)
    else:
        await session.deny(pending.id, reason=form.reason)


def problem(error: ValidationError) -> str:
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc'])) or 'the value'}: {first['msg']}."
