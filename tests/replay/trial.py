"""Runs a few programs on one real runtime, which is killed, crashed and stopped as they go.

The store is in memory. A crash copies it for the next host, and cuts the old host off from the
recorder, so that nothing it does from then on reaches the world.
"""

import asyncio
import threading
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from random import Random

import tenure
from tenure.actors.wiring import Limits, Ports
from tenure.adapters.clock import RandomIds, SystemClock
from tenure.adapters.dispatcher import Dispatcher
from tenure.adapters.threads import ThreadPool
from tenure.api.service import DEFAULT_TENANT
from tenure.host.system import System
from tenure.journal import codec
from tenure.kernel import events
from tenure.kernel.transaction import Rules
from tenure.testing import programs
from tenure.testing.invariants import tick_faults
from tenure.testing.programs import state
from tenure.testing.programs.calls import signal_name
from tenure.testing.programs.tree import AstNode
from tenure.testing.recorder import Recorder, Violation
from tenure.turn.replay.unblocking import OWN_CODE_TIMEOUT
from tests.simulation.store import Database, MemoryBlobs, MemoryStore
from tests.support.systems import runtime_of

PATIENCE = OWN_CODE_TIMEOUT + 10
"""Seconds without a note or a commit, after which the programs that are left count as hung."""

_CRASHES_MAX = _KILLS_MAX = 2
"""Together they stay below the number of deaths that fails a turn."""
_FAULTS = ("kill", "kill", "crash", "stop")
_LOOK = "What is saved?"
_COUNTED = {events.SignalAdmitted.TYPE: "signals", events.ScheduleTicked.TYPE: "ticks"}
_IDS = RandomIds()
_QUESTIONS = (events.ApprovalRequested.TYPE, events.ItemNeedsConfirmation.TYPE)


@dataclass
class Verdict:
    tree: AstNode
    faults: list
    notes: list
    log: list
    limits: Limits


@contextmanager
def shared_threads():
    """The scheduler and the pool that all trials in a process use."""
    with ExitStack() as stack:
        yield (
            stack.enter_context(closing(Dispatcher())),
            stack.enter_context(closing(ThreadPool("programs", 64))),
        )


