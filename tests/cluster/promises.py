"""Several servers on each kind of database server. Run with `make test-cluster`."""

import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4

import pytest

from splice.model.errors import NoFit
from splice.sim.fleet import Fleet
from splice.store.connection import STALL
from tests.cluster.databases import Galera, PostgreSQL
from tests.cluster.relay import Relay
from tests.cluster.servers import servers
from tests.harness import Server, until
from tests.store.notebook import Notebook

PROVIDERS = "/placement/resource_providers"


def create(server, name):
    return server.http("POST", PROVIDERS, {"name": name})


def names(server):
    return sorted(each["name"] for each in server.http("GET", PROVIDERS).body["resource_providers"])


def healthy(server):
    return server.http("GET", "/healthz").status == 200


@pytest.fixture
def pair(database, name, tmp_path):
    """Two servers on one node. The first reaches it through a relay."""
    database.create(name)
    node = database.nodes[0]
    with Relay(node.port) as relay, ExitStack() as stack:
        urls = node.url(name).replace(f":{node.port}/", f":{relay.port}/"), node.url(name)
        yield (
            relay,
            *(stack.enter_context(Server(tmp_path / n, "--database", u)) for n, u in zip("ab", urls, strict=True)),
        )


def test_three_servers_share_one_truth(database, name, tmp_path):
    def take(number):
        with suppress(NoFit):
            return group[number % 3].admin.create_request("one")

    with servers(tmp_path, database, name) as group, Fleet(group.url, group.token, tmp_path / "hosts", "gpu", 1):
        for number in range(30):  # a read sees what any server has acknowledged
            uuid = create(group[number % 3], f"p{number}").body["uuid"]
            assert group[(number + 1) % 3].http("GET", f"{PROVIDERS}/{uuid}").status == 200
        until(lambda: group[0].all_free(1))
        group.admin.create_profile("one", [{"resources:PGPU": 1}])
        with ThreadPoolExecutor(24) as pool:
            granted = list(filter(None, pool.map(take, range(24))))
        assert len(granted) == 8 and [server.admin.hosts()[0].free["PGPU"] for server in group] == [0] * 3
        for request in granted:
            group.admin.delete_request(request.uuid)
        until(lambda: all(server.all_free(1) for server in group))


def test_names_that_differ_in_case_accents_or_spaces_are_different(database, name, tmp_path):
    alike = ["cafe", "Cafe", "café", "cafe\u0301", "cafe ", "straße", "strasse", "😀", "😁", "'%s\\:x;--", "😀" * 255]
    book = Notebook(url := database.create(name))
    book.write(*(book.put(each, each) for each in alike))
    assert Notebook(url).read() == {each: each for each in alike}
    with Server(tmp_path, "--database", database.create(f"{name}_2")) as server:
        assert [create(server, each).status for each in alike[:-1]] == [200] * 10
        assert create(server, "cafe").status == 409


@pytest.mark.parametrize("overtaken", [False, True], ids=["alone", "overtaken"])
@pytest.mark.parametrize("lost", ["request", "reply"])
def test_a_write_happens_once_when_its_commit_is_lost(pair, lost, overtaken):
    relay, first, second = pair
    relay.lose(lost, b"INSERT INTO records", b"COMMIT", lambda: overtaken and create(second, "other"))
    assert create(first, "mine").status == 200 and relay.sprung.is_set()  # twice would be a 409
    assert names(first) == names(second) == ["mine", "other"][: 1 + overtaken]


def test_a_server_that_stalls_holding_the_counter_is_passed_by(pair):
    relay, first, second = pair
    relay.lose("everything", b"INSERT INTO records", b"COMMIT")
    with ThreadPoolExecutor() as pool:
        stalled = pool.submit(create, first, "same")
        assert relay.sprung.wait(60)
        first.pause()
        assert create(second, "same").status == 200
        first.resume()
        assert stalled.result().status == 409
    assert names(first) == ["same"]


