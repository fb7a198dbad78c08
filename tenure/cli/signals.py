"""How a command that hosts agents is told to stop."""

from __future__ import annotations

import asyncio
import signal

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def first_signal() -> asyncio.Future[int]:
    """The second one ends the process, even if agent code is blocking the event loop."""
    loop = asyncio.get_running_loop()
    signalled: asyncio.Future[int] = loop.create_future()
    heeded = [number for number in _STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]

    def stop(number: int, frame: object) -> None:
        for each in heeded:
            signal.signal(each, signal.SIG_DFL)
        loop.call_soon_threadsafe(signalled.set_result, number)

    for number in heeded:
        # This wakes the loop whichever thread the signal lands on; `stop` needs no free loop.
        loop.add_signal_handler(number, lambda: None)
        signal.signal(number, stop)
    return signalled
