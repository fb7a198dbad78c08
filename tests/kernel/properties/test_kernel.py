"""The kernel beside a model of admission that is small enough to be plainly right."""

from itertools import count

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from pydantic_core import from_json, to_json

from tenure import Conflict
from tenure.kernel import commands as c
from tenure.kernel.command_table import COMMANDS
from tenure.kernel.decide import decide
from tenure.kernel.events import Origin, SessionKey, TurnEnded
from tenure.kernel.evolve import apply
from tenure.kernel.model import INPUTS, SessionState, dump, restore
from tenure.kernel.rules import turns
from tenure.kernel.transaction import Rules, Transaction
from tests.kernel.properties import seeded

KEY, QUEUE_MAX = SessionKey("default", "s"), 3
IDS = st.sampled_from("abcdefghijklmnop")


class Model:
    def __init__(self):
        self.policies, self.outcomes = {}, {}
        self.queue, self.running = [], []
        self.paused = self.cancelling = False

    def send(self, id, policy):
        joinable = [entry for entry in self.queue if self.policies[entry[0]] == "coalesce"]
        if not (self.running or self.queue or self.paused):
            status = "admitted"
        elif policy == "interrupt":
            for waiting in [each for entry in self.queue for each in entry]:
                self.drop(waiting)
            status, self.cancelling = "queued", bool(self.running)
        elif policy == "coalesce" and joinable:
            status = "coalesced"
        elif policy == "reject" or len(self.queue) >= QUEUE_MAX:
            return "rejected"
        else:
            status = "queued"
        self.policies[id] = policy
        if status == "coalesced":
            joinable[-1].append(id)
        else:
            self.queue.append([id])
        return status

    def drop(self, id):
        self.queue = [rest for entry in self.queue if (rest := [x for x in entry if x != id])]
        self.outcomes[id] = "dropped"

    def end(self, outcome):
        self.outcomes |= dict.fromkeys(self.running, "cancelled" if self.cancelling else outcome)
        self.running, self.cancelling = [], False

    def promote(self):
        if self.queue and not self.running and not self.paused:
            self.running = self.queue.pop(0)


class Admission(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.model, self.session = Model(), SessionState(KEY)
        self.log, self.rows, self.requests = [], {}, count()
        self.do(c.Create())

    def do(self, command):
        change = Transaction(self.session, Rules(queue_max=QUEUE_MAX), 0.0, self.rows)
        try:
            return decide(change, command, Origin("tester", str(next(self.requests))))
        finally:
            if turns.ready_at(self.session) == 0:
                decide(change, c.Run(alone=False))
            self.log += change.events
            self.rows |= self.session.take_rows()
            self.model.promote()

    @rule(id=IDS, policy=st.sampled_from(["queue", "queue", "reject", "interrupt", "coalesce"]))
    def send(self, id, policy):
        if id in self.model.policies:
            assert self.do(c.Send(id, id, policy)).duplicate
            assert self.do(c.Send("other content", id, policy)).code == "CONFLICT"
        else:
            expected = self.model.send(id, policy)
            assert self.do(c.Send(id, id, policy)).status == expected

    @precondition(lambda self: self.model.policies)
    @rule(data=st.data())
    def withdraw(self, data):
        id = data.draw(st.sampled_from(sorted(self.model.policies)))
        if any(id in entry for entry in self.model.queue):
            self.model.drop(id)
            self.do(COMMANDS["withdraw"](id))
        else:
            with pytest.raises(Conflict):
                self.do(COMMANDS["withdraw"](id))

    @precondition(lambda self: self.model.running and self.session.turn.attempt)
    @rule(outcome=st.sampled_from(["succeeded", "failed"]))
    def end(self, outcome):
        self.model.end(outcome)
        self.do(c.End(self.session.turn.attempt, TurnEnded(outcome=outcome)))

    @precondition(lambda self: self.model.running and self.session.turn.attempt)
    @rule()
    def interrupt(self):
        self.model.cancelling = True
        assert self.do(COMMANDS["interrupt"]())

    @rule()
    def pause_or_resume(self):
        self.model.paused = not self.model.paused
        self.do(COMMANDS["pause" if self.model.paused else "resume"]())

    @precondition(lambda self: not self.model.paused)
    @rule()
    def crash_and_recover_from_a_checkpoint(self):
        saved, self.session = from_json(to_json(dump(self.session))), SessionState(KEY)
        restore(self.session, saved)
        self.do(c.Recover(frozenset(), blame=False, may_still_land=False))

    @invariant()
    def agrees_with_the_model(self):
        session, model = self.session, self.model
        assert [[part.id for part in entry] for entry in session.waiting] == model.queue
        assert [part.id for part in (session.turn.inputs if session.turn else ())] == model.running
        ended = {id: row for (table, id), row in self.rows.items() if table == INPUTS}
        assert {id: row["outcome"] for id, row in ended.items() if "ended" in row} == model.outcomes
        assert (session.state == "PAUSED") == model.paused

    def teardown(self):
        replayed = SessionState(KEY)
        for event in self.log:
            apply(replayed, event)
        assert [event.seq for event in self.log] == list(range(1, len(self.log) + 1))
        assert to_json(dump(replayed)) == to_json(dump(self.session))
        assert replayed.rows == self.rows


TestAdmission = Admission.TestCase
TestAdmission.settings = settings(seeded, max_examples=100, stateful_step_count=40)
