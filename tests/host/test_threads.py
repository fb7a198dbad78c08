"""The pool of threads behind commits, reads and users' sync functions."""

import threading
from asyncio import CancelledError
from concurrent.futures import Future
from contextlib import closing

from tenure.adapters.threads import ThreadPool
from tests.support.waiting import DEADLINE


def into(future):
    return lambda value, error: future.set_result(value)


def test_a_job_that_follows_from_a_result_stays_on_its_thread():
    first, second = Future(), Future()

    def follow(value, error):
        first.set_result(value)
        pool.submit(threading.current_thread, into(second))

    with closing(ThreadPool("test", 8)) as pool:
        pool.submit(threading.current_thread, follow)
        assert first.result(DEADLINE) is second.result(DEADLINE)


def test_a_job_that_follows_from_a_result_runs_however_the_callback_ends():
    result = Future()

    def follow(value, error):
        pool.submit(lambda: "ran", into(result))
        raise CancelledError

    with closing(ThreadPool("test", 8)) as pool:
        pool.submit(int, follow)
        assert result.result(DEADLINE) == "ran"


def test_several_jobs_that_follow_from_one_result_run_at_once():
    barrier, results = threading.Barrier(3), [Future() for _ in range(3)]

    def follow(value, error):
        for result in results:
            pool.submit(lambda: barrier.wait(DEADLINE), into(result))

    with closing(ThreadPool("test", 8)) as pool:
        pool.submit(int, follow)
        assert {result.result(DEADLINE) for result in results} == {0, 1, 2}
