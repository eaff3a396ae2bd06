"""An acknowledged write survives a crash or a failover of the database. Run with `make test-cluster`."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from uuid import uuid4

import pytest

from splice.model.errors import Unavailable
from splice.store.database import Database
from tests.cluster.databases import Galera, MariaDB, PgBouncer, PostgreSQL, start_database
from tests.cluster.promises import PROVIDERS, create, healthy, names
from tests.harness import Server, until
from tests.store.notebook import Note, Notebook

WAITING_BACKENDS = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'"


@pytest.fixture(scope="module")
def postgresql():
    with start_database(PostgreSQL) as node:
        yield node


def set_parameter(node, name, value):
    if isinstance(node, PostgreSQL):
        node.sql(f"ALTER SYSTEM SET {name} = '{value}'")
        node.sql("SELECT pg_reload_conf()")
        until(lambda: node.sql(f"SHOW {name}") == [(value,)])
    else:
        node.sql(f"SET GLOBAL {name} = {value}")


@contextmanager
def override_parameter(node, name, value):
    [(original,)] = node.sql(f"SHOW {name}" if isinstance(node, PostgreSQL) else f"SELECT @@{name}")
    set_parameter(node, name, value)
    try:
        yield
    finally:
        set_parameter(node, name, original)


def run_refused_server(directory, url):
    server = Server(directory, "--database", url)
    result = server.cli(*server.arguments)
    assert result.returncode == Unavailable.exit_code, result.stderr
    return " ".join(result.stderr.split())


@pytest.fixture
def replicated(name):
    """A primary, its synchronous standby, and the URL of a database on both."""
    with start_database(PostgreSQL) as primary, ExitStack() as stack:
        stack.push(standby := PostgreSQL())
        url = f"{primary.create(name)},{standby.url(name)}"
        standby.copy(primary)
        (standby.data / "standby.signal").touch()
        standby.start("-c", f"primary_conninfo=host=127.0.0.1 port={primary.port} user=postgres")
        set_parameter(primary, "synchronous_standby_names", "*")
        set_parameter(primary, "synchronous_commit", "local")  # neither of these two may reach Splice's sessions
        set_parameter(primary, "client_min_messages", "error")
        until(lambda: primary.sql("SELECT sync_state FROM pg_stat_replication") == [("sync",)])
        yield primary, standby, url


def interrupt_commit(primary, name, interruption):
    """End the wait of a write for the standby, which makes the write visible on the primary."""
    writers = "SELECT pid FROM pg_locks WHERE relation = 'counter'::regclass AND mode = 'RowExclusiveLock'"
    [(pid,)] = until(lambda: primary.sql(f"SELECT pid {WAITING_BACKENDS} AND pid IN ({writers})", name))
    if interruption == "restart":
        primary.stop()
        primary.start()
    else:
        primary.sql(f"SELECT pg_{interruption}_backend({pid})")


@pytest.mark.parametrize("interruption", ["restart", "cancel", "terminate"])
def test_no_server_answers_from_a_commit_that_the_synchronous_standby_lacks(replicated, name, tmp_path, interruption):
    primary, standby, url = replicated
    trait_path, provider = "/placement/traits/CUSTOM_UNREPLICATED", {"name": "replicated"}
    with Server(tmp_path / "a", "--database", url) as first, Server(tmp_path / "b", "--database", url) as second:
        assert first.http("POST", PROVIDERS, provider).status == 200 and names(second) == ["replicated"]
        standby.kill()
        with ThreadPoolExecutor() as pool:
            pending = pool.submit(first.http, "PUT", trait_path)
            interrupt_commit(primary, name, interruption)
            until(lambda: primary.sql("SELECT 1 FROM records WHERE name = 'CUSTOM_UNREPLICATED'", name))
            retries = [pool.submit(second.http, method, trait_path) for method in ("PUT", "GET")]
            assert pending.result().status == 503 and "may have been made" in str(pending.result().body)
            assert [retry.result().status for retry in retries] == [503, 503]
        primary.kill()
        standby.start().sql("SELECT pg_promote()")
        until(lambda: healthy(first) and healthy(second))
        assert first.http("GET", trait_path).status == 404 and names(second) == ["replicated"]


def test_an_interrupted_commit_is_acknowledged_once_the_standby_has_it(replicated, name):
    primary, standby, url = replicated
    writer = Notebook(url)
    assert writer.read() == {}
    standby.pause()
    with ThreadPoolExecutor() as pool:
        pending = pool.submit(writer.write, writer.put("a", "x"))
        interrupt_commit(primary, name, "cancel")
        until(lambda: primary.sql(f"SELECT pid {WAITING_BACKENDS} AND query <> 'COMMIT'"))
        assert not pending.done()
        standby.resume()
        assert pending.result() == [Note("a", "x")]
    primary.kill()
    standby.sql("SELECT pg_promote()")
    assert Notebook(url).read() == {"a": "x"}


def test_retries_do_not_accumulate_backends_that_wait_for_the_standby(replicated):
    primary, standby, url = replicated
    Notebook(url)
    standby.kill()
    for _ in range(4):  # as a service manager restarts a server
        with pytest.raises(Unavailable, match="synchronous standby has not confirmed"):
            Notebook(url).read()
    assert primary.sql(f"SELECT count(*) {WAITING_BACKENDS}") == [(1,)]


@pytest.mark.parametrize("parameter", ["fsync", "full_page_writes"])
def test_postgresql_that_can_lose_commits_is_refused(postgresql, name, parameter):
    notebook = Notebook(url := postgresql.create(name))
    with override_parameter(postgresql, parameter, "off"):
        with pytest.raises(Unavailable, match=f"with {parameter} = off, .* Set {parameter} = on"):
            Database(url)
        with pytest.raises(Unavailable, match=f"{parameter} = off"), notebook.store.database.writing():
            pass


@pytest.mark.parametrize("value", ["off", "local", "remote_write", "on", "remote_apply"])
def test_synchronous_commit_is_never_below_on(postgresql, name, value):
    with override_parameter(postgresql, "synchronous_commit", value):
        database = Database(postgresql.create(name))
    with closing(database), override_parameter(postgresql, "synchronous_commit", "off"):
        actual = database.connection.fetch_value("current_setting('synchronous_commit')")
    assert actual == ("remote_apply" if value == "remote_apply" else "on")


def test_mariadb_is_refused_while_its_settings_can_lose_commits(name, tmp_path):
    with start_database(MariaDB) as node, Server(tmp_path / "a", "--database", url := node.create(name)) as server:
        with override_parameter(node, "innodb_flush_log_at_trx_commit", 0):
            assert "Set innodb_flush_log_at_trx_commit = 1" in run_refused_server(tmp_path / "b", url)
            reply = create(server, "refused")
            assert reply.status == 503 and "innodb_flush_log_at_trx_commit = 0" in str(reply.body)
            assert server.cli("database", "backup", tmp_path / "backup", "--database", url).returncode == 0
            result = server.cli("database", "restore", tmp_path / "backup", "--database", url, "--replace")
            assert result.returncode and "innodb_flush_log_at_trx_commit" in result.stderr
        until(lambda: healthy(server))
        assert create(server, "kept").status == 200
        node.kill()
        node.start()
        until(lambda: healthy(server))
        assert names(server) == ["kept"]


def test_mariadb_is_judged_by_the_combination_of_its_settings(name):
    with start_database(MariaDB) as node:
        url = node.create(name)
        for options, correction in [
            (["--innodb-flush-log-at-trx-commit=2"], "innodb_flush_log_at_trx_commit = 1"),
            (["--innodb-flush-method=nosync"], "innodb_flush_method = O_DIRECT"),
            (["--skip-innodb-doublewrite"], "innodb_doublewrite = ON"),
            (["--log-bin=binlog"], "sync_binlog = 1"),
            (["--log-bin=binlog", "--sync-binlog=1"], None),
            (["--log-bin=binlog", "--innodb-flush-log-at-trx-commit=3"], None),
        ]:
            node.stop()
            node.start(*options)
            if correction:
                with pytest.raises(Unavailable, match=f"Set {correction} in"):
                    Database(url)
            else:
                notebook, key = Notebook(url), str(uuid4())
                assert notebook.write(notebook.put(key, "x")) == [Note(key, "x")]


def test_galera_replication_replaces_the_flush_only_while_there_is_a_second_node(name):
    with start_database(Galera) as cluster:
        cluster.create(name)
        first, *others = cluster.nodes
        set_parameter(first, "innodb_flush_log_at_trx_commit", 0)
        notebook = Notebook(first.url(name))
        assert notebook.write(notebook.put("a", "x")) == [Note("a", "x")]
        for node in others:
            node.stop()
        until(lambda: first.sql("SHOW STATUS LIKE 'wsrep_cluster_size'")[0][1] == "1")
        with pytest.raises(Unavailable, match="or start a second node"), notebook.store.database.writing():
            pass


@pytest.mark.parametrize(
    "settings",
    [
        {"pool_mode": "transaction"},
        {"pool_mode": "transaction", "default_pool_size": 1},
        {"pool_mode": "transaction", "server_round_robin": 1},
        {"pool_mode": "transaction", "server_reset_query_always": 1},
        {"pool_mode": "statement"},
    ],
    ids=lambda settings: "-".join(f"{key}={value}" for key, value in settings.items()),
)
def test_a_pooler_that_shares_sessions_is_refused(postgresql, name, tmp_path, settings):
    postgresql.create(name)
    with start_database(PgBouncer, postgresql, **settings) as pooler:
        if "server_round_robin" in settings:  # it needs several idle backends
            with pooler.connect(name) as connection, connection.transaction():
                pooler.sql("SELECT 1", name)
        expected = "statement pooling mode" if settings["pool_mode"] == "statement" else "pool_mode = session"
        assert expected in run_refused_server(tmp_path, pooler.url(name))
        assert pooler.sql("SHOW lock_timeout", name) == [("0",)]
    assert postgresql.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public'", name) == []


@pytest.mark.parametrize("pool_size", [1, 20])
def test_a_pooler_in_session_mode_is_accepted(postgresql, name, pool_size):
    Database(postgresql.create(name)).close()
    with start_database(PgBouncer, postgresql, pool_mode="session", default_pool_size=pool_size) as pooler:
        notebook = Notebook(pooler.url(name))
        assert notebook.write(notebook.put("a", "x")) == [Note("a", "x")]


def test_a_session_that_loses_its_settings_is_not_written_through(database, name):
    opened = Database(database.create(name))
    opened.connection.script("RESET ALL" if isinstance(database, PostgreSQL) else "SET @splice_session_id = NULL")
    with pytest.raises(Unavailable, match="session mode"), opened.writing():
        pass
