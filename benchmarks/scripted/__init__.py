"""Workload R in each framework: a model call, a tool, and an answer that is streamed in chunks.

Each module has `tenure_agent(script, **options)`, and `alone(script, history, text)`, which runs
the same turn with the framework alone, reads its stream, and returns the longer history.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from uuid import uuid4

QUESTION = "Where is my order, and when will it arrive?"


@dataclass(frozen=True)
class Script:
    """How the model answers."""

    chunks: int = 100
    per_second: float | None = None
    """With a pace, each chunk is the time at which it was due, by `time.monotonic`."""

    async def answer(self) -> AsyncIterator[str]:
        began = time.monotonic()
        for number in range(self.chunks):
            if self.per_second:
                due = began + number / self.per_second
                await asyncio.sleep(due - time.monotonic())
                yield f"{due:.4f} "
            else:
                yield "word " * (100 // self.chunks)


PACED = Script(per_second=50)


async def look_up(order: int) -> str:
    """Says where an order is."""
    return f"Order {order} has left the warehouse, and arrives on Tuesday."


def new_id() -> str:
    return f"call_{uuid4().hex}"
