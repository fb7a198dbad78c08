"""Supervisors alone, in virtual time."""

from itertools import pairwise
from random import Random

import pytest

from tenure.supervision.actor import Actor, Killed, actor_of, monitor
from tenure.supervision.address import Address
from tenure.supervision.supervisor import (
    Child,
    Escalated,
    Intensity,
    Restart,
    Strategy,
    Supervisor,
    describe,
)
from tests.simulation.timeline import Timeline


class Tree:
    """A scheduler, and a record of what the actors on it did."""

    def __init__(self):
        self.timeline = Timeline()
        loop = self.timeline.new_loop()
        self.soon, self.later, self.monotonic = loop.call_soon, loop.call_later, loop.time
        self.random = Random(1)
        self.heard, self.started_at, self.actors, self.exits = [], [], {}, []

    def worker(self, name, restart=Restart.PERMANENT, kind=None):
        return Child(name, lambda cause: (kind or Worker).start(self, name), restart)

    def branch(self, name, *children, **how):
        return Child(
            name, lambda cause: Supervisor.start(self, self.random, lambda: children, **how)
        )

    def start(self, *children, **how):
        self.ref = self.branch("", *children, **how).start(None)
        self.root = actor_of(self.ref)
        monitor(self.ref, self.exits.append)
        return self.run()

    def crash(self, name):
        self.actors[name].tell(lambda: 1 / 0)
        return self.run()

    def finish(self, name):
        self.actors[name].tell(self.actors[name].exit)
        return self.run()

    def run(self):
        """Gives what happened, once nothing more does."""
        while self.timeline.step():
            pass
        heard, self.heard = self.heard, []
        assert not self.timeline.errors
        return " ".join(heard)

    def wait(self, seconds):
        self.later(seconds, lambda: None)
        self.run()


class Worker(Actor):
    def __init__(self, tree, name):
        super().__init__(tree)
        self.tree, self.name = tree, name

    def on_start(self):
        self.tree.actors[self.name] = self
        self.tree.heard.append(f"+{self.name}")
        self.tree.started_at.append(self.tree.monotonic())

    def on_stop(self):
        self.tree.heard.append(f"-{self.name}")


class SlowToStop(Worker):
    def shut_down(self):
        self.after(5, self.exit)


class DeadOnArrival(Worker):
    def on_start(self):
        super().on_start()
        if len(self.tree.started_at) <= 14:
            raise OSError("The port is taken.")


@pytest.fixture
def tree():
    tree = Tree()
    yield tree
    tree.timeline.close()


def test_children_start_in_order_and_each_stops_only_after_those_behind_it(tree):
    inner = tree.branch("inner", tree.worker("b"), tree.worker("c", kind=SlowToStop))
    assert tree.start(tree.worker("a"), inner, tree.worker("d", kind=SlowToStop)) == "+a +b +c +d"
    tree.ref.stop(block=False)
    assert tree.run() == "-d -c -b -a"
    assert tree.exits == [None]


@pytest.mark.parametrize(
    ("strategy", "story"),
    [
        (Strategy.ONE_FOR_ONE, "-b +b"),
        (Strategy.ONE_FOR_ALL, "-b -d -c -a +a +b +c +d"),
        (Strategy.REST_FOR_ONE, "-b -d -c +b +c +d"),
    ],
)
def test_the_strategy_says_who_restarts_with_a_child(tree, strategy, story):
    tree.start(*map(tree.worker, "abcd"), strategy=strategy)
    assert tree.crash("b") == story


@pytest.mark.parametrize(
    ("restart", "after_a_crash", "after_finishing"),
    [
        (Restart.PERMANENT, "-a +a", "-b +b"),
        (Restart.TRANSIENT, "-a +a", "-b"),
        (Restart.TEMPORARY, "-a", "-b"),
    ],
)
def test_the_restart_type_says_whether_a_child_returns(
    tree, restart, after_a_crash, after_finishing
):
    tree.start(tree.worker("a", restart), tree.worker("b", restart))
    assert (tree.crash("a"), tree.finish("b")) == (after_a_crash, after_finishing)


