"""The tables, as the newest migration leaves them. Each has a primary key, which Galera needs."""

import sqlalchemy as sa

VERSION = "0002"
LONGEST_KEY = 255
metadata = sa.MetaData()

SERIAL = sa.BigInteger().with_variant(sa.Integer, "sqlite")
BODY = sa.LargeBinary(2**24)


def text(length: int = LONGEST_KEY) -> sa.String:
    """Compared exactly. MariaDB would otherwise ignore case, accents and trailing spaces."""
    return sa.String(length).with_variant(sa.String(length, collation="utf8mb4_nopad_bin"), "mysql")


# One row. Taking it orders all writes; reading it tells a server whether it is behind.
counter = sa.Table(
    "counter",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("revision", sa.BigInteger, nullable=False),
    sa.Column("horizon", sa.BigInteger, nullable=False),  # tombstones up to this revision are gone
    sa.Column("epoch", text(36), nullable=False),  # revisions of different epochs cannot be compared
)

# Queries are answered from memory, so the database needs only to keep records and say which ones changed.
records = sa.Table(
    "records",
    metadata,
    sa.Column("id", SERIAL, primary_key=True),  # order of creation
    sa.Column("kind", text(32), nullable=False),
    sa.Column("name", text(), nullable=False),
    sa.Column("revision", sa.BigInteger, nullable=False),
    sa.Column("body", BODY),  # JSON; NULL is a tombstone
    sa.UniqueConstraint("kind", "name", name="records_key"),
    sa.Index("records_revision", "revision"),
)

entries = sa.Table(
    "entries",
    metadata,
    sa.Column("id", SERIAL, primary_key=True),
    sa.Column("kind", text(32), nullable=False),
    sa.Column("subject", text(), nullable=False),
    sa.Column("project", text()),
    sa.Column("time", sa.Double, nullable=False),
    sa.Column("body", BODY, nullable=False),
    sa.Index("entries_time", "kind", "time", "id"),
    sa.Index("entries_subject", "kind", "subject", "time", "id"),
    sa.Index("entries_project", "kind", "project", "time", "id"),
)

chunks = sa.Table(
    "chunks",
    metadata,
    sa.Column("name", text(), primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("time", sa.Double, nullable=False),
    sa.Column("body", BODY, nullable=False),
)

heartbeats = sa.Table(
    "heartbeats",
    metadata,
    sa.Column("name", text(64), primary_key=True),
    sa.Column("seen", sa.Double, nullable=False),
)

lease = sa.Table(
    "lease",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("holder", text()),
    sa.Column("beat", sa.BigInteger, nullable=False),
)
