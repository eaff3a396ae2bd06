import os
import re
import signal
import socket
import stat

import pytest

from tests.harness import Server, until


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_stops_cleanly_although_agents_are_polling(tmp_path, workers):
    with Server(tmp_path, "--workers", workers) as server, server.simulate("gpu", "--hosts", 3):
        for _ in range(3):
            until(lambda: server.all_free(3))
            assert server.stop() == 0
            assert server.port_is_free()
            server.start()
        assert all(" INFO " in line for line in server.log.read_text().splitlines()), server.log.read_text()


def test_the_state_is_private_and_holds_no_secret_but_the_admin_token(on_sqlite):
    server = on_sqlite
    secret = server.admin.create_token("alice").secret
    for path in (server.state, *server.state.iterdir()):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0
    stored = b"".join(path.read_bytes() for path in server.state.glob("splice.db*")) + server.log.read_bytes()
    assert b"alice" in stored and secret.encode() not in stored and server.token.encode() not in stored


def test_deleting_the_admin_token_replaces_it(server):
    old = server.token
    server.stop()
    (server.state / "admin-token").unlink()
    server.start()
    assert [server.http("GET", "/v1/hosts", token=token).status for token in (old, server.token)] == [401, 200]


@pytest.mark.parametrize(
    ("options", "content", "words"),
    [
        ("--config FILE", 'lisen = "127.0.0.1:1"', "unknown field `lisen`. Did you mean listen?"),
        ("--config FILE", "workers = 0", "workers"),
        ("--config FILE", "listen = 127.0.0.1:80", "line 1"),
        ("--config nowhere.toml", "", "Cannot read nowhere.toml"),
        ("--auth maybe", "", "Use one of: headers, keystone, token"),
        ("--auth headers --listen 0.0.0.0:7470", "", "only for loopback"),
        ("--listen 7470", "", "127.0.0.1:7470"),
        ("--listen PORT --database oracle://x", "", "sqlite:////PATH"),
        ("--listen PORT --database sqlite:///FILE", "not a database " * 99, "not a database"),
        ("--listen PORT --policy FILE", '"admin_api": [', "not a policy file"),
        ("--listen PORT --policy FILE", '"admin_api": "rule:nobody"', "no known rule"),
        ("--listen PORT --policy FILE", '"admin_api": "role:admin or"', "the check of admin_api"),
        ("--listen PORT --policy FILE", '"admin_api": "role:a or admin"', "the check of admin_api"),
        ("--listen PORT --policy FILE", '"admin_api": [1]', "not a policy file"),
        ("--listen PORT --policy FILE", '"splice:request:creat": "!"', "Did you mean splice:request:create?"),
        ("--listen PORT --database sqlite:///FILE?timeout=abc", "", "Cannot open the database"),
        ("--listen PORT --database postgresql://u:hush@PORT/splice", "", "Connection refused"),
        ("--listen PORT --database mysql://u@PORT/splice?password=hush", "", "Connection refused"),
        ("--listen PORT --database mariadb://u:a@hush@PORT/splice", "", "%40"),
        ("--listen PORT --tls-certificate FILE --tls-key FILE", "", "a PEM chain and its key"),
        ("--listen TAKEN", "", "already in use"),
    ],
)
def test_bad_settings_name_the_field_and_the_fix(tmp_path, options, content, words):
    (tmp_path / "file").write_text(content)
    idle = Server(tmp_path)
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        values = {
            "FILE": tmp_path / "file",
            "PORT": f"127.0.0.1:{idle.port}",
            "TAKEN": f"127.0.0.1:{taken.getsockname()[1]}",
        }
        for name, value in values.items():
            options = options.replace(name, str(value))
        result = idle.cli("serve", *options.split())
    assert result.returncode == (8 if "Cannot open the database" in result.stderr else 1)
    assert words in result.stderr and "Traceback" not in result.stderr
    assert "hush" not in result.stderr and not list(tmp_path.rglob("admin-token"))


def test_a_configuration_saved_on_windows_works(tmp_path):
    with Server(tmp_path, config='\ufeffonly = "placement"\r\nworkers = "1"\r\n') as server:
        assert server.http("GET", "/resource_providers").body == {"resource_providers": []}


def test_the_database_stays_in_a_state_folder_with_an_odd_name(tmp_path):
    with Server(tmp_path / "50%25?x#y", config='database = ""\ncors_origins = ["*"]') as server:
        assert list(tmp_path.rglob("splice.db")) == [server.state / "splice.db"]
        assert (
            server.http("GET", "/healthz", headers={"Origin": "http://a"}).headers["Access-Control-Allow-Origin"] == "*"
        )


def test_a_worker_that_dies_is_replaced(tmp_path):
    def workers():
        return list(map(int, re.findall(r"Worker (\d+) is ready", server.log.read_text())))

    with Server(tmp_path, "--workers", 2) as server:
        until(lambda: len(workers()) == 2)
        os.kill(workers()[1], signal.SIGKILL)
        until(lambda: len(workers()) == 3)