def test_an_operation_that_outlasts_its_transaction_is_committed_if_nobody_wrote_meanwhile(database, name):
    book, runs = Notebook(url := database.create(name)), []
    assert book.write(lambda: runs.append((book.put("a", "x")(), time.sleep(STALL + 1.5)))) == [None]
    assert len(runs) == 1 and book.read() == Notebook(url).read() == {"a": "x"}


def test_a_load_that_outlasts_a_transaction_keeps_its_connection(database, name):
    writer, book = Notebook(url := database.create(name)), Notebook(url)
    writer.write(writer.put("a", "x"))
    book.notes.watchers.append(lambda *_: time.sleep(STALL + 1.5))
    assert book.read() == book.read() == {"a": "x"}


def test_a_node_that_is_made_read_only_is_not_read(database, name, tmp_path):
    def demote(on):
        if isinstance(database, PostgreSQL):
            database.sql(f"ALTER SYSTEM SET default_transaction_read_only = {on}")
            database.sql("SELECT pg_reload_conf()")
        else:
            database.nodes[0].sql(f"SET GLOBAL read_only = {on}")

    database.create(name)
    with Server(tmp_path, "--database", database.nodes[0].url(name)) as server:
        demote("ON")
        try:
            until(lambda: not healthy(server))
        finally:
            demote("OFF")
        until(lambda: healthy(server))


def test_a_frozen_database_gives_errors_and_is_used_again_when_it_thaws(database, pair):
    _, _, server = pair
    database.nodes[0].pause()
    try:
        assert [server.http("GET", "/healthz").body["code"], create(server, "a").status] == ["no_database", 503]
    finally:
        database.nodes[0].resume()
    until(lambda: healthy(server) and database.nodes[0].ready())
    assert create(server, "a").status == 200 and "Traceback" not in server.log.read_text()


def test_nothing_acknowledged_is_lost_when_a_database_node_is_killed(database, name, tmp_path):
    answers, stop = {}, threading.Event()

    def write(server):
        while not stop.is_set():
            reply = create(server, provider := str(uuid4()))
            answers[provider] = server, reply.status, "may have been made" in str(reply.body)

    def each_makes_progress():
        known = len(answers)
        until(lambda: len({server for server, status, _ in list(answers.values())[known:] if status == 200}) == 3)

    with servers(tmp_path, database, name) as group, ThreadPoolExecutor() as pool:
        writers = [pool.submit(write, server) for server in group]
        try:
            each_makes_progress()
            database.nodes[0].kill()
            if isinstance(database, Galera):
                until(lambda: database.sql("SHOW STATUS LIKE 'wsrep_cluster_size'")[0][1] == "2")
                each_makes_progress()
            database.nodes[0].start()
            each_makes_progress()
        finally:
            stop.set()
        assert [writer.result() for writer in writers] == [None] * 3
        assert names(group[0]) == names(group[1]) == (there := names(group[2]))
    for provider, (_, status, unknown) in answers.items():
        assert status in (200, 503) and (unknown or (provider in there) == (status == 200))


def test_one_server_calls_out_and_another_takes_over_when_it_dies(database, name, tmp_path):
    callers = []

    class Keystone(BaseHTTPRequestHandler):
        def do_GET(self):
            callers.append(int(re.match(r"/(\d)", self.path)[1]))
            self.send_error(503)

        do_POST = do_GET

    url = database.create(name)
    with ThreadingHTTPServer(("127.0.0.1", 0), Keystone) as keystone, ExitStack() as stack:
        threading.Thread(target=keystone.serve_forever, daemon=True).start()
        stack.callback(keystone.shutdown)
        config = 'auth = "keystone"\n[nova]\nsweep_interval = 0.1\n[keystone]\nusername = "u"\npassword = "p"\n'
        config += f'auth_url = "http://127.0.0.1:{keystone.server_port}/%d/v3"'
        group = [stack.enter_context(Server(tmp_path / str(n), "--database", url, config=config % n)) for n in (0, 1)]
        callers.clear()
        until(lambda: len(callers) >= 6)
        [leader] = set(callers)
        group[leader].kill()
        until(lambda: 1 - leader in callers)


