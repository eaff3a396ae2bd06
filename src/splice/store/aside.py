"""The work that does not take the counter. It has a connection and a thread of its own."""

import asyncio
import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import sqlalchemy as sa

from splice.model.errors import Unavailable
from splice.store.connection import Busy, Lost, Values
from splice.store.database import Database

_PATIENCE = 10.0


class Aside:
    """What it is given may be run twice."""

    def __init__(self, url: str) -> None:
        self._url, self._thread = url, ThreadPoolExecutor(1, "database")
        self._database: Database | None = None

    async def call[T](self, work: Callable[[Database], T]) -> T:
        deadline = time.monotonic() + _PATIENCE
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._persist, work, deadline)

    async def run(self, statement: sa.Executable) -> list[Any]:
        return await self.call(lambda database: database.run(statement))

    async def save(self, table: sa.Table, rows: Sequence[Values]) -> None:
        def save(database: Database) -> None:
            with database.transaction():
                database.save(table, rows)
                database.commit()

        await self.call(save)

    def _persist[T](self, work: Callable[[Database], T], deadline: float) -> T:
        failure = Unavailable("The database is too slow.")
        while time.monotonic() < deadline:
            self._database = self._database or Database(self._url, migrate=False)
            if self._database.lost:
                self._database.connect()
            try:
                self._database.position()  # which refuses a node that has been demoted
                return work(self._database)
            except (Busy, Lost) as error:
                failure = error
                time.sleep(random.uniform(0, 0.05))
        raise failure
