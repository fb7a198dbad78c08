"""Slow people, who answer only once the turn has come to rest."""

from tests.support.sessions import log, output
from tests.support.waiting import eventually


async def suspended(session):
    async def at_rest():
        turn_events = [event for event in await log(session) if event.type.startswith("turn.")]
        last = turn_events[-1] if turn_events else None
        return last and last.type == "turn.suspended" and last.payload["reason"] != "ready"

    await eventually(at_rest)


async def asked(session, preview=None):
    """The open question with this preview, once the turn waits for it."""

    async def open_question():
        pending = (await session.snapshot()).pending
        return next((each for each in pending if preview in (None, each.preview)), None)

    found = await eventually(open_question)
    await suspended(session)
    return found


async def approve(session, *previews):
    for preview in previews or [None]:
        await session.approve((await asked(session, preview)).id)


async def started(runtime, content="go"):
    session = runtime.session()
    await session.send(content, input_id="m")
    return session


async def approved(runtime, *previews, content="go"):
    """Runs a turn, approves its questions in this order, and gives its output."""
    session = await started(runtime, content)
    await approve(session, *previews)
    return await output(session, "m")


class Deploys:
    """An agent whose code a test can change."""

    def __init__(self, code):
        self.code = code

    async def __call__(self, turn):
        return await self.code(turn)

    async def deploy(self, runtime, code):
        self.code = code
        await runtime.restart()
