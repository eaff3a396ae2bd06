"""Content too large for a record. It passes through memory a chunk at a time, and never takes the counter."""

import time
from collections.abc import AsyncIterable, AsyncIterator, Callable
from contextlib import suppress
from itertools import count

import sqlalchemy as sa

from splice.model.errors import Unavailable
from splice.store.aside import Aside
from splice.store.schema import chunks

CHUNK = 2**20
_UNCLAIMED_FOR = 3600.0


class Blobs:
    """Store a blob under a new key, and then write the record that names it: only that says that it is whole."""

    def __init__(self, aside: Aside) -> None:
        self._aside = aside
        self.keepers: list[Callable[[str], object]] = []  # a blob for whose key none is true goes after an hour

    async def put(self, key: str, content: AsyncIterable[bytes]) -> None:
        """Durable when it returns. If `content` raises, what was stored is dropped."""
        pending, numbers = bytearray(), count()

        async def store() -> None:
            row = {"name": key, "number": next(numbers), "time": time.time(), "body": bytes(pending[:CHUNK])}
            del pending[:CHUNK]
            await self._aside.save(chunks, [row])

        try:
            async for piece in content:
                pending += piece
                while len(pending) > CHUNK:
                    await store()
            await store()
        except Exception:
            with suppress(Unavailable):  # it is then pruned
                await self.drop(key)
            raise

    async def read(self, key: str) -> AsyncIterator[bytes]:
        """Nothing for an unknown key. It ends early if the blob is dropped meanwhile, so check the size or digest."""
        for number in count():
            rows = await self._aside.run(
                sa.select(chunks.c.body).where(chunks.c.name == key, chunks.c.number == number)
            )
            if not rows:
                return
            yield rows[0][0]

    async def drop(self, key: str) -> None:
        for (number,) in await self._aside.run(sa.select(chunks.c.number).where(chunks.c.name == key)):
            await self._aside.run(chunks.delete().where(chunks.c.name == key, chunks.c.number == number))

    async def prune(self, now: float) -> None:
        """Drop what a crash left between a blob and its record."""
        old = sa.select(chunks.c.name).group_by(chunks.c.name).having(sa.func.max(chunks.c.time) < now - _UNCLAIMED_FOR)
        for (key,) in await self._aside.run(old):
            if not any(keeps(key) for keeps in self.keepers):
                await self.drop(key)
