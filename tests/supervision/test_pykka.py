"""Tenure's actors as pykka's own API sees them, on the real dispatcher.

They rest on hooks that pykka does not publish, which an upgrade may move.
"""

import asyncio
import threading
from contextlib import closing
from queue import Queue
from random import Random

import pykka
import pytest

from tenure.adapters.dispatcher import Dispatcher
from tenure.supervision.actor import Actor, Killed, actor_of, monitor
from tenure.supervision.address import Address
from tenure.supervision.supervisor import Child, Supervisor
from tests.support.waiting import DEADLINE


class Counter(Actor):
    """Adds up the numbers that it is sent, and raises the exceptions."""

    def __init__(self, scheduler, hooks, address=None):
        super().__init__(scheduler)
        self.total, self._hooks, self._address = 0, hooks, address

    def on_start(self):
        if self._address:
            self._address.bind(self)
        self._hooks.put("start")

    def on_receive(self, message):
        if isinstance(message, BaseException):
            raise message
        self.total += message
        return self.total

    def on_failure(self, exception_type, exception_value, traceback):
        self._hooks.put(exception_value)

    def on_stop(self):
        self._hooks.put("stop")

    def double(self):
        return 2 * self.total


class SlowToStop(Counter):
    def shut_down(self):
        self._hooks.put("asked")


@pytest.fixture
def dispatcher():
    with closing(Dispatcher()) as dispatcher:
        yield dispatcher


@pytest.fixture
def hooks():
    return Queue()


def heard(hooks, count):
    return [hooks.get(timeout=DEADLINE) for _ in range(count)]


@pytest.mark.parametrize(
    "hook", ["_create_actor_inbox", "_create_future", "_start_actor_loop", "_stop"]
)
def test_each_hook_that_is_overridden_is_still_pykkas(hook):
    assert hook in vars(pykka.Actor) and hook in vars(Actor)


def test_an_actor_is_started_told_asked_and_stopped_through_its_reference(dispatcher, hooks):
    ref = Counter.start(dispatcher, hooks)
    assert isinstance(ref, pykka.ActorRef)
    ref.tell(1)
    assert ref.ask(2, timeout=DEADLINE) == 3
    assert ref.proxy().double().get(timeout=DEADLINE) == 6
    assert ref.stop(timeout=DEADLINE) is True
    assert heard(hooks, 2) == ["start", "stop"]
    assert ref.stop(timeout=DEADLINE) is False
    with pytest.raises(pykka.ActorDeadError):
        ref.tell(1)


def test_many_threads_may_use_one_reference(dispatcher, hooks):
    ref = Counter.start(dispatcher, hooks)
    threads = [threading.Thread(target=lambda: [ref.tell(1) for _ in range(500)]) for _ in "abcd"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert ref.ask(0, timeout=DEADLINE) == 2000


def test_an_actor_has_no_thread_and_an_applications_stop_all_spares_it(dispatcher, hooks):
    threads = set(threading.enumerate())
    ref = Counter.start(dispatcher, hooks)
    assert set(threading.enumerate()) <= threads
    pykka.ActorRegistry.stop_all(timeout=DEADLINE)
    assert ref.ask(1, timeout=DEADLINE) == 1


def test_an_error_under_ask_goes_to_the_caller_and_the_actor_lives(dispatcher, hooks):
    ref = Counter.start(dispatcher, hooks)
    with pytest.raises(KeyError):
        ref.ask(KeyError(), timeout=DEADLINE)
    assert ref.ask(1, timeout=DEADLINE) == 1


@pytest.mark.parametrize("error", [ValueError(), asyncio.CancelledError()], ids=repr)
def test_an_error_under_tell_ends_that_actor_alone_and_is_noticed(dispatcher, hooks, error):
    ref, neighbour = Counter.start(dispatcher, hooks), Counter.start(dispatcher, Queue())
    exits, asked = Queue(), Queue()
    monitor(ref, exits.put)
    dispatcher.soon(lambda: (ref.tell(error), asked.put(ref.ask(1, block=False))))
    assert heard(hooks, 2) == ["start", error] and heard(exits, 1) == [error]
    with pytest.raises(pykka.ActorDeadError):
        asked.get(timeout=DEADLINE).get(timeout=DEADLINE)
    assert not ref.is_alive() and neighbour.ask(1, timeout=DEADLINE) == 1


def test_a_stop_is_answered_only_once_the_actor_has_ended(dispatcher, hooks):
    ref = SlowToStop.start(dispatcher, hooks)
    stopped = ref.stop(block=False)
    assert heard(hooks, 2) == ["start", "asked"]
    with pytest.raises(pykka.Timeout):
        stopped.get(timeout=0)
    dispatcher.soon(actor_of(ref).exit)
    assert stopped.get(timeout=DEADLINE) is True


def test_a_restart_resets_what_an_actor_owns_and_its_address_leads_to_the_new_one(
    dispatcher, hooks
):
    address, killed = Address(), Killed()
    child = Child("counter", lambda cause: Counter.start(dispatcher, hooks, address))
    root = Supervisor.start(dispatcher, Random(), lambda: [child])
    address.tell(5)
    address.tell(killed)
    assert heard(hooks, 3) == ["start", killed, "start"]
    address.tell(1)
    assert address.actor.actor_ref.ask(0, timeout=DEADLINE) == 1
    assert root.stop(timeout=DEADLINE) is True
    assert heard(hooks, 1) == ["stop"]
