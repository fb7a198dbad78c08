"""Where an attempt's code is just now, for an operator who wonders why it does not end."""

from __future__ import annotations

import gc
import sys
import threading
import traceback
from pathlib import Path
from types import FrameType
from typing import Any

from tenure.logs import redact
from tenure.turn.attempt import Attempt
from tenure.turn.internals import frames_of
from tenure.turn.jobs import thread_of

_PLUMBING = (str(Path(__file__).parent), str(Path(traceback.__file__).parent / "asyncio"))
_reading_frames = threading.Lock()


def frames_by_thread() -> dict[int, FrameType]:
    """`sys._current_frames()`, with the garbage collector off.

    On Python 3.11 a collection inside that call can deadlock the whole process (gh-106883).
    """
    with _reading_frames:
        was_on = gc.isenabled()
        gc.disable()
        try:
            return sys._current_frames()
        finally:
            if was_on:
                gc.enable()


def stack_of(attempt: Attempt) -> list[str]:
    """Lines like a traceback's, outermost first. Any thread may ask, so a blocked loop shows."""
    activity = getattr(attempt, "activity", None)  # The attempt may be ending, on another thread.
    calls = list(activity.calls) if activity else []
    runs, by_thread = list(attempt.effects), frames_by_thread()
    tasks = [attempt.task, *(call.branch.task for call in calls)]
    frames: list[FrameType] = []
    for task in dict.fromkeys([*tasks, *(run.work for run in runs)]):
        if task and not task.done():
            coroutine: Any = task.get_coro()
            if getattr(coroutine, "cr_running", False):
                frames += _running(by_thread.get(attempt.env.thread))
            else:
                frames += frames_of(task)
    for job in [*attempt.threads, *(job for run in runs for job in list(run.threads))]:
        frames += _running(by_thread.get(thread_of.get(job, 0)))
    ours = [(f, f.f_lineno) for f in frames if not f.f_code.co_filename.startswith(_PLUMBING)]
    return [redact(line.rstrip()) for line in traceback.StackSummary.extract(iter(ours)).format()]


def _running(frame: FrameType | None) -> list[FrameType]:
    """A thread's frames from where Tenure called the user's code."""
    frames = [each for each, _ in traceback.walk_stack(frame)][::-1] if frame else []
    entries = [at for at, f in enumerate(frames) if f.f_code.co_filename.startswith(_PLUMBING[0])]
    return frames[entries[0] :] if entries else []
