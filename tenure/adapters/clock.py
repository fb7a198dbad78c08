"""The real clock and real ids."""

from __future__ import annotations

import time
from random import Random


class SystemClock:
    now = staticmethod(time.time)


class RandomIds:
    """Random ids, unique but not secret. Its own generator is safe from a user's `random.seed`."""

    def __init__(self) -> None:
        self._bits = Random().getrandbits

    def new(self) -> str:
        return f"{self._bits(96):024x}"
