"""The one transaction, and keeping memory equal to the database."""

import asyncio
import logging
import random
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import Context, copy_context
from functools import partial
from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple
from uuid import uuid4

import msgspec
import sqlalchemy as sa

from splice.model.errors import Invalid, Unavailable
from splice.store.aside import Aside
from splice.store.blobs import Blobs
from splice.store.connection import Busy, Lost, Values
from splice.store.database import Database, Position
from splice.store.log import Log
from splice.store.schema import entries, records
from splice.store.table import Journal, Table

log = logging.getLogger(__name__)
_encode = msgspec.json.Encoder().encode

READ_PATIENCE, WRITE_PATIENCE = 3.0, 10.0  # seconds of trying again after a first failure
_TURN = 0.1  # seconds after which no more operations join a commit, so that other servers get the counter
_RACES = 20  # that a write may lose in a row on one node
_RECEIPT = "receipt"  # a tombstone in each commit, named for its process, shows later whether it happened


class Rehearsed(Exception):
    """An operation raises this to take its changes back and give a result all the same, as in a dry run."""

    def __init__(self, result: object) -> None:
        self.result = result


class Write(NamedTuple):
    operation: Callable[[], Any]
    context: Context
    future: asyncio.Future[Any]


class Commit(NamedTuple):
    position: Position
    records: list[Values]
    entries: list[Values]
    outcomes: list[tuple[Any, Exception | None, list[Callable[[], object]]]]  # of the first writes in the queue


