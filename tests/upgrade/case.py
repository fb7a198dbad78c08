"""What each upgrade case is made of, and the outside world that its agent acts on."""

import asyncio
import json
from typing import ClassVar

import tenure
from tests.support.sessions import log, logged
from tests.support.waiting import eventually

DAY = 86_400
MILLENNIUM = 365_000 * DAY

CASES = {}


class Ledger:
    """What really took place, one JSON line each. It outlives a killed process."""

    def __init__(self, path):
        self._path = path
        path.touch()

    def add(self, case, what, action_id=None):
        with self._path.open("a") as file:
            print(json.dumps({"case": case, "what": what, "action_id": action_id}), file=file)

    def entries(self):
        return [json.loads(line) for line in self._path.read_text().splitlines()]

    def of(self, case):
        return [entry["what"] for entry in self.entries() if entry["case"] == case]

    def find(self, action_id):
        """What was done under this action id, or None."""
        return next((e["what"] for e in self.entries() if e["action_id"] == action_id), None)


class Case:
    """One session. An old release runs `before`, and the present one runs `after` and judges.

    The session and its agent have the name of the class. Stored turns replay against `agent`, so
    once a release's folder lists a case, its recorded calls must stay as they are.
    """

    outputs: ClassVar = {}
    """The output of each input that succeeds, by its id."""
    outcomes: ClassVar = {}
    """The outcome of each input that does not."""
    done = ()
    """All that the ledger holds in the end, once each."""
    confirmations = (0,)
    """The numbers of uncertain effects that a person may be asked about."""
    budget = None

    def __init_subclass__(cls, abstract=False):
        if not abstract:
            CASES[cls.__name__] = cls

    def __init__(self, ledger, model_url, *, upgraded):
        self.name, self.ledger = type(self).__name__, ledger
        self.model_url, self.upgraded = model_url, upgraded
        self.stalled = asyncio.Event()
        self._failed = False

    def agents(self):
        return {self.name: self.agent}

    def session(self, runtime):
        return runtime.session(self.name, agent=self.name, budget=self.budget)

    async def before(self, session):
        await session.send("go", input_id="go")
        await parked(session)

    async def after(self, session):
        """Does what the case needs besides answers to its questions."""

    async def do(self, what):
        """An effect's function. It gives what a person would find in the ledger."""
        self.ledger.add(self.name, what, tenure.action_id())
        return what

    async def stall(self):
        """Before the upgrade, this is where the process ends."""
        if not self.upgraded:
            self.stalled.set()
            await asyncio.Event().wait()

    async def do_and_stall(self, what):
        await self.do(what)
        await self.stall()
        return what

    async def fail_once(self):
        """Fails the first time that the old release calls it."""
        if not (self.upgraded or self._failed):
            self._failed = True
            raise ConnectionError("The service is down.")


class CutOff(Case, abstract=True):
    """A case whose agent is at work when the old release ends."""

    async def before(self, session):
        await session.send("go", input_id="go")
        await self.stalled.wait()


async def parked(session):
    async def suspended():
        return (await log(session))[-1].type == "turn.suspended"

    await eventually(suspended)


async def approval(session, preview):
    """Waits for the approval with this preview, and gives its id."""

    async def asked():
        return [each.id for each in (await session.snapshot()).pending if each.preview == preview]

    return (await eventually(asked))[0]


async def completed(session, times):
    await logged(session, "item.completed", times)
