"""Every release opens the stored state of every schema version."""

import asyncio
import gzip
import json
import time
from contextlib import closing
from pathlib import Path

import msgspec
import pytest
import sqlalchemy as sa

from splice.instances.state import GuestState
from splice.store.database import Database
from splice.store.schema import VERSION
from splice.store.store import Store
from tests.compatibility.encodings import list_lost_values
from tests.preloaded import PreloadedServer


@pytest.mark.parametrize("version", [f"{number + 1:04}" for number in range(int(VERSION))])
def test_a_stored_state_opens_whole(version, tmp_path):
    file = tmp_path / "old.db"
    file.write_bytes(gzip.decompress((Path(__file__).with_name("states") / f"{version}.db.gz").read_bytes()))
    server = PreloadedServer(tmp_path / "server")
    assert server.cli("database", "restore", file, *server.arguments[3:]).returncode == 0
    with server:
        admin = server.admin
        assert len(admin.hosts()) == 6 and admin.instance("trainer").bindings and admin.port("eth").vlan == 42
        assert {each.profile: each.state for each in admin.requests()} == dict.fromkeys(
            ["gpu", "vgpu", "zip", "nic"], "bound"
        )
        assert [each.project for each in admin.quotas()] == ["vision"]

    state = GuestState(store := Store(Database(f"sqlite:///{file}")), time.time, False, False)
    store.refresh()
    for kind, key, body in list(store.database.rows(None)):
        assert not list_lost_values(json.loads(body), json.loads(msgspec.json.encode(store._tables[kind][key]))), kind
    assert asyncio.run(state.spans.read())
    sizes = [(len(asyncio.run(anext(store.blobs.read(each.uuid)))), each.size) for each in state.bitstreams.all()]
    assert sizes and all(read == size for read, size in sizes)


def test_a_version_left_by_a_concurrent_migration_is_removed(tmp_path):
    url = f"sqlite:///{tmp_path}/splice.db"
    with closing(Database(url)) as database:
        database.run(sa.text("INSERT INTO alembic_version VALUES ('0001')"))
    with closing(Database(url)) as database:
        assert database.run(sa.text("SELECT version_num FROM alembic_version")) == [(VERSION,)]
