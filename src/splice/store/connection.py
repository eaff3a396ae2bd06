"""A connection to SQLite, PostgreSQL or MariaDB, and all that differs between them."""

import re
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar
from urllib.parse import quote
from uuid import uuid4

import sqlalchemy as sa
from more_itertools import chunked

from splice.model.errors import Invalid, Unavailable, missing_extra
from splice.store import durability

STALL = 3  # seconds for which a transaction may be idle before the database ends it
SILENCE = 5  # seconds for which the database may say nothing before it is given up
Values = Mapping[str, Any]
SESSION_NOT_KEPT = (
    "a connection pooler shares its sessions between clients, which drops the settings that make commits durable. "
    "Connect directly, or use the pooler's session mode (pool_mode = session in PgBouncer)"
)


class Busy(Unavailable):
    """Another writer was in the way."""


class Lost(Unavailable):
    """The connection is of no more use."""


class Connection:
    """In autocommit, so that a lone statement is one round trip. A patient one waits for long statements."""

    dialect: ClassVar[str]
    driver: ClassVar[str]
    paramstyle, begin_reading = "pyformat", "BEGIN"
    # SQL expressions that are read with the counter, because each can change while the connection is open.
    read_only = "0"  # whether this node has been demoted, and so may be behind
    read_session_id = "NULL"  # what `set_up` stored in the session
    has_unsafe_settings = "0"  # whether `check_durability` must run before a write
    has_synchronous_standby = "0"

    def __init__(self, url: sa.URL, patient: bool) -> None:
        self.url = url
        self.session_id: str | None = None
        url = url.set(drivername=f"{self.dialect}+{self.driver}")
        try:
            settings = {"paramstyle": self.paramstyle, "isolation_level": "AUTOCOMMIT", "pool_reset_on_return": None}
            self.engine = sa.create_engine(url, connect_args=self.options(url, patient), **settings)
        except ModuleNotFoundError as error:
            raise missing_extra(error.name, type(self).__name__.lower()) from None
        self.errors = (self.engine.dialect.loaded_dbapi.Error, sa.exc.SQLAlchemyError, OSError)
        if not patient:  # ahead of SQLAlchemy's first queries, which a pooler may hold back for minutes
            sa.event.listen(self.engine, "connect", lambda raw, _: self.limit_waiting(raw), insert=True)
        self.core = self.engine.connect()
        self.raw: Any = self.core.connection.driver_connection
        self.cursor: Any = self.core.connection.cursor()

    def options(self, url: sa.URL, patient: bool) -> dict[str, Any]:
        raise NotImplementedError

    def set_up(self, patient: bool) -> None:
        raise NotImplementedError

    def limit_waiting(self, raw: Any) -> None:
        """Give the driver's connection `raw` a read timeout, if `options` cannot."""

    def check_durability(self) -> None:
        """Raise `Lost` if the database's settings can lose a commit."""
        raise NotImplementedError

    def kind_of(self, error: Any) -> type[Unavailable]:
        raise NotImplementedError

    def commit(self, statement: str = "COMMIT") -> None:
        """Run a `statement` that ends its transaction. Raise `Lost` if the commit may not be durable."""
        self.cursor.execute(statement)

    def fetch_value(self, expression: str) -> Any:
        self.cursor.execute(f"SELECT {expression}")
        return self.cursor.fetchall()[0][0]

    def upsert(self, table: sa.Table, keys: list[str], change: Callable[[Any], Values]) -> sa.Insert:
        """`change` is given the row that was to be inserted."""
        insert: Any = import_module(f"sqlalchemy.dialects.{self.dialect}").insert(table)
        if self.dialect == "mysql":
            return insert.on_duplicate_key_update(change(insert.inserted))  # type: ignore[no-any-return]
        return insert.on_conflict_do_update(index_elements=keys, set_=change(insert.excluded))  # type: ignore[no-any-return]

    def script(self, *statements: str) -> None:
        """The cursor is left at the last one's rows."""
        for each in statements:
            self.cursor.execute(each)

    def many(self, sql: str, rows: Sequence[Values]) -> None:
        self.cursor.executemany(sql, rows)

    def close(self) -> None:
        self.core.invalidate()  # without the rollback, for which a dead server would be waited for
        self.engine.dispose()


class SQLite(Connection):
    dialect, driver, paramstyle = "sqlite", "pysqlite", "named"

    def options(self, url: sa.URL, patient: bool) -> dict[str, Any]:
        return {"timeout": 60 if patient else 1}

    def set_up(self, patient: bool) -> None:
        self.cursor.execute("PRAGMA journal_mode=WAL")
        self.cursor.execute("PRAGMA synchronous=FULL")

    def check_durability(self) -> None:
        if (journal_mode := self.fetch_value("journal_mode FROM pragma_journal_mode")) != "wal":
            raise Lost(
                f"with journal_mode = {journal_mode}, a crash can lose commits. "
                "Name a file on a local disk, with no options in the URL"
            )

    def kind_of(self, error: Any) -> type[Unavailable]:
        return Busy if getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY") else Unavailable


