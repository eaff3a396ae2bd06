"""Which server does the work that one is enough for."""

import time
from uuid import uuid4

import sqlalchemy as sa

from splice.store.aside import Aside
from splice.store.schema import lease

TERM = 6.0


class Lease:
    """The holder keeps counting, and another takes over once the count has stood still for a term.

    No two machines' clocks are compared. A holder that was stalled may finish the step that it had begun.
    """

    def __init__(self, aside: Aside, name: str) -> None:
        """A server that starts takes over at once from an earlier one of its name."""
        self._aside, self._server = aside, name[-200:]
        self._name = f"{self._server} {uuid4()}"
        self._seen, self._seen_since, self._until = -1, 0.0, 0.0

    @property
    def held(self) -> bool:
        return time.monotonic() < self._until

    async def renew(self) -> None:
        """Or take it, if it is free. Call this several times a term."""
        started, read = time.monotonic(), sa.select(lease.c.holder, lease.c.beat)
        [(holder, beat)] = await self._aside.run(read)
        restarted = self._seen < 0 and (holder or "").rpartition(" ")[0] == self._server
        if beat != self._seen:
            self._seen, self._seen_since = beat, time.monotonic()
        if restarted or holder in (None, self._name) or started > self._seen_since + TERM:
            await self._aside.run(lease.update().where(lease.c.beat == beat).values(holder=self._name, beat=beat + 1))
            [(holder, _)] = await self._aside.run(read)
        self._until = started + TERM if holder == self._name else 0

    async def release(self) -> None:
        if self._until:
            self._until = 0
            await self._aside.run(lease.update().where(lease.c.holder == self._name).values(holder=None))
