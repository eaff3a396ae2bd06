"""Copying the whole state. A backup is an SQLite database, so an SQLite database can be restored anywhere too."""

import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

import sqlalchemy as sa

from splice.model.errors import Conflict, Invalid
from splice.store.connection import MariaDB, SQLite, Values, parse, sqlite_url
from splice.store.database import Database
from splice.store.schema import VERSION, chunks, counter, entries, records

_REPLACED = (counter, records, entries)


def get_sqlite_file(url: str) -> Path | None:
    """Return None for a database server."""
    kind, address = parse(url)[0]
    return Path(address.database or "").resolve() if kind is SQLite else None


def sync_directory(directory: Path) -> None:
    """Make a rename in `directory` durable."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def check_output_file(file: Path) -> None:
    if file.exists():
        raise Conflict(f"{file} exists. Choose another name.")
    if not file.parent.is_dir():
        raise Invalid(f"There is no folder {file.parent}. Make it, or choose another name.")


def back_up(url: str, file: Path) -> int:
    """One moment's state, while servers go on writing. Returns the number of records."""
    check_output_file(file)
    if (source_file := get_sqlite_file(url)) and not source_file.exists():  # opening it would make it
        raise Invalid(f"There is no database {source_file}. Check --state or --database.")
    with closing(Database(url, migrate=False, patient=True, require_durability=False)) as source:
        if (version := source.version()) != VERSION:
            raise Invalid(f"{source.name} holds {'an older schema: use its release' if version else 'no state'}.")
        with TemporaryDirectory(dir=file.parent, prefix=f".{file.name}.") as folder:
            draft = Path(folder, "splice.db")
            draft.touch(0o600)
            with closing(Database(sqlite_url(draft), patient=True)) as target:
                count = _copy(source, target)
                target.run(sa.text("PRAGMA journal_mode=DELETE"))  # one file, which can be read where it is read-only
            draft.rename(file)
    sync_directory(file.parent)
    return count


def restore(file: Path, url: str, replace: bool, amend: Callable[[Database], None]) -> int:
    """All or nothing. The file is only read, and `amend` changes a copy.

    Servers that are running see the new epoch, and reload.
    """
    with TemporaryDirectory() as folder:
        own = Path(folder, "splice.db")  # which may be migrated
        try:
            with closing(sqlite3.connect(f"{file.absolute().as_uri()}?mode=ro", uri=True)) as given:
                given.execute("SELECT epoch FROM counter")
                with closing(sqlite3.connect(own)) as copy:
                    given.backup(copy)
                    if copy.execute("PRAGMA integrity_check").fetchall() != [("ok",)]:
                        raise sqlite3.DatabaseError("it is damaged")
        except sqlite3.Error as error:
            raise Invalid(f"Cannot read {file} as a backup of Splice: {error}.") from None
        try:
            source = Database(sqlite_url(own), patient=True)
        except Invalid as error:
            raise Invalid(f"{file} {str(error).split('splice.db ', 1)[-1]}") from None
        amend(source)
        with closing(source), closing(Database(url, patient=True)) as target:
            if not replace and target.run(sa.select(records.c.id).where(records.c.body.is_not(None)).limit(1)):
                raise Conflict(f"{target.name} holds a state already. To lose it, add --replace.")
            return _copy(source, target)


def _copy(source: Database, target: Database) -> int:
    with source.reading() as position:
        for rows in _pages(source, chunks, 1):  # each alone: Galera limits a transaction's size
            with target.transaction():
                target.save(chunks, [{**row, "time": time.time()} for row in rows])
                target.commit()
        if isinstance(target.connection, MariaDB):
            return _replace_by_renaming(source, target, position.revision)
        with target.writing() as taken:
            target.run(counter.update().values(_start_epoch(max(taken.revision, position.revision))))
            target.run(records.delete())
            target.run(entries.delete())
            record_count = _copy_rows(source, target.save)
            target.commit()
            return record_count


def _replace_by_renaming(source: Database, target: Database, source_revision: int) -> int:
    """Galera aborts a long transaction whenever another node writes, but an atomic RENAME TABLE always wins."""
    suffix = uuid4().hex[:8]
    staged = {table: table.to_metadata(sa.MetaData(), name=f"{table.name}_new_{suffix}") for table in _REPLACED}
    old_names = {table: f"{table.name}_old_{suffix}" for table in _REPLACED}

    def insert_rows(table: sa.Table, rows: list[Values]) -> None:
        if rows:  # the database numbers them, in this order
            target.run(staged[table].insert(), [{**row, "id": None} for row in rows])

    try:
        for table in _REPLACED:
            target.run(sa.text(f"CREATE TABLE {staged[table].name} LIKE {table.name}"))
        record_count = _copy_rows(source, insert_rows)
        revision = max(target.position().revision, source_revision)
        target.run(staged[counter].insert().values(id=1, **_start_epoch(revision)))
        renames = (f"{table.name} TO {old_names[table]}, {staged[table].name} TO {table.name}" for table in _REPLACED)
        target.run(sa.text(f"RENAME TABLE {', '.join(renames)}"))
    finally:
        if not target.lost:
            leftovers = [*old_names.values(), *(table.name for table in staged.values())]
            target.run(sa.text(f"DROP TABLE IF EXISTS {', '.join(leftovers)}"))
    return record_count


def _start_epoch(revision: int) -> Values:
    return {"revision": revision, "horizon": revision, "epoch": str(uuid4())}


def _copy_rows(source: Database, save: Callable[[sa.Table, list[Values]], None]) -> int:
    """Pass the records and log entries of `source` to `save`, and return the number of records."""
    record_count = 0
    for rows in _pages(source, records, 1000):
        live_rows = [row for row in rows if row["body"]]
        save(records, live_rows)
        record_count += len(live_rows)
    for rows in _pages(source, entries, 1000):
        save(entries, rows)
    return record_count


def _pages(source: Database, table: sa.Table, size: int) -> Iterator[list[Values]]:
    key = list(table.primary_key)
    query = first = table.select().order_by(*key).limit(size)
    while rows := [row._asdict() for row in source.run(query)]:
        yield rows
        major, minor = key[0], key[-1]
        last = rows[-1][major.name], rows[-1][minor.name]
        query = first.where(major >= last[0], sa.or_(major > last[0], minor > last[1]))
