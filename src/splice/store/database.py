"""Opening the database, and the SQL of the counter and the records."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import sqlalchemy as sa

from splice.model.errors import Invalid, Unavailable
from splice.store.connection import SESSION_NOT_KEPT, Busy, Connection, Lost, MariaDB, SQLite, Values, parse, public
from splice.store.schema import VERSION, chunks, counter, entries, heartbeats, records
from splice.store.standby import ReplicationBarrier

log = logging.getLogger(__name__)
_VERSIONS = sa.table("alembic_version", sa.column("version_num"))
Row = tuple[str, str, bytes | None]  # kind, name, body


class Position(NamedTuple):
    revision: int
    horizon: int
    epoch: str


class Database:
    """One connection, for one thread at a time. Every failure is an `Unavailable`; see `Busy` and `Lost`.

    SQLAlchemy writes the statements once and the driver runs them, which makes a claim's SQL four times cheaper.
    """

    def __init__(self, url: str, migrate: bool = True, patient: bool = False, require_durability: bool = True) -> None:
        """Only a caller that writes nothing may turn off `require_durability`."""
        self._require_durability, self._barrier = require_durability, ReplicationBarrier(self._open_second_connection)
        self._has_unsafe_settings = self._has_synchronous_standby = False
        self.url, self._nodes, self._patient = url, parse(url), patient
        self.local, self.lost, self._reading = self._nodes[0][0] is SQLite, True, False
        self.connect()
        if migrate and self._list_versions() != [VERSION]:
            with closing(Database(self._nodes[-1][1].render_as_string(False), migrate=False, patient=True)) as other:
                other.migrate()

    def connect(self) -> None:
        """To the first node that works. One that has failed is tried last."""
        reasons: list[str] = []
        for kind, url in list(self._nodes):
            try:
                self._open(kind, url)
                if reasons:
                    log.warning("Using the database %s, having passed by %s.", self.name, "; ".join(reasons))
                return
            except Unavailable as error:
                reasons.append(f"{public(url)}: {str(error).rstrip('.')}")
        raise Lost(f"Cannot open the database {'; '.join(reasons)}.")

    def try_next_node(self) -> None:
        """Between Galera's nodes the quicker server wins every time. On one node, servers take turns."""
        if len(self._nodes) > 1 and isinstance(self.connection, MariaDB):
            self.close()

    def _open(self, kind: type[Connection], url: sa.URL) -> None:
        self._nodes = [node for node in self._nodes if node[1] is not url] + [(kind, url)]
        try:
            self.connection = kind(url, self._patient)
        except (sa.exc.SQLAlchemyError, OSError, TypeError, ValueError) as error:  # the last two: a URL's options
            raise Lost(_words(error)) from None
        self.lost, self.name = False, public(url)
        try:
            self.version()  # before anything is changed
            with self._translating():
                self.connection.set_up(self._patient)
                if self._require_durability:
                    self.connection.check_durability()
        except Exception:
            self.close()
            raise
        self._cursor = self.connection.cursor
        self._sql = {name: str(each.compile(self.connection.engine)) for name, each in self._statements().items()}

    def _open_second_connection(self) -> Connection:
        return Database(self.connection.url.render_as_string(False), migrate=False, patient=self._patient).connection

    def _statements(self) -> dict[str, sa.ClauseElement]:
        def bound(table: sa.Table) -> dict[str, Any]:
            return {column.name: sa.bindparam(column.name) for column in table.c if column.name != "id"}

        upsert, rows = self.connection.upsert, sa.select(*records.c["kind", "name", "body"])
        save = upsert(records, ["kind", "name"], lambda new: {"revision": new.revision, "body": new.body})
        beat = upsert(heartbeats, ["name"], lambda new: {"seen": new.seen})
        chunk = upsert(chunks, ["name", "number"], lambda new: {"body": new.body})
        status = attrgetter("read_only", "read_session_id", "has_unsafe_settings", "has_synchronous_standby")
        return {
            "position": sa.select(*counter.c["revision", "horizon", "epoch"], *map(sa.text, status(self.connection))),
            "advance": counter.update().values(revision=counter.c.revision + sa.literal_column("1")),
            "all": rows.where(records.c.body.is_not(None)).order_by(records.c.id),
            "since": rows.where(records.c.revision > sa.bindparam("since")).order_by(records.c.revision, records.c.id),
            "records": save.values(bound(records)).inline(),
            "entries": entries.insert().values(bound(entries)).inline(),
            "heartbeats": beat.values(bound(heartbeats)).inline(),
            "chunks": chunk.values(bound(chunks)).inline(),
        }

    def _list_versions(self) -> list[str]:
        """Servers that migrate one MariaDB database at once may each have added a version."""
        with self._translating():
            if not sa.inspect(self.connection.core).has_table(_VERSIONS.name):
                return []
            return list(self.connection.core.scalars(sa.select(_VERSIONS.c.version_num)))

    def version(self) -> str | None:
        """That of the schema. One that this release cannot use is refused."""
        found = max(self._list_versions(), default=None)
        if found and not (found.isdigit() and len(found) == len(VERSION)):
            raise Invalid(f"{self.name} is another program's. Give Splice its own, and fill it with `splice import`.")
        if found and found > VERSION:
            raise Invalid(f"{self.name} has schema {found}, from a newer Splice; this one knows {VERSION}. Upgrade.")
        return found

    def migrate(self) -> None:
        """Servers may do this at once, and MariaDB commits each step, so every step can be repeated."""
        for attempts_left in reversed(range(5)):
            try:
                version = self.version()
                if version and len(self._list_versions()) > 1:
                    self.run(_VERSIONS.delete().where(_VERSIONS.c.version_num < version))
                if version != VERSION:
                    self._upgrade()
                return
            except Unavailable:
                if self.lost or not attempts_left:
                    raise
                time.sleep(0.3)

    def _upgrade(self) -> None:
        from alembic import command, config, util  # 0.3 s, so not on an ordinary start

        settings = config.Config(attributes={"connection": self.connection.core})
        settings.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
        with self.transaction("BEGIN IMMEDIATE" if self.local else "BEGIN"):
            try:
                command.upgrade(settings, "head")
            except util.CommandError as error:  # it found the version changed under it
                raise Busy(f"The database could not be migrated: {error}") from None
            self.run(counter.update().values(epoch=str(uuid4())))  # so that older servers notice
            self.commit()

    def _failure(self, error: Exception) -> Unavailable:
        kind = self.connection.kind_of(getattr(error, "orig", None) or error)
        if kind is Lost:
            self.close()
        return kind(f"The database failed: {_words(error)}.")

    @contextmanager
    def _translating(self) -> Iterator[None]:
        if self.lost:
            raise Lost("The database is out of reach.")
        try:
            yield
        except Lost:
            self.close()
            raise
        except self.connection.errors as error:
            raise self._failure(error) from None

    @contextmanager
    def transaction(self, *opening: str) -> Iterator[None]:
        """Whatever is not committed inside is rolled back."""
        self._committed, self._reading = False, False
        try:
            with self._translating():
                self.connection.script(*opening or ["BEGIN"])
                yield
        finally:
            if not (self._committed or self.lost):
                try:
                    self.connection.raw.rollback()
                except self.connection.errors as error:  # what was read is true all the same
                    self._failure(error)

    @contextmanager
    def reading(self) -> Iterator[Position]:
        """All reads inside see the snapshot of this position."""
        with self.transaction(self.connection.begin_reading, self._sql["position"]):
            self._reading = True
            yield self._position()

    @contextmanager
    def writing(self) -> Iterator[Position]:
        """Take the counter. No other writer commits before this transaction ends, or else this one cannot."""
        with self.transaction("BEGIN", self._sql["advance"], self._sql["position"]):
            position = self._position()
            if self._has_unsafe_settings:
                self.connection.check_durability()
            yield position

    def wait_for_replication(self) -> None:
        """Return once a failover to a synchronous standby would keep the last position that was read."""
        if self._has_synchronous_standby:
            self._barrier.wait_for_standbys()

    def commit(self) -> None:
        try:
            self.connection.commit()
        except Lost:
            self.close()
            raise
        except self.connection.errors as error:
            if self.local or type(self._failure(error)) is not Unavailable:
                raise
            self.close()  # Galera, for one, has errors that leave the outcome open
            raise Lost(f"The database failed: {_words(error)}.") from None
        self._committed = True

    def position(self) -> Position:
        if self.lost:
            raise Lost("The database is out of reach.")
        try:
            self._cursor.execute(self._sql["position"])
            return self._position()
        except self.connection.errors as error:
            raise self._failure(error) from None

    def _position(self) -> Position:
        revision, horizon, epoch, is_demoted, session_id, *flags = self._cursor.fetchall()[0]
        self._has_unsafe_settings, self._has_synchronous_standby = flags
        if is_demoted or session_id != self.connection.session_id:
            self.close()
            raise Lost(
                "The database has become read-only." if is_demoted else f"Cannot use the database: {SESSION_NOT_KEPT}."
            )
        return Position(revision, horizon, epoch)

    def rows(self, since: int | None) -> Iterable[Row]:
        """Those written after a revision, with tombstones, or else all that exist. It is a read's last statement."""
        self._cursor.execute(self._sql["all" if since is None else "since"], {"since": since})
        rows: Iterable[Row] = self._cursor
        if self._reading and not self.local:  # taking them in may last longer than a transaction may be idle
            rows = self._cursor.fetchall()
            self.commit()
        return rows

    def save(self, table: sa.Table, rows: Sequence[Values]) -> None:
        """Inside a transaction. A row takes the place of one with its key."""
        if rows:
            self.connection.many(self._sql[table.name], rows)

    def run(self, statement: sa.Executable, rows: Sequence[Values] | None = None) -> list[Any]:
        with self._translating():
            result = self.connection.core.execute(statement, rows)
            return list(result) if result.returns_rows else []

    def prune(self, revision: int) -> None:
        """Drop the tombstones up to a revision. A server that is further behind reloads everything."""
        revision = min(revision, self.position().revision)
        while (horizon := self.position().horizon) < revision:
            step = min(revision, horizon + 2000)
            self.run(counter.update().where(counter.c.horizon < step).values(horizon=step))
            self.run(records.delete().where(records.c.body.is_(None), records.c.revision.between(horizon, step)))

    def close(self) -> None:
        if not self.lost:
            self.lost = True
            self._barrier.close()
            with suppress(*self.connection.errors):
                self.connection.close()


def _words(error: BaseException) -> str:
    error = getattr(error, "orig", None) or error
    return " ".join(str(error.args[-1] if error.args else error).split("\n")[0].split()).rstrip(".")