def test_agents_and_clients_outlive_any_server(database, name, tmp_path):
    with (
        servers(tmp_path, database, name, 2, config="silent_after = 4") as group,
        Fleet(group.url, group.token, tmp_path / "hosts", "gpu", 2),
    ):
        until(lambda: group[0].all_free(2))
        group.admin.create_profile("all", [{"resources:PGPU": 8}])
        for server, other in (group, reversed(group)):
            server.kill()
            until(lambda: group.admin.hosts())
            until(lambda other=other: other.all_free(2))
            for request in [group.admin.wait(group.admin.create_request("all")) for _ in range(2)]:
                group.admin.delete_request(request.uuid)
            until(lambda other=other: other.all_free(2))  # their agents have cleaned them
            server.start()


def test_a_state_moves_from_sqlite_and_is_restored_under_running_servers(database, name, tmp_path):
    with Server(tmp_path / "old") as old:
        create(old, "café")
    url, backup = database.create(name), tmp_path / "backup"
    assert old.cli("database", "restore", old.state / "splice.db", "--database", url).returncode == 0
    with servers(tmp_path, database, name, 2) as group:
        assert group[1].http("GET", PROVIDERS, token=old.token).body["resource_providers"][0]["name"] == "café"
        assert old.cli("database", "backup", backup, "--database", url).returncode == 0
        create(group[0], "later")
        assert old.cli("database", "restore", backup, "--database", url, "--replace").returncode == 0
        assert names(group[0]) == names(group[1]) == ["café"]


def test_a_restore_succeeds_while_another_node_is_written_to(database, name, tmp_path):
    url, backup, is_restored = database.create(name), tmp_path / "backup", threading.Event()
    with servers(tmp_path, database, name, 2) as group, ThreadPoolExecutor(1) as pool:
        create(group[0], "kept")
        group[0].cli("database", "backup", backup, "--database", url).check_returncode()
        create(group[0], "later")

        def write_until_restored():
            while not is_restored.is_set():
                group[1].http("POST", PROVIDERS, {"name": f"busy-{uuid4()}"})

        writer = pool.submit(write_until_restored)
        result = group[0].cli("database", "restore", backup, "--database", url, "--replace")
        is_restored.set()
        writer.result()
        assert result.returncode == 0, result.stderr
        assert [each for each in names(group[0]) if not each.startswith("busy-")] == ["kept"]


@pytest.mark.parametrize(("version", "words"), [("9999", "newer Splice"), ("a082b8bb98d0", "another program's")])
def test_a_database_that_is_not_this_releases_is_refused_untouched(database, name, tmp_path, version, words):
    url, server = database.create(name), Server(tmp_path)
    database.sql("CREATE TABLE alembic_version (version_num VARCHAR(32) PRIMARY KEY)", name)
    database.sql(f"INSERT INTO alembic_version VALUES ('{version}')", name)
    result = server.cli("serve", "--listen", f"127.0.0.1:{server.port}", "--database", url)
    assert result.returncode == 1 and words in result.stderr
    schema = "public" if isinstance(database, PostgreSQL) else name
    tables = database.sql(f"SELECT table_name FROM information_schema.tables WHERE table_schema = '{schema}'", name)
    assert tables == [("alembic_version",)]


def test_a_server_follows_a_failover_and_believes_the_new_primary(database, name, tmp_path):
    if not isinstance(database, PostgreSQL):
        pytest.skip("Galera has no standby")
    with PostgreSQL() as primary, ExitStack() as stack:
        stack.push(standby := PostgreSQL())
        urls = f"{standby.url(name)},{primary.create(name)}"
        with Server(tmp_path / "a", "--database", urls) as first:
            create(first, "kept")
            standby.copy(primary)  # it never hears of what follows, as one that lags would not
            create(first, "lost")
            first.pause()
            primary.kill()
            standby.start()
            with Server(tmp_path / "b", "--database", urls) as second:
                create(second, "new")
            first.resume()
            until(lambda: healthy(first))
            assert names(first) == ["kept", "new"]
