"""Fixtures for threads that hang, are scarce or are slow to start."""

import threading
from functools import partial

import pytest

from tenure.adapters.threads import ThreadPool
from tenure.turn import jobs


class Hang:
    """A sync function that returns only once it is let go."""

    def __init__(self):
        self.began, self.ended, self._free = [], [], threading.Event()

    def __call__(self, number=0):
        self.began.append(number)
        self._free.wait()
        self.ended.append(number)

    def let_go(self):
        self._free.set()


@pytest.fixture
def hang():
    yield (hang := Hang())
    hang.let_go()


@pytest.fixture
def few_threads(monkeypatch):
    monkeypatch.setattr(jobs, "SESSION_THREADS_MAX", 2)
    monkeypatch.setattr(jobs, "AGENT_THREADS_MAX", 8)


@pytest.fixture
def slow_start(monkeypatch, hang):
    """The system gives users' functions their threads only once `hang` is let go."""
    submit = ThreadPool.submit

    def late(work):
        hang()
        return work()

    def submit_slowly(pool, work, done):
        submit(pool, partial(late, work) if pool._name == "tenure-agent" else work, done)

    monkeypatch.setattr(ThreadPool, "submit", submit_slowly)
