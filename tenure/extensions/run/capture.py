"""What a process prints and how it exits, for results and error messages."""

import asyncio
import os
import signal

KEPT_BYTES = 1 << 20


