"""Long work on the event loop, with other requests served in between."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable

_TURN = 0.005  # seconds


async def give_way() -> None:
    await asyncio.sleep(0.001)  # with 0, each step of another request would wait for a whole turn


async def in_turns[T](items: Iterable[T]) -> AsyncIterator[T]:
    """The state may change between any two items."""
    pause = time.perf_counter() + _TURN
    for item in items:
        yield item
        if time.perf_counter() > pause:
            await give_way()
            pause = time.perf_counter() + _TURN
