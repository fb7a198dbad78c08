"""`tenure retry --failed`: retries many sessions, and goes on past those that refuse."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Sequence

import click

from tenure.api.runtime import Runtime
from tenure.cli.output import echo, print_json, wants_json
from tenure.kernel.errors import TenureError
from tenure.kernel.events import Payload
from tenure.kernel.results import Admission, Outcome
from tenure.kernel.states import FAILED

AT_ONCE = 16


async def retry_failed(
    runtime: Runtime, named: Sequence[str], agent: str | None, prefix: str, *, wait: bool
) -> None:
    """Exits 1 if a retry is refused or, with `wait`, does not succeed."""
    failed = await runtime.sessions(state=FAILED)
    ids = [each.id for each in failed if each.id.startswith(prefix) and agent in (None, each.agent)]
    if named:  # One that has not failed is asked all the same, so that it says why it refuses.
        others = {each.id for each in failed}.difference(ids)
        ids = [id for id in dict.fromkeys(named) if id not in others]
    gate = asyncio.Semaphore(AT_ONCE)

    async def retry(id: str) -> Payload:
        try:
            async with gate:
                receipt = await runtime.session(id).retry()
        except TenureError as error:
            return {"session_id": id, "error": error.message}
        if receipt.status is Admission.REJECTED:
            return {"session_id": id, "error": receipt.reason}
        return {"session_id": id, "input_id": receipt.input_id, "error": None}

    reports = await asyncio.gather(*map(retry, ids))
    retried = [report for report in reports if "input_id" in report]
    for report in retried if wait else ():
        result = await runtime.session(report["session_id"]).result(report["input_id"])
        report |= {"outcome": result.outcome, "error": result.error}
    troubled = [report for report in reports if report["error"]]
    if wants_json():
        print_json(reports)
    else:
        for report in troubled:
            echo(f"Session {report['session_id']!r}: {report['error']}", err=True)
        succeeded = sum(report.get("outcome") == Outcome.SUCCEEDED for report in retried)
        ending = f", and {succeeded} succeeded" if wait else ""
        click.echo(f"Retried {len(retried)} of {len(ids)} failed sessions{ending}.")
    sys.exit(int(bool(troubled)))