class PostgreSQL(Connection):
    dialect, driver = "postgresql", "psycopg"
    begin_reading = "BEGIN ISOLATION LEVEL REPEATABLE READ"
    read_only = "current_setting('transaction_read_only') = 'on'"
    read_session_id = "current_setting('splice.session_id', true)"
    has_unsafe_settings = " OR ".join(f"current_setting('{name}') <> 'on'" for name in durability.POSTGRESQL_SETTINGS)
    has_synchronous_standby = "current_setting('synchronous_standby_names') <> ''"

    def __init__(self, url: sa.URL, patient: bool) -> None:
        super().__init__(url, patient)
        # A statement is then one message. Between the several of a prepared one or a pipeline, STALL does not apply.
        self.cursor = import_module("psycopg").ClientCursor(self.raw)
        self._warning: str | None = None
        self.raw.add_notice_handler(self._record_warning)

    def options(self, url: sa.URL, patient: bool) -> dict[str, Any]:
        defaults = {"connect_timeout": 2, "application_name": "splice", "keepalives_idle": 10}
        fixed = {"target_session_attrs": "read-write", "client_encoding": "utf8", "prepare_threshold": None}
        return {name: value for name, value in defaults.items() if name not in url.query} | fixed

    def set_up(self, patient: bool) -> None:
        if (encoding := self.raw.info.parameter_status("server_encoding")) != "UTF8":
            raise Invalid(f"The database's encoding is {encoding}. Create it with ENCODING 'UTF8'.")
        self.session_id = str(uuid4())
        self.cursor.execute(f"SET splice.session_id = '{self.session_id}'")
        if self._is_session_shared():
            raise Lost(SESSION_NOT_KEPT)
        stall, lock = (0, 0) if patient else (STALL * 1000, 100)
        self.cursor.execute(
            f"SET idle_in_transaction_session_timeout = {stall}; SET tcp_user_timeout = {stall};"
            f"SET lock_timeout = {lock}; SET default_transaction_isolation = 'read committed';"
            "SET client_min_messages = warning;"
            # Set even if it is `on` already, so that a reloaded configuration cannot lower it.
            "SELECT set_config('synchronous_commit', CASE current_setting('synchronous_commit')"
            " WHEN 'remote_apply' THEN 'remote_apply' ELSE 'on' END, false)"
        )

    def limit_waiting(self, raw: Any) -> None:
        raw.wait = partial(_wait, raw, raw.wait)

    def _is_session_shared(self) -> bool:
        """A pooler in transaction mode gives this client another backend, or gives this backend to another client."""
        if self.fetch_value("pg_backend_pid()") == self.raw.info.backend_pid:  # a pooler makes up the second
            return False
        if self.fetch_value(self.read_session_id) != self.session_id:
            return True
        # A full pool in session mode has no backend for the probe. Each transaction verifies session_id in any case.
        with suppress(*self.errors), closing(PostgreSQL(self.url, patient=False)) as probe:
            for _ in range(5):  # other clients may take the backend in between
                if probe.fetch_value(self.read_session_id) == self.session_id:
                    return True
                if self.fetch_value(self.read_session_id) != self.session_id:
                    return True
        return False

    def check_durability(self) -> None:
        settings = {name: self.fetch_value(f"current_setting('{name}')") for name in durability.POSTGRESQL_SETTINGS}
        if corrections := durability.find_postgresql_corrections(settings):
            raise Lost(durability.format_corrections(settings, corrections))

    def _record_warning(self, notice: Any) -> None:
        if notice.severity_nonlocalized == "WARNING":
            self._warning = notice.message_primary

    def commit(self, statement: str = "COMMIT") -> None:
        # A cancelled wait for the standby succeeds with a warning, which has a translated text and no code of its own.
        self._warning = None
        super().commit(statement)
        if self._warning:
            raise Lost(f"The database did not confirm the commit: {self._warning}.")

    def kind_of(self, error: Any) -> type[Unavailable]:
        state = getattr(error, "sqlstate", None)
        if self.raw.closed or state == "25006":  # no longer the primary
            return Lost
        return Busy if state in ("55P03", "40001", "40P01") else Unavailable

    def script(self, *statements: str) -> None:
        self.cursor.execute(";".join(statements))  # one round trip
        for _ in statements[1:]:
            self.cursor.nextset()

    def many(self, sql: str, rows: Sequence[Values]) -> None:
        for some in chunked(rows, 200):
            self.cursor.execute(";".join([self.cursor.mogrify(sql, row) for row in some]))


def _wait(raw: Any, wait: Callable[[Any], Any], steps: Generator[Any, Any, Any], *_: Any, **__: Any) -> Any:
    """psycopg has no timeout for reading, and the kernel of a frozen server keeps the connection alive."""

    def watched() -> Generator[Any, Any, Any]:
        try:
            wanted, heard = next(steps), time.monotonic()
            while True:
                if ready := (yield wanted):
                    heard = time.monotonic()
                elif time.monotonic() > heard + SILENCE:
                    raw.close()
                    raise TimeoutError(f"no answer in {SILENCE} s")
                wanted = steps.send(ready)
        except StopIteration as end:
            return end.value

    return wait(watched())