class Trial:
    def __init__(self, trees, seed, threads):
        """`trees` holds the programs by name. `seed` picks the settings and plans the faults."""
        random = self.random = Random(seed)
        self.trees, self.threads = trees, threads
        self._contents = {name: programs.content(name, tree) for name, tree in trees.items()}
        waiting = random.choice([0, 0, 1, Limits().max_waiting, Limits().max_waiting])
        concurrency = Random(f"limits {seed}").choice([0, 0, 1, 2])
        shared = {programs.LIMIT: {"concurrency": concurrency}} if concurrency else None
        self.limits = Limits(max_waiting=waiting, cancel_timeout=10.0, limits=shared)
        self.database, self.blobs, self.notes = Database(), MemoryBlobs(), defaultdict(list)
        self.counts, self.moved_at = Counter(), time.monotonic()
        self.deploys = Random(f"deploys {seed}").random() < 0.5
        self._gap = len(trees) * random.choice([4, 10, 25])
        self._faults_left = random.choice([0, 2, 4, 6, 10])
        self._until_fault = random.randint(1, 2 * self._gap)
        self._making_a_fault = threading.Lock()
        self._kills, self._saved, self._unfinished = Counter(), {}, set(trees)

    async def run(self):
        """Returns a verdict for each program."""
        version, stopping = 0, []
        while True:
            host = _Host(self, version)
            ending = await host.serve(self._attend)
            stopping.append(asyncio.create_task(host.stop()))
            if ending not in ("crash", "stop"):
                break
            if ending == "stop":
                await stopping[-1]
            await asyncio.sleep(self.random.choice([0, 0, 0.05]))
            version = version or self.random.choice([0, 1])
        verdicts = self._judge(hung=ending == "hung")
        await asyncio.gather(*stopping)
        return verdicts

    # ---- Faults ----

    def tick(self, host, session):
        """Any thread calls this at each note, and before and after each commit."""
        self.moved_at = time.monotonic()
        self._until_fault -= 1
        if self._until_fault <= 0 and self._faults_left:
            with self._making_a_fault:
                if self._faults_left and host.serving:
                    self._make_a_fault(host, session)

    def _make_a_fault(self, host, session):
        self._until_fault = self.random.randint(1, 2 * self._gap)
        self._faults_left -= 1
        fault = self.random.choice(_FAULTS)
        if fault == "kill" and self._kills[session] < _KILLS_MAX:
            self._kills[session] += 1
            host.kill(session)
        elif fault == "crash" and self.counts["crash"] < _CRASHES_MAX:
            host.crash()
        else:
            fault = "stop"
            host.end("stop")
        self.counts[fault] += 1
        for name in [session] if fault == "kill" else self.trees:
            self.notes[name].append({"saw": fault, "session": name, "at": time.time()})

    # ---- Callers ----

    async def _attend(self, runtime):
        """Starts from the top with each host, so all that it does is safe to do again."""
        await asyncio.gather(*(self._drive(runtime, name) for name in list(self._unfinished)))
        while any(map(_has_work, list(self.database.sessions.values()))):
            await asyncio.sleep(0.02)

    async def _drive(self, runtime, name):
        session, tree = runtime.session(name), self.trees[name]
        await session.send(self._contents[name], input_id="go")
        if ticking := tree.options["scenario"] == "plain" and Random(name).random() < 0.1:
            await runtime.schedule(name, _LOOK, session=name, every=0.1)
        await self._signal(session, tree)
        if tree.options["scenario"] == "interrupt" and self.random.random() < 0.6:
            await asyncio.sleep(self.random.random() * self.random.choice([0.05, 0.3]))
            await session.interrupt()
        failed = (await session.result("go")).outcome == "failed"
        if failed and tree.has("fatal") and (await session.snapshot()).turns == 1:
            with suppress(tenure.Conflict):
                await session.retry()
        if ticking:
            await runtime.unschedule(name)
        if tree.has("writes"):
            await session.send(_LOOK, input_id="look")
            self._saved[name] = (await session.result("look")).output
        self._unfinished.remove(name)

    async def _signal(self, session, tree):
        """Sends the signals that the program waits a while for, each in time or too late."""
        for node in tree.walk():
            if node.options.get("patience"):
                await asyncio.sleep(self.random.random() * self.random.choice([0, 0.05]))
                name = signal_name(session.id, node)
                await session.signal(name, node.place, id=name)

    # ---- Judging ----

    def _judge(self, hung):
        logs, notes, endings, busy = defaultdict(list), defaultdict(list), {}, set()
        for key, kept in list(self.database.sessions.items()):
            name = key.id.partition("/")[0]
            logs[name] += [(key, stored) for stored in kept.events.values()]
            notes[name] += self.notes[key.id]
            if hung and (_has_work(kept) or name in self._unfinished):
                busy.add(name)
            for stored in kept.events.values():
                if stored.type in _COUNTED:
                    self.counts[_COUNTED[stored.type]] += 1
                if stored.type == events.TurnEnded.TYPE:
                    ending = codec.read(key, stored, self.blobs).payload
                    endings[key.id, ending["turn"]] = ending
        verdicts = {}
        for name, tree in self.trees.items():
            faults = []
            if name in busy and self._is_held_by_a_race(tree, logs[name]):
                self.counts["held by a race"] += 1
            elif name in busy:
                faults += [Violation("every program ends", name, f"It hung for {PATIENCE:.0f} s.")]
            elif any(note["saw"] == "began" for note in notes[name]):
                faults += self._judge_the_end(name, endings, notes[name])
            faults += programs.check(notes[name], endings)
            if any(stored.type == events.ScheduleTicked.TYPE for _, stored in logs[name]):
                own = (codec.read(*each, self.blobs) for each in logs[name] if each[0].id == name)
                faults += [Violation("a tick is one input", name, why) for why in tick_faults(own)]
            log = [codec.read(*each, self.blobs) for each in logs[name]] if faults else []
            verdicts[name] = Verdict(tree, faults, notes[name], log, self.limits)
            self.counts.update(note["saw"] for note in notes[name] if note["saw"] not in _FAULTS)
        return verdicts

    def _is_held_by_a_race(self, tree, log):
        """A failure that overtakes another task's I/O after a deploy looks like changed code."""
        of_turns = [each for each in log if each[1].type.startswith("turn.")]
        if not (of_turns and tree.has("fatal") and tree.has("loose")):
            return False
        last = codec.read(*of_turns[-1], self.blobs)
        return last.type == events.TurnHeld.TYPE and "The agent raised" in last.payload["reason"]

    def _judge_the_end(self, name, endings, notes):
        """What only the trial knows: who was interrupted, and what state the turn saved."""
        *_, began = (note for note in self.notes[name] if note["saw"] == "began")
        run = [note for note in notes if note.get("run") == began["run"]]
        outcome = endings[name, began["turn"]]["outcome"]
        self.counts[outcome] += 1
        if outcome == "cancelled" and self.trees[name].options["scenario"] != "interrupt":
            yield Violation("outcome", name, "The turn was cancelled, and no one asked for that.")
        ends = [note for note in run if note["saw"] == "finished" and outcome == "succeeded"]
        saved, seen = self._saved.get(name), ends[0]["state"] if ends else state.read({}, name)
        if saved in (None, seen):
            return
        # A call that the agent gave up on may write after the agent's last look.
        got = {note["place"] for note in run if note["saw"] == "got" and not note["failed"]}
        calls = [note for note in run if note.get("kind") in ("step", "effect")]
        if ends and any(note["place"] not in got for note in calls):
            counted = [place for place in seen["log"] if place != "start"]
            notes.append(ends[0] | {"saw": "saved", "state": saved, "counted": counted})
        else:
            yield Violation("state", name, f"The turn left {seen}, and saved {saved}.")


