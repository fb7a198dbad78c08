"""Test your own agent as Tenure tests itself: on the real runtime, with crashes.

`throwaway` is a runtime whose clock can jump and which can be crashed. `crash_at_every_call` tries
each place where a crash can fall. `check` replays stored turns against changed code. With pytest,
the `tenure_runtime` fixture opens throwaways.
"""

from tenure.testing.crashes.history import Trial
from tenure.testing.crashes.series import crash_at_every_call
from tenure.testing.deploys import check
from tenure.testing.runtime import ThrowawayRuntime, throwaway

__all__ = ["ThrowawayRuntime", "Trial", "check", "crash_at_every_call", "throwaway"]