class MariaDB(Connection):
    dialect, driver = "mysql", "pymysql"
    read_only = "CONCAT(@@read_only) NOT IN ('0', 'OFF')"
    read_session_id = "@splice_session_id"
    has_unsafe_settings = (
        "@@innodb_flush_log_at_trx_commit NOT IN (1, 3) OR CONCAT(@@innodb_doublewrite) IN ('0', 'OFF')"
        " OR (@@log_bin AND @@sync_binlog <> 1 AND @@innodb_flush_log_at_trx_commit <> 3)"
    )

    def options(self, url: sa.URL, patient: bool) -> dict[str, Any]:
        return {"connect_timeout": 2, "read_timeout": SILENCE, "write_timeout": SILENCE, "charset": "utf8mb4"}

    def set_up(self, patient: bool) -> None:
        stall, lock = (0, 60) if patient else (STALL, 1)
        if patient:  # only now, because a frozen node would be waited on for its greeting
            self.raw._read_timeout = self.raw._write_timeout = None
        self.session_id = str(uuid4())
        self.cursor.execute(f"SET {self.read_session_id} = '{self.session_id}'")
        self.cursor.execute("SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        self.cursor.execute(
            f"SET idle_transaction_timeout = {stall}, innodb_lock_wait_timeout = {lock}, lock_wait_timeout = {lock},"
            f"net_read_timeout = {stall or 600}, net_write_timeout = {stall or 600},"
            "wsrep_sync_wait = 15,"  # a Galera node first applies all that the others have committed
            "sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION', default_storage_engine = InnoDB"
        )
        if self.fetch_value(self.read_only):
            raise Lost("it is read-only, as a replica is")

    def check_durability(self) -> None:
        self.cursor.execute("SHOW STATUS LIKE 'wsrep_cluster_size'")
        node_count = int(dict(self.cursor.fetchall()).get("wsrep_cluster_size", 0))
        if node_count > 1 and self.fetch_value("@@wsrep_on"):
            return  # Galera delivers a transaction to every node before it commits
        self.cursor.execute("SHOW GLOBAL VARIABLES WHERE Variable_name IN %s", [durability.MARIADB_SETTINGS])
        settings = dict(self.cursor.fetchall())
        if corrections := durability.find_mariadb_corrections(settings):
            alternative = ", or start a second node of its Galera cluster" if node_count == 1 else ""
            raise Lost(durability.format_corrections(settings, corrections) + alternative)

    def kind_of(self, error: Any) -> type[Unavailable]:
        code = error.args[0] if error.args else None
        # Out of its cluster, shutting down, read-only (two), query and connection killed.
        if not self.raw.open or code in (1047, 1053, 1290, 1836, 1317, 1927):
            return Lost
        # Galera reports a conflict as a deadlock. 1412 means that a restore has replaced the table.
        return Busy if code in (1020, 1205, 1213, 1412) else Unavailable


_KINDS = {"sqlite": SQLite, "postgresql": PostgreSQL, "postgres": PostgreSQL, "mariadb": MariaDB, "mysql": MariaDB}


def parse(text: str) -> list[tuple[type[Connection], sa.URL]]:
    """One URL, or one for each node of a cluster. No error repeats it, as it may hold a password."""
    found: list[tuple[type[Connection], sa.URL]] = []
    for each in re.split(r"[\s,]+(?=[\w+]+://)", text.strip(" \t\n,")):
        try:
            url = sa.make_url(each)
            kind = _KINDS[url.get_backend_name().lower()]
        except sa.exc.ArgumentError, KeyError, ValueError:
            forms = "postgresql://USER:PASSWORD@HOST/NAME, mariadb://USER:PASSWORD@HOST/NAME or sqlite:////PATH"
            raise Invalid(f"database: the URL must have the form {forms}.") from None
        if "@" in f"{url.host}{'' if kind is SQLite else url.database}":
            raise Invalid("database: write an @ in the password as %40.")
        if url.database in (None, "", ":memory:") or (kind is SQLite and url.host):
            example = "sqlite:////var/lib/splice/splice.db" if kind is SQLite else f"{url.drivername}://HOST/splice"
            raise Invalid(f"database: the URL must name a database, as in {example}.")
        if found and (kind is SQLite or kind is not found[0][0]):
            raise Invalid("database: several URLs must be those of the nodes of one PostgreSQL or Galera cluster.")
        found.append((kind, url))
    return found


def sqlite_url(file: Path) -> str:
    return f"sqlite:///{quote(str(file))}"


def public(url: sa.URL) -> str:
    return sa.URL.create(url.drivername, url.username, None, url.host, url.port, url.database).render_as_string()
