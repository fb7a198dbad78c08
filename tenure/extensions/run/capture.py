"""What a process prints and how it exits, for results and error messages."""

import asyncio
import os
import signal

KEPT_BYTES = 1 << 20


def describe_exit(status: int | None) -> str:
    if status is None:
        return "lost its supervisor"
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


class Capture:
    """Collects printed output, a piece for each turn of the loop, lest a flood starve it."""

    def __init__(self) -> None:
        self._source, self.descriptor = os.pipe()
        self._kept = bytearray()
        self.truncated = False
        os.set_blocking(self._source, False)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._source, self._read)

    def close(self) -> None:
        self._loop.remove_reader(self._source)
        for _ in range(32):  # all that a pipe can hold, but no more if a survivor is still writing
            if not self._read():
                break
        os.close(self._source)
        os.close(self.descriptor)

    @property
    def text(self) -> str:
        """The last `KEPT_BYTES` of it."""
        return self._kept.decode(errors="replace")

    def _read(self) -> bool:
        try:
            self._kept += os.read(self._source, 1 << 16)
        except BlockingIOError:
            return False
        if len(self._kept) > KEPT_BYTES:
            del self._kept[:-KEPT_BYTES]
            self.truncated = True
        return True
