"""Entries that are only ever added, and are read from the database rather than from memory."""

from hashlib import sha256
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sa

from splice.model.errors import Invalid
from splice.store.aside import Aside
from splice.store.schema import LONGEST_KEY, entries
from splice.store.table import Journal

_PRUNED_AT_ONCE = 1000


class Entry[B](NamedTuple):
    subject: str
    project: str | None
    time: float
    body: B
    marker: str  # give it to `read` for the entries after this one


class Log[B]:
    """The entries of one kind."""

    def __init__(self, kind: str, body: type[B], keep: float, most: int | None, journal: Journal, aside: Aside) -> None:
        self.kind, self.keep, self._most, self._journal, self._aside = kind, keep, most, journal, aside
        self._decode = msgspec.json.Decoder(body).decode

    def append(self, subject: str, project: str | None, time: float, body: B) -> None:
        """Inside `Store.write`: the entry is committed or undone with the operation."""
        assert self._journal.open, "outside Store.write, use Log.note"
        self._journal.logged.append(self._row(subject, project, time, body))

    async def note(self, subject: str, project: str | None, time: float, body: B) -> None:
        """Outside `Store.write`: a commit of its own, which does not take the counter."""
        await self._aside.save(entries, [self._row(subject, project, time, body)])

    def _row(self, subject: str, project: str | None, time: float, body: B) -> dict[str, Any]:
        keys = {"kind": self.kind, "subject": _fit(subject), "project": project and _fit(project)}
        return keys | {"time": time, "body": msgspec.json.encode(body)}

    async def read(
        self,
        subject: str | None = None,
        project: str | None = None,
        since: float | None = None,
        until: float | None = None,
        marker: str | None = None,
        limit: int = 100,
    ) -> list[Entry[B]]:
        """Newest first, with `since <= time <= until`. None matches all."""
        c = entries.c
        where: list[Any] = [c.kind == self.kind]
        where += [
            column == _fit(value) for column, value in ((c.subject, subject), (c.project, project)) if value is not None
        ]
        where += [] if since is None else [c.time >= _finite(since)]
        where += [] if until is None else [c.time <= _finite(until)]
        if marker:
            try:
                time, number = msgspec.json.decode(f"[{marker.replace('_', ',')}]", type=tuple[float, int])
            except ValueError:
                raise Invalid(f"marker: {marker!r} is not the marker of an entry.") from None
            where += [
                c.time <= time,
                sa.or_(c.time < time, c.id < sa.literal(max(0, min(number, 2**62)), sa.BigInteger)),
            ]
        query = sa.select(c.subject, c.project, c.time, c.body, c.id).where(*where)
        rows = await self._aside.run(query.order_by(c.time.desc(), c.id.desc()).limit(limit))
        return [Entry(s, p, time, self._decode(body), f"{time!r}_{number}") for s, p, time, body, number in rows]

    async def prune(self, now: float) -> None:
        """In small steps, so that no writer waits long."""
        c, cutoff = entries.c, now - self.keep
        if self._most:
            newest = sa.select(c.time).where(c.kind == self.kind).order_by(c.time.desc())
            cutoff = max([cutoff, *(time for (time,) in await self._aside.run(newest.offset(self._most - 1).limit(1)))])
        old = sa.select(c.id).where(c.kind == self.kind, c.time < cutoff).limit(_PRUNED_AT_ONCE)
        while rows := await self._aside.run(old):
            await self._aside.run(entries.delete().where(c.id.in_([number for (number,) in rows])))


def _fit(text: str) -> str:
    """As every database can store it. A long text keeps its start, and a digest to tell it from others."""
    fit = text.replace("\0", "\ufffd").encode(errors="replace").decode()
    return fit if len(fit) <= LONGEST_KEY else fit[: LONGEST_KEY - 64] + sha256(fit.encode()).hexdigest()


def _finite(time: float) -> float:
    return max(-1e18, min(1e18, float(time)))  # MariaDB knows no infinity
