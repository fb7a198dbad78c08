"""Tenure's actors rest on hooks that pykka does not publish, which an upgrade may move."""

import asyncio
import threading

import pykka
import pytest

from tenure.supervision.actor import Actor


class Scheduler:
    def __init__(self):
        self.due = []

    def soon(self, fn, *args):
        self.due.append((fn, args))

    def run(self):
        for fn, args in self.due:
            fn(*args)
        self.due.clear()


class Recorder(Actor):
    def __init__(self):
        super().__init__(Scheduler())
        self.heard, self.exits = [], []
        self.launch(self.exits.append)

    def on_receive(self, message):
        if isinstance(message, BaseException):
            raise message
        self.heard.append(message)


@pytest.mark.parametrize("hook", ["_create_actor_inbox", "_create_future", "_start_actor_loop"])
def test_each_hook_that_is_overridden_is_still_pykkas(hook):
    assert hook in vars(pykka.Actor) and hook in vars(Actor)


def test_an_actor_has_no_thread_and_no_place_in_the_global_registry():
    threads = set(threading.enumerate())
    actor = Recorder()
    assert set(threading.enumerate()) <= threads
    assert actor.actor_ref not in pykka.ActorRegistry.get_all()


def test_pykkas_own_reference_reaches_the_mailbox_in_order():
    actor = Recorder()
    actor.tell("one")
    actor.actor_ref.tell("two")
    assert actor.heard == []
    actor.scheduler.run()
    assert actor.heard == ["one", "two"]


@pytest.mark.parametrize("error", [ValueError(), asyncio.CancelledError()], ids=repr)
def test_an_error_in_a_handler_ends_that_actor_alone_and_is_noticed(error):
    actor, neighbour = Recorder(), Recorder()
    actor.tell(error)
    actor.tell("never heard")
    actor.scheduler.run()
    assert (actor.exits, actor.heard) == ([error], [])
    assert not actor.actor_ref.is_alive() and neighbour.actor_ref.is_alive()
