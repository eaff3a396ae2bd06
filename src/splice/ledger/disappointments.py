"""The recent Placement calls that left Nova without a host, kept so that an operator can ask why."""

import asyncio
import logging
import re
from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime

from splice.explanation import Disappointment
from splice.model.errors import NotFound, Unavailable
from splice.store.store import Store

log = logging.getLogger(__name__)
KEEP, MOST = 86400, 20_000  # seconds, and entries
BURST, RATE = 300, 5  # that a worker keeps at once, and each second after that
LONGEST = 16384  # characters of a query
_REQUEST_ID = re.compile(r"req-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Disappointments:
    def __init__(self, store: Store, clock: Callable[[], float]) -> None:
        self._log, self._clock = store.log("disappointment", Disappointment, keep=KEEP, most=MOST), clock
        self._allowance, self._last = float(BURST), clock()
        self._latest = deque[tuple[str, str | None, str | None]](maxlen=64)
        self._waiting = deque[Disappointment]()
        self._writer: asyncio.Task[None] | None = None

    def keep(self, own_id: str, their_id: str | None, query: str | None, version: int, refusal: str | None) -> None:
        """Returns at once. The entry is written afterwards, and leaves the ledger's counter alone."""
        now, their_id = self._clock(), their_id if _REQUEST_ID.fullmatch(their_id or "") else None
        self._allowance, self._last = min(BURST, self._allowance + RATE * max(0, now - self._last)), now
        if self._allowance < 1 or len(query or "") > LONGEST:
            return
        if their_id and refusal:  # Nova tries the same claim on one host after another
            if (their_id, query, refusal) in self._latest:
                return
            self._latest.append((their_id, query, refusal))
        self._allowance -= 1
        at = datetime.fromtimestamp(now, UTC)
        self._waiting.append(Disappointment(own_id, their_id, at, query, refusal and refusal[:1000], version))
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._write())

    async def _write(self) -> None:
        while self._waiting:
            each = self._waiting.popleft()
            try:  # the column for a project holds the second key
                await self._log.note(each.request_id, each.global_request_id, each.at.timestamp(), each)
            except Unavailable as error:
                log.warning("%s was not kept for `splice explain`: %s", each.request_id, error)

    async def recent(self, limit: int, own_id: str | None = None, their_id: str | None = None) -> list[Disappointment]:
        """The newest first."""
        if self._writer:
            await asyncio.wait([self._writer], timeout=2)
        return [entry.body for entry in await self._log.read(own_id, their_id, limit=limit)]

    async def find(self, typed: str) -> Disappointment:
        """The newest with this id, ours or the caller's."""
        wanted = "req-" + typed.strip().lower().removeprefix("req-")
        if _REQUEST_ID.fullmatch(wanted):
            for each in await self.recent(1, own_id=wanted) or await self.recent(1, their_id=wanted):
                return each
        raise NotFound(
            f"No query of the last day with the id {typed} came back empty. If Nova found no host, its filters may "
            "have dropped all that were offered: see the scheduler's log. `splice explain --recent` lists those kept."
        )