def _has_work(kept):
    return kept.summary.active or kept.summary.state in ("RUNNING", "WAITING_APPROVAL")


class _Host(Recorder):
    """One run of the host's process. It is its own recorder, and stands before its own store."""

    def __init__(self, trial, version):
        self._trial, self._store = trial, MemoryStore(trial.database)
        self._loop = asyncio.get_running_loop()
        self._ended, self._asked = self._loop.create_future(), asyncio.Event()
        self.serving = self._crashed = False
        scheduler, pool = trial.threads
        ports = Ports(
            store=self,
            blobs=trial.blobs,
            clock=SystemClock(),
            ids=_IDS,
            randomness=trial.random,
            scheduler=scheduler,
            writers=pool,
            readers=pool,
            threads=pool,
        )
        play = programs.agent(self, trial.random, version, bool(trial.limits.limits))

        async def agent(turn):
            looks = turn.inputs == [_LOOK]
            return state.read(turn.state, turn.session_id) if looks else await play(turn)

        # Each start of unchanged code is a deploy, which must hold no turn. Changed code has no
        # version, so that a turn which it does not fit fails, as the judge expects.
        named = None if version or not trial.deploys else _IDS.new()
        trial.counts["deploys"] += bool(named and trial.counts["starts"])
        trial.counts["starts"] += 1
        agents = {programs.AGENT: agent}
        self._system = System(ports, agents, Rules(), trial.limits, app_version=named)

    async def serve(self, attend):
        """Returns how it ends: `done`, `hung`, `crash` or `stop`."""
        await self._system.start()
        self.serving = True
        runtime = runtime_of(self._system)
        tasks = [asyncio.create_task(work(runtime)) for work in (attend, self._answer_questions)]
        try:
            while time.monotonic() < self._trial.moved_at + PATIENCE:
                either = [self._ended, *tasks]
                done, _ = await asyncio.wait(either, timeout=1, return_when="FIRST_COMPLETED")
                if self._crashed:
                    return "crash"
                if done:
                    return done.pop().result() or "done"
            return "hung"
        finally:
            self.serving = False
            for task in tasks:
                task.cancel()

    async def stop(self):
        await self._system.stop()
        self._crashed = True

    async def _answer_questions(self, runtime):
        seen, random = set(), self._trial.random

        async def answer(question):
            slow = random.random() < 0.02
            await asyncio.sleep(1.2 if slow else random.random() * random.choice([0, 0.02, 0.1]))
            with suppress(tenure.Conflict):  # It was withdrawn.
                await programs.answer(runtime.session(question.session_id), question, self, random)

        async with asyncio.TaskGroup() as group:
            while True:
                self._asked.clear()
                for question in await runtime.pending():
                    if question.id not in seen:
                        seen.add(question.id)
                        group.create_task(answer(question))
                await self._asked.wait()

    # ---- Faults, from any thread ----

    def end(self, how):
        self.serving = False
        self._loop.call_soon_threadsafe(lambda: self._ended.done() or self._ended.set_result(how))

    def crash(self):
        self._crashed = True
        left, survivor = self._trial.database, Database()
        with left.lock:
            survivor.sessions = dict(left.sessions)
        self._trial.database = survivor
        self.end("crash")

    def kill(self, session):
        path = f"/sessions/{DEFAULT_TENANT}/{session}"
        self._system.ports.scheduler.later(1e-6, self._system.tree.kill, path)

    # ---- As the recorder ----

    def note(self, saw, session, **fields):
        if not self._crashed:
            note = {"saw": saw, "session": session, "at": time.time(), **fields}
            self._trial.notes[session].append(note)
            self._trial.tick(self, session)

    def notes_for(self, session):
        return list(self._trial.notes[session])

    # ---- As the store ----

    def __getattr__(self, name):
        return getattr(self._store, name)

    def append(self, appends):
        self._tick(appends)
        written = self._store.append(appends)
        self._tick(appends)
        if any(stored.type in _QUESTIONS for each in appends for stored in each.events):
            self._loop.call_soon_threadsafe(self._asked.set)
        return written

    def _tick(self, appends):
        for append in appends:
            if not self._crashed:
                self._trial.tick(self, append.key.id)
