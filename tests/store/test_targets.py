"""`splice database` works on the database that the server uses, or refuses."""

import json
import shutil

import pytest

from splice.model.errors import Unavailable
from splice.store.database import Database
from tests.harness import Server


@pytest.fixture(scope="module")
def stopped_server(tmp_path_factory):
    """It first used the SQLite file in its state directory, and last `current.db`."""
    directory = tmp_path_factory.mktemp("server")
    Database(f"sqlite:///{directory}/stale.db").close()
    with Server(directory, "--database", f"sqlite:///{directory}/current.db") as server:
        server.admin.create_profile("kept", [{"resources:PGPU": 1}])
        server.stop()
    shutil.move(directory / "stale.db", server.state / "splice.db")
    return server


def test_a_database_other_than_the_servers_is_refused(stopped_server, tmp_path):
    current = stopped_server.folder / "current.db"
    for command in (
        ["restore", current, "--replace"],
        ["restore", current, "--replace", "--state", stopped_server.state],
        ["backup", tmp_path / "backup", "--state", stopped_server.state],
    ):
        result = stopped_server.cli("database", *command)
        assert result.returncode == 1 and f"uses the database {current}" in result.stderr
    assert not (stopped_server.folder / "splice/server").exists() and not (tmp_path / "backup").exists()


def test_a_database_that_no_server_has_used_is_filled_only_if_it_is_named_as_new(stopped_server, tmp_path):
    server, backup = Server(tmp_path), stopped_server.folder / "current.db"
    for options, advice in (([], "give --state"), (["--state", tmp_path / "typo", "--replace"], "leave out --replace")):
        result = server.cli("database", "restore", backup, *options)
        assert result.returncode == 1 and "No server uses" in result.stderr and advice in result.stderr
    assert list(tmp_path.iterdir()) == []

    result = json.loads(server.cli("database", "restore", backup, "--state", server.state, "--json").stdout)
    assert (result["database"], result["created"]) == (str(server.state / "splice.db"), True)
    (config := tmp_path / "server.toml").write_text(f'state = "{tmp_path}/lost"')
    assert (
        f"into {tmp_path}/lost/splice.db"
        in server.cli("database", "restore", backup, "--config", config, "--replace").stdout
    )


def test_the_default_database_needs_no_option_once_a_server_has_used_it(tmp_path):
    server = Server(tmp_path)
    server.arguments, server.state = server.arguments[:3], tmp_path / "splice/server"
    with server:
        assert f"of {server.state}/splice.db to" in server.cli("database", "backup", tmp_path / "backup").stdout
        server.admin.create_profile("later", [{"resources:PGPU": 1}])
        assert server.cli("database", "restore", tmp_path / "backup", "--replace").returncode == 0
        assert server.admin.profiles() == []


def test_an_sqlite_database_in_memory_is_refused():
    with pytest.raises(Unavailable, match="journal_mode = memory"):
        Database("sqlite:///file:/splice?vfs=memdb&uri=true")
