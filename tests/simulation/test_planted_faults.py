"""A check that cannot fail proves nothing. Each test breaks Tenure from outside, and is caught."""

from types import SimpleNamespace

from tenure.actors.registry import Registry
from tenure.actors.session import SessionActor
from tenure.kernel import commands, decide, events, evolve
from tenure.kernel.model import UNCERTAIN
from tenure.kernel.rules import calls, effects, turns
from tenure.kernel.rules.effects import RecoveryClass
from tenure.turn import jobs
from tests.simulation.store import MemoryStore
from tests.simulation.test_seeds import SEEDS
from tests.simulation.world import World


def caught(invariant, words, hosts=None):
    """Whether some seed, of as many as CI runs, shows this violation."""
    violations = (violation for seed in range(SEEDS) for violation in World(seed, hosts).run())
    return any(each.invariant == invariant and words in each.detail for each in violations)


def test_a_receipt_before_the_commit(monkeypatch):
    commit = SessionActor._commit

    def answer_first(self, write, change, replies):
        for request, value, error in replies:
            if request.message.from_caller:
                request.answer(value, error)
        commit(self, write, change, replies)

    monkeypatch.setattr(SessionActor, "_commit", answer_first)
    assert caught("one outcome for each input", "acknowledged, and is not in the log")


def test_no_epoch_check(monkeypatch):
    """The check of the last seq is left in, so only a takeover that wrote no event shows it."""
    monkeypatch.setattr(
        MemoryStore, "_still_at", lambda self, head, expected: head.last_seq == expected.last_seq
    )
    assert caught("one writer", "took a write of epoch", hosts=3)


def test_running_an_uncertain_effect_again(monkeypatch):
    classify = effects.classify

    def hopeful(call):
        return RecoveryClass.REPLAYABLE if call.status == UNCERTAIN else classify(call)

    monkeypatch.setattr(effects, "classify", hopeful)
    assert caught("no effect is repeated", "took place 2 times")


def test_promoting_twice(monkeypatch):
    promoted = evolve.FOLDS[events.InputPromoted]

    def leave_it_in_the_queue(session, event, data):
        promoted(session, event, data)
        if session.turn.number == 1:
            session.waiting.append(session.turn.inputs[-1:])

    monkeypatch.setitem(evolve.FOLDS, events.InputPromoted, leave_it_in_the_queue)
    assert caught("one outcome for each input", "ended more than once")


def test_losing_a_message_at_passivation(monkeypatch):
    leave = Registry.leave
    monkeypatch.setattr(
        Registry, "leave", lambda self, gone: self._scheduler.later(0.005, leave, self, gone)
    )
    assert caught("all work ends", "A call hangs")


def test_calling_an_uncertain_effect_done(monkeypatch):
    def assume_done(change, call, reason, id=None):
        change.emit(events.ItemCompleted(*call.ref, value=call.spec.arguments[0]))

    monkeypatch.setattr(effects, "_ask", assume_done)
    assert caught("no completion is invented", "no one saw or said so")


def test_serving_the_queue_from_its_end(monkeypatch):
    monkeypatch.setattr(evolve, "place_in_queue", lambda session, policy: 0)
    assert caught("order holds", "ahead of it")


def test_not_fencing_a_dead_actors_turn(monkeypatch):
    stop = SessionActor.on_stop

    def forget_the_attempt(self):
        self._attempt.number = 0
        stop(self)

    monkeypatch.setattr(SessionActor, "on_stop", forget_the_attempt)
    assert caught("one turn at a time", "ran beside")


def test_starting_a_thread_with_no_look_at_the_fence(monkeypatch):
    run = jobs.Threads.run

    def blindly(self, spec, running, fn, args, called_off, reserved=None):
        return run(self, spec, running, fn, args, lambda: False, reserved)

    monkeypatch.setattr(jobs.Threads, "run", blindly)
    assert caught("a fence holds", "started after")


def test_taking_a_charge_for_time_as_a_new_result(monkeypatch):
    finished = evolve.FOLDS[events.ItemCompleted]

    def forget_the_deaths(session, event, data):
        finished(session, event, data)
        if session.turn:
            session.turn.deaths = 0

    monkeypatch.setitem(evolve.FOLDS, events.ItemCompleted, forget_the_deaths)
    assert caught("all work ends", "has no outcome")


def test_leaving_a_question_open_that_the_agent_gave_up_on(monkeypatch):
    lenient = SimpleNamespace(**vars(turns) | {"call_off": lambda tx, call: None})
    monkeypatch.setattr(calls, "turns", lenient)
    assert caught("replay: questions are withdrawn", "after the agent gave up")


def test_keeping_a_signal_that_lost_its_race(monkeypatch):
    def only_if_open(tx, command):
        if call := tx.session.calls.get(command.call):
            turns.call_off(tx, call)

    monkeypatch.setitem(decide.RULES, commands.StopReceiving, only_if_open)
    assert caught("a signal is received once", "no turn got it")


def test_skipping_a_seq(monkeypatch):
    drop = turns.drop

    def skip(change, part, reason):
        change.session.seq += 1
        drop(change, part, reason)

    monkeypatch.setattr(turns, "drop", skip)
    assert caught("seq has no gaps", "follows")


def test_losing_a_derived_row(monkeypatch):
    append = MemoryStore._append

    def no_turns(self, each):
        return append(self, each._replace(rows=[r for r in each.rows if r.table != "turns"]))

    monkeypatch.setattr(MemoryStore, "_append", no_turns)
    assert caught("derived tables equal a replay", "of its turns differs")
