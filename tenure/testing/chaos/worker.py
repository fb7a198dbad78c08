"""What a chaos run puts in each worker: the scripted agent, and an observer that takes notes."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator
from pathlib import Path
from random import Random

import psutil

from tenure.actors.wiring import Observer
from tenure.host.settings import Settings
from tenure.testing import scripted
from tenure.testing.recorder import FileRecorder
from tenure.turn.port import Agents

NOTES = "TENUREX_CHAOS_NOTES"
"""The variable that names the recorder's folder."""


async def app() -> AsyncIterator[Agents]:
    yield scripted.agents(_recorder(), Random(), limited=True)


def observer(settings: Settings) -> Observer:
    _recorder().note("worker", "", pid=os.getpid(), started=psutil.Process().create_time())
    return _recorder().observer(settings.cancel_timeout)


def _recorder() -> FileRecorder:
    return FileRecorder(Path(os.environ[NOTES]))
