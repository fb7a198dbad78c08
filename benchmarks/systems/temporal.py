"""Temporal: a turn is a workflow and a step is an activity, on a worker in the caller's process.

Local activities are faster, but their results are not stored one by one, so they are left out.
"""

import contextlib
import uuid
from collections.abc import AsyncIterator
from datetime import timedelta
from typing import Any

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from benchmarks.systems import STEPS, RunTurn, charge

_QUEUE = "bench"


@activity.defn
async def add_one(number: int) -> int:
    return number + 1


@workflow.defn(name="turn")
class _Turn:
    @workflow.run
    async def run(self, number: int) -> int:
        for _ in STEPS:
            number = await workflow.execute_activity(
                add_one, number, start_to_close_timeout=timedelta(minutes=1)
            )
        return number


@activity.defn
async def charge_card() -> str:
    return charge()


@workflow.defn(name="pay")
class _Pay:
    @workflow.run
    async def run(self, attempts: int) -> None:
        with contextlib.suppress(ActivityError):  # With one attempt, the crash is a timeout.
            await workflow.execute_activity(
                charge_card,
                start_to_close_timeout=timedelta(seconds=1),
                retry_policy=RetryPolicy(maximum_attempts=attempts),
            )


@contextlib.asynccontextmanager
async def connect(server: str, eager: bool = True, slots: int = 100) -> AsyncIterator[RunTurn]:
    """With `eager`, the server hands tasks straight back to this worker, past its task queue."""
    client = await Client.connect(server)
    async with _worker(client, eager, slots):
        yield lambda _, number: client.execute_workflow(
            _Turn.run, number, id=uuid.uuid4().hex, task_queue=_QUEUE, request_eager_start=eager
        )


async def checkout(server: str, recovering: bool, attempts: int = 0) -> None:
    """No limit on `attempts` is Temporal's default."""
    client = await Client.connect(server)
    async with _worker(client, sticky_queue_schedule_to_start_timeout=timedelta(seconds=1)):
        if not recovering:
            await client.start_workflow(_Pay.run, attempts, id="checkout", task_queue=_QUEUE)
        await client.get_workflow_handle("checkout").result()


def _worker(client: Client, eager: bool = True, slots: int = 100, **options: Any) -> Worker:
    return Worker(
        client,
        task_queue=_QUEUE,
        workflows=[_Turn, _Pay],
        activities=[add_one, charge_card],
        workflow_runner=UnsandboxedWorkflowRunner(),
        disable_eager_activity_execution=not eager,
        max_concurrent_activities=slots,
        max_concurrent_workflow_tasks=slots,
        **options,
    )
