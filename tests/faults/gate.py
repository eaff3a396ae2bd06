"""Keeps clients from starting a guest with handles that a restore or a renumbering has made obsolete.

No control plane can stop a user who does that. Guests that already exist are not protected by the gate.
"""

import asyncio
import time
from contextlib import asynccontextmanager


class StartGate:
    def __init__(self):
        self._is_open, self._start_count, self._opened_at = True, 0, 0.0

    @asynccontextmanager
    async def block_starts(self):
        self._is_open = False
        while self._start_count:
            await asyncio.sleep(0.02)
        try:
            yield
        finally:
            self._is_open, self._opened_at = True, time.monotonic()

    async def wait_until_open(self):
        while not self._is_open:
            await asyncio.sleep(0.1)

    async def run_if_current(self, read_at, start_guest):
        """Await `start_guest()` unless starts were blocked since `read_at`. Return whether it ran."""
        if not self._is_open or read_at < self._opened_at:
            return False
        self._start_count += 1
        try:
            await start_guest()
        finally:
            self._start_count -= 1
        return True