def test_a_temporary_child_neither_takes_its_siblings_down_nor_returns_with_them(tree):
    temporaries = (tree.worker(name, Restart.TEMPORARY) for name in "bc")
    tree.start(tree.worker("a"), *temporaries, strategy=Strategy.ONE_FOR_ALL)
    assert tree.crash("b") == "-b"
    assert tree.crash("a") == "-a -c +a"


def test_a_second_crash_during_a_restart_keeps_the_order(tree):
    tree.start(*map(tree.worker, "abc"), strategy=Strategy.REST_FOR_ONE)
    tree.actors["c"].exit(OSError())
    assert tree.crash("a") == "-c -a -b +a +b +c"


def test_too_many_crashes_end_the_supervisor_and_its_own_restarts_it(tree):
    inner = tree.branch("inner", *map(tree.worker, "ab"), intensity=Intensity(crashes=2))
    tree.start(inner, tree.worker("c"))
    assert [tree.crash(name) for name in "aba"] == ["-a +a", "-b +b", "-a -b +a +b"]
    node = describe(tree.root, "/").children[0]
    assert node.restarts == 1 and node.last_error.startswith("Escalated: a kept ending")


def test_escalation_past_the_root_ends_the_tree(tree):
    never = {"intensity": Intensity(crashes=0)}
    tree.start(tree.worker("a"), tree.branch("inner", tree.worker("b"), **never), **never)
    assert tree.crash("b") == "-b -a"
    assert [type(cause) for cause in tree.exits] == [Escalated]


def test_crashes_older_than_the_period_are_forgotten(tree):
    tree.start(tree.worker("a"), intensity=Intensity(crashes=1, period=10))
    for _ in range(5):
        assert tree.crash("a") == "-a +a"
        tree.wait(11)


def test_kills_are_not_counted_and_wait_for_no_backoff(tree):
    tree.start(tree.branch("inner", tree.worker("a"), intensity=Intensity(crashes=0)))
    for _ in range(20):
        assert tree.root.kill("inner/a")
        assert tree.run() == "-a +a"
    assert tree.monotonic() < 0.001
    assert not tree.root.kill("inner/nobody")


def test_backoff_doubles_with_jitter_up_to_its_limit_and_never_escalates_for_one_child(tree):
    intensity = Intensity(crashes=1, per_child=True, first_delay=0.01, longest_delay=5)
    tree.start(tree.worker("a", kind=DeadOnArrival), intensity=intensity)
    waits = [later - earlier for earlier, later in pairwise(tree.started_at)]
    shares = [wait / min(5, 0.01 * 2**failures) for failures, wait in enumerate(waits)]
    assert len(shares) == 14 and all(0.5 <= share <= 1.001 for share in shares)
    assert max(shares) - min(shares) > 0.2
    assert tree.actors["a"].alive and not tree.exits

    tree.wait(intensity.period + 1)
    crashed_at = tree.monotonic()
    tree.crash("a")
    assert tree.started_at[-1] - crashed_at <= 0.011


def test_a_child_that_cannot_be_made_is_a_crash_like_any_other(tree):
    tree.start(Child("a", lambda cause: 1 / 0), intensity=Intensity(crashes=3))
    assert "ZeroDivisionError" in str(tree.exits[0])


def test_a_call_caught_by_restarts_is_answered_once_by_the_next_incarnation(tree):
    address, answers = Address(), []

    class Echo(Worker):
        def on_start(self):
            super().on_start()
            address.bind(self)

        def on_receive(self, request):
            if len(tree.started_at) < 3:
                raise Killed
            request.answer(request.message)

    tree.start(tree.worker("a", kind=Echo))
    for message in "xy":
        address.call(message, lambda value, error: answers.append(value))
    assert tree.run() == "-a +a -a +a"
    assert answers == ["x", "y"]


def test_a_child_that_crashes_while_the_tree_stops_is_not_restarted(tree):
    tree.start(tree.worker("a"), tree.worker("b"), tree.worker("c", kind=SlowToStop))
    tree.ref.stop(block=False)
    assert tree.crash("b") == "-b -c -a"
    assert tree.exits == [None]
