import resource
import sqlite3
import stat
from contextlib import closing

import pytest

from splice.model.errors import NoFit
from splice.sim.fleet import Fleet
from tests.harness import Server, until

ONE = [{"resources:PGPU": 1}]


def profiles(server):
    return sorted(profile.name for profile in server.admin.profiles())


def test_a_running_server_is_backed_up_and_restored(server, tmp_path):
    backup, where = tmp_path / "50% #1.db", server.arguments[3:]
    with Fleet(server.url, server.token, tmp_path / "hosts", "gpu", 1):
        until(lambda: server.all_free(1))
        server.admin.create_profile("one", ONE)
        kept = server.admin.wait(server.admin.create_request("one"))
        assert server.cli("database", "backup", backup, *where).returncode == 0
        assert stat.S_IMODE(backup.stat().st_mode) == 0o600
        assert "exists" in server.cli("database", "backup", backup, *where).stderr
        server.admin.create_profile("later", ONE)

        (tmp_path / "cut").write_bytes(backup.read_bytes()[:-5000])
        assert (
            "as a backup of Splice" in server.cli("database", "restore", tmp_path / "cut", "--replace", *where).stderr
        )
        assert "--replace" in server.cli("database", "restore", backup, *where).stderr
        assert profiles(server) == ["later", "one"]
        assert server.cli("database", "restore", backup, "--replace", *where).returncode == 0
        assert profiles(server) == ["one"] and [each.uuid for each in server.admin.requests()] == [kept.uuid]
        server.admin.delete_request(kept.uuid)
        until(lambda: server.all_free(1))


def test_a_unit_that_was_taken_after_the_backup_is_not_offered_on_the_backups_word(server, tmp_path):
    backup, where = tmp_path / "backup", server.arguments[3:]
    with server.simulate("gpu") as agent:
        until(lambda: server.all_free(1))
        server.admin.create_profile("one", ONE)
        server.cli("database", "backup", backup, *where).check_returncode()
        server.admin.create_request("one")
        agent.pause()
        server.cli("database", "restore", backup, "--replace", *where).check_returncode()
        with pytest.raises(NoFit):
            server.admin.create_request("one")
        agent.resume()
        until(lambda: server.all_free(1))


def test_a_state_of_a_newer_release_is_refused_untouched(on_sqlite, tmp_path):
    on_sqlite.stop()
    with closing(sqlite3.connect(file := on_sqlite.state / "splice.db", isolation_level=None)) as connection:
        connection.execute("PRAGMA journal_mode=DELETE")
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
    before = file.read_bytes()
    for command in (on_sqlite.arguments, ["database", "restore", file, "--state", tmp_path / "other"]):
        assert f"{file} has schema 9999, from a newer Splice" in on_sqlite.cli(*command).stderr
    assert file.read_bytes() == before


def test_a_full_disk_gives_an_error_and_loses_nothing(on_sqlite):
    server, made = on_sqlite, []

    def create():
        return server.http("POST", "/placement/resource_providers", {"name": str(len(made))})

    def listed():
        return [each["uuid"] for each in server.http("GET", "/placement/resource_providers").body["resource_providers"]]

    size = max(file.stat().st_size for file in server.state.glob("splice.db*"))
    _, most = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (size + 100_000, most))
    while (reply := create()).status == 200:
        made.append(reply.body["uuid"])
    assert reply.status == 503 and "Nothing was changed" in str(reply.body) and listed() == made
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (most, most))
    made.append(create().body["uuid"])
    server.kill()
    server.start()
    assert listed() == made


def test_a_backup_from_a_mistyped_place_makes_nothing(tmp_path):
    server, typo = Server(tmp_path), tmp_path / "typo"
    for where in (("--state", typo), ("--database", f"sqlite:///{typo}")):
        assert "There is no database" in server.cli("database", "backup", tmp_path / "copy", *where).stderr
    assert "There is no folder" in server.cli("database", "backup", typo / "copy").stderr
    assert not typo.exists()
