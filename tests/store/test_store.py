import asyncio
import os
import time
from functools import partial

import pytest
import sqlalchemy
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from splice.model.errors import Invalid
from splice.store import schema
from splice.store.database import Database
from splice.store.lease import Lease
from tests.cluster.databases import for_folder
from tests.harness import DATABASES
from tests.store.notebook import Note, Notebook


@pytest.fixture
def url(tmp_path):
    return for_folder(tmp_path) if DATABASES in os.environ else f"sqlite:///{tmp_path}/splice.db"


def test_a_failed_operation_changes_nothing_and_spares_those_that_share_its_commit(url):
    book = Notebook(url)

    def fail():
        book.notes.put(Note("a", "spoilt"))
        book.notes.put(Note("b", "spoilt"))
        raise Invalid("no")

    outcomes = book.write(book.put("a", "first"), fail, book.put("c", "third"))
    assert [type(each) for each in outcomes] == [Note, Invalid, Note]
    assert book.read() == Notebook(url).read() == {"a": "first", "c": "third"}
    assert book.saying("spoilt") == []


def test_a_write_starts_from_what_another_server_wrote(url):
    one, other = Notebook(url), Notebook(url)
    one.write(one.put("a", "x"), one.put("b", "x"))
    other.write(lambda: other.notes.drop(other.notes["a"]))
    assert one.read() == {"b": "x"}


def test_a_server_that_missed_pruned_tombstones_reloads(url):
    one, other = Notebook(url), Notebook(url)
    one.write(one.put("a", "x"), one.put("b", "y"))
    assert len(other.read()) == 2
    one.write(lambda: one.notes.drop(one.notes["a"]))
    one.store.database.prune(one.store.position.revision)
    assert one.store.database.run(sqlalchemy.text("SELECT name FROM records")) == [("b",)]
    assert other.read() == {"b": "y"}
    assert other.saying("x") == []


@pytest.mark.parametrize("key", ["a\0b", "k" * 256])
def test_a_key_that_not_every_database_can_store_is_refused_by_all(url, key):
    book = Notebook(url)
    assert [type(each) for each in book.write(book.put(key, "x"), book.put("a", "x"))] == [Invalid, Note]


def test_callbacks_run_only_for_operations_that_are_committed(url):
    book, called = Notebook(url), []

    def operation(text):
        book.notes.put(Note("a", text))
        book.store.after_commit(partial(called.append, (book.notes.before("a"), text)))
        assert text != "bad"

    book.write(*(partial(operation, text) for text in ("one", "bad", "two")))
    assert called == [(None, "one"), (Note("a", "one"), "two")]


def test_a_write_that_changes_nothing_is_not_committed(url):
    book = Notebook(url)
    book.write(book.put("a", "x"))
    book.write(book.put("a", "x"))
    assert book.store.database.position().revision == 1


def test_migrations_make_the_declared_tables(url):
    def differs(context, found, declared, found_type, declared_type):  # MariaDB's name for a BLOB of that length
        return False if (str(found_type), declared_type) == ("LONGBLOB", schema.BODY) else None

    context = MigrationContext.configure(Database(url).connection.core, opts={"compare_type": differs})
    assert context.get_current_revision() == schema.VERSION
    assert compare_metadata(context, schema.metadata) == []


def test_log_entries_share_the_fate_of_their_operation_and_are_paged_newest_first(url):
    book = Notebook(url)
    log, few = book.store.log("said", str, keep=10), book.store.log("few", int, keep=10, most=2)

    def fail():
        log.append("a", None, 9, "undone")
        raise Invalid("no")

    book.write(lambda: log.append("a", "p", 1, "one"), fail, lambda: log.append("b", "p", 2, "two"))
    revision = book.store.position.revision

    async def bodies(**filters):
        return [entry.body for entry in await log.read(**filters)]

    async def story():
        await log.note("a", "q", 2, "three")
        assert await bodies() == ["three", "two", "one"]
        assert await bodies(marker=(await log.read(limit=1))[0].marker) == ["two", "one"]
        assert await bodies(subject="a", project="p") == await bodies(until=1) == ["one"]
        assert await bodies(subject="A") == await bodies(subject="á") == await bodies(subject="a ") == []
        await book.store.expire(11.5)
        assert await bodies() == await bodies(since=2) == ["three", "two"]
        for number in range(5):
            await few.note("\0" + "x" * 300 + str(number), None, 20 + number, number)
        await few.prune(25)
        assert [entry.body for entry in await few.read(until=float("inf"))] == [4, 3]
        assert [entry.body for entry in await few.read("\0" + "x" * 300 + "3")] == [3]

    asyncio.run(story())
    book.read()
    assert book.store.position.revision == revision


def test_a_blob_comes_back_whole_and_goes_when_no_record_names_it(url):
    blobs, content = Notebook(url).store.blobs, bytes(range(251)) * 10_000
    blobs.keepers.append({"kept"}.__contains__)

    async def pieces():
        yield content[:7]
        yield content[7:]

    async def read(key):
        return b"".join([chunk async for chunk in blobs.read(key)])

    async def story():
        await blobs.put("kept", pieces())
        await blobs.put("orphan", pieces())
        await blobs.prune(time.time())
        assert await read("orphan") == content
        await blobs.prune(time.time() + 7200)
        assert [await read("kept"), await read("orphan")] == [content, b""]

    asyncio.run(story())


def test_of_two_servers_with_one_name_the_later_holds_the_lease_until_it_lets_go(url):
    earlier, later = (Lease(Notebook(url).store.aside, "clone") for _ in range(2))

    async def story():
        for each in (earlier, later, earlier):
            await each.renew()
        assert not earlier.held
        await later.release()
        await earlier.renew()
        assert earlier.held

    asyncio.run(story())