class Store:
    """Belongs to one event loop.

    Nothing awaits between a transaction's first change and its commit or undoing, so no reader sees an uncommitted
    record. For the same reason, whatever is read between two awaits is one snapshot. Records that are loaded from
    the database enter memory only once its synchronous standbys have them, so no answer rests on what a failover loses.
    """

    def __init__(self, database: Database) -> None:
        self.database, self.aside = database, Aside(database.url)
        self.blobs = Blobs(self.aside)
        self.position: Position | None = None
        self._position_before_reconnect: Position | None = None
        self._connect_failure: str | None = None
        self._tables: dict[str, Table[Any]] = {}
        self._logs: list[Log[Any]] = []
        self._journal, self._name = Journal(), str(uuid4())
        self._queue: deque[Write] = deque()
        self._doubt: Commit | None = None  # it was begun, and did not end well
        self._sent = False  # whether it got as far as COMMIT
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def table[R: msgspec.Struct](self, kind: str, record: type[R], key: str = "uuid") -> Table[R]:
        """Declare a kind of record. All are declared before the first read."""
        table = self._tables[kind] = Table(kind, record, attrgetter(key), self._journal)
        return table

    def log[T](self, kind: str, body: type[T], keep: float, most: int | None = None) -> Log[T]:
        """Declare a kind of log entry. The newest `most` are kept, for `keep` seconds."""
        self._logs.append(Log(kind, body, keep, most, self._journal, self.aside))
        return self._logs[-1]

    async def expire(self, now: float) -> None:
        for each in self._logs:
            await each.prune(now)
        await self.blobs.prune(now)

    def refresh(self) -> None:
        """Take in every write that any server has acknowledged."""
        if self._connected().position() != self.position:
            with self.database.reading() as position:
                self._catch_up(position)

    async def fresh(self) -> None:
        """`refresh`, connecting again if need be. Those who ask together share a round trip."""
        try:
            if self.database.local:
                self.refresh()
            else:
                await asyncio.shield(self._one("reading", self._persist, self.refresh, READ_PATIENCE))
        except Unavailable as error:
            raise Unavailable(str(error), "no_database") from None

    async def write[**P, T](self, operation: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run an operation on the newest state, and return once its changes are durable.

        If it raises, it has changed nothing, unless the error's code is `outcome_unknown`. Operations that wait
        together share a commit. One that loses a race in the database is undone and run again.
        """
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._queue.append(Write(partial(operation, *args, **kwargs), copy_context(), future))
        self._one("writing", self._drain)
        return await future

    def savepoint(self) -> AbstractContextManager[None]:
        """Inside an operation: roll back the block if it raises. Required wherever a failed write attempt is caught."""
        return self._journal.savepoint()

    def after_commit(self, callback: Callable[[], object]) -> None:
        """Inside an operation: call this once, here, if the operation is committed."""
        self._journal.callbacks.append(callback)

    def _one(self, name: str, work: Callable[..., Any], *args: Any) -> asyncio.Task[None]:
        """The task of that name, which is started unless it is running."""
        if name not in self._tasks or self._tasks[name].done():
            self._tasks[name] = asyncio.create_task(work(*args), context=Context())
        return self._tasks[name]

    def _connected(self) -> Database:
        if self.database.lost or ("connecting" in self._tasks and not self._tasks["connecting"].done()):
            raise Lost(self._connect_failure or "The database is out of reach.")
        return self.database

    async def _connect(self) -> None:
        self._position_before_reconnect = self.position or self._position_before_reconnect
        self.position = None  # a failover or a restore may have changed the past
        try:
            await asyncio.to_thread(self.database.connect)
        except Lost as error:
            self._connect_failure = str(error)  # for the requests that time out during the next attempt
            raise
        self._connect_failure = None
        log.warning("Connected to the database again, at %s.", self.database.name)

    async def _persist(self, step: Callable[[], None], patience: float) -> None:
        """Waiting and connecting happen here, where they do not hold up the event loop."""
        deadline, pause = None, 0.001
        for attempt in count(1):
            try:
                step()
                return
            except (Busy, Lost) as error:
                failure: BaseException = error
            deadline = deadline or time.monotonic() + patience
            if isinstance(failure, Busy) and attempt % _RACES == 0:
                self.database.try_next_node()
            if self.database.lost:
                connecting = self._one("connecting", self._connect)
                connecting.add_done_callback(lambda done: done.cancelled() or done.exception())
                await asyncio.wait([connecting], timeout=deadline - time.monotonic())
                if connecting.done() and (refusal := connecting.exception()):
                    failure, pause = refusal, 0.5
            if time.monotonic() >= deadline:
                raise Unavailable(str(failure))
            await asyncio.sleep(random.uniform(0, pause))
            pause = min(2 * pause, 0.008)

    async def _drain(self) -> None:
        while self._queue:
            waiting = len(self._queue)
            try:
                await self._persist(self._flush, WRITE_PATIENCE)
            except Exception as error:
                in_doubt = len(self._doubt.outcomes) if self._doubt and self._sent else 0
                self._doubt, self._name = None, str(uuid4())
                unknown = Unavailable(f"{error} The change may have been made: look, then retry.", "outcome_unknown")
                refused = Unavailable(f"{error} Nothing was changed.") if isinstance(error, Unavailable) else error
                self._settle([(None, unknown if n < in_doubt else refused, []) for n in range(max(waiting, in_doubt))])
            if self._queue:
                await asyncio.sleep(0)

    def _flush(self) -> None:
        """One attempt at the writes that are first in the queue."""
        database = self._connected()
        if self.position is None:
            self.refresh()  # this may take seconds, so not while holding the counter
        try:
            with database.writing() as taken:
                self._catch_up(taken._replace(revision=taken.revision - 1))
                if self._doubt and self._doubt.position.revision == taken.revision and self._comparable(self._doubt):
                    commit = self._doubt  # nothing has happened since, so it still holds
                    self._send(commit)
                elif self._doubt and self._happened(self._doubt):
                    commit = self._doubt
                else:
                    self._doubt, self._sent = None, False
                    commit = self._run(taken)
                    if commit.records or commit.entries:
                        self._send(commit)
                        self.position = taken
                    self._journal.entries.clear()
        finally:
            self._journal.undo(0)
        if commit is self._doubt and self.position != commit.position:
            self.refresh()
        self._doubt = None
        self._settle(commit.outcomes)

    def _run(self, taken: Position) -> Commit:
        journal, commit, end = self._journal, Commit(taken, [], [], []), time.monotonic() + _TURN
        for write in self._queue:
            length = journal.begin()
            try:
                result = None if write.future.cancelled() else write.context.run(self._operate, write.operation)
                commit.outcomes.append((result, None, journal.callbacks))
                commit.entries.extend(journal.logged)
            except Exception as error:
                journal.undo(length)
                commit.outcomes.append((error.result, None, []) if isinstance(error, Rehearsed) else (None, error, []))
            journal.open = False
            if time.monotonic() > end:
                break
        changed = {(table.kind, key): table.get(key) for table, key, _ in journal.entries}
        if (changed or commit.entries) and not self.database.local:
            changed[_RECEIPT, self._name] = None
        for (kind, key), new in changed.items():
            commit.records.append({"kind": kind, "name": key, "body": new and _encode(new), "revision": taken.revision})
        return commit

    def _operate[T](self, operation: Callable[[], T]) -> T:
        result = operation()
        self._journal.enforce()
        return result

    def _send(self, commit: Commit) -> None:
        try:
            self.database.save(records, commit.records)
            self.database.save(entries, commit.entries)
            self._sent = True
            self.database.commit()
        except Exception:
            if not self.database.local:
                self._doubt = commit
            raise

    def _comparable(self, commit: Commit) -> bool:
        now = self.position
        return bool(now and now.epoch == commit.position.epoch and now.horizon < commit.position.revision)

    def _happened(self, commit: Commit) -> bool:
        """Asked once its revision is spent, after which it can happen no more."""
        if not self._comparable(commit):
            raise Unavailable("The database was out of reach for too long, or was restored.")
        receipt = sa.select(records.c.revision).where(records.c.kind == _RECEIPT, records.c.name == self._name)
        return (commit.position.revision,) in self.database.run(receipt)

    def _settle(self, outcomes: list[tuple[Any, Exception | None, list[Callable[[], object]]]]) -> None:
        for result, error, callbacks in outcomes:
            write = self._queue.popleft()
            for callback in callbacks:
                write.future.get_loop().call_soon(callback, context=write.context)
            if not write.future.done():
                write.future.set_exception(error) if error else write.future.set_result(result)

    def _catch_up(self, target: Position) -> None:
        known = self.position
        if known == target:
            return
        if target != self._position_before_reconnect:  # so that reads go on while a write waits for the standby
            self.database.wait_for_replication()
        self.position = None  # should this fail half-way
        if known and known.epoch == target.epoch and target.horizon <= known.revision <= target.revision:
            for kind, key, body in self.database.rows(known.revision):
                if kind != _RECEIPT:
                    table = self._table(kind)
                    table.apply(key, table.decode(body) if body else None)
        else:
            self._reload()
        self.position = target

    def _reload(self) -> None:
        self.database.version()
        gone = {kind: set(table.rows) for kind, table in self._tables.items()}
        for kind, key, body in self.database.rows(None):
            table = self._table(kind)
            gone[kind].discard(key)
            if (record := table.decode(body or b"")) != table.get(key):
                table.apply(key, record)
        for kind, keys in gone.items():
            for key in keys:
                self._tables[kind].apply(key, None)

    def _table(self, kind: str) -> Table[Any]:
        if kind not in self._tables:
            raise Invalid(f"The database holds records of the kind {kind!r}, from a newer Splice. Upgrade.")
        return self._tables[kind]
