"""How clients and agents reach servers: several URLs, and TLS."""

import os
import shutil
import subprocess
from contextlib import suppress

import pytest

from splice.client import Client
from splice.model.errors import Unauthenticated, Unavailable
from tests.cluster.relay import Relay
from tests.harness import Process, Server, free_port, until

ONE = [{"resources:PGPU": 1}]


def test_a_call_goes_to_the_next_server_unless_it_may_have_changed_something(server):
    with Relay(server.port) as relay:
        urls = f"http://127.0.0.1:{free_port()}, http://127.0.0.1:{relay.port}/,{server.url}"
        relay.lose("reply", b"POST /v1/profiles", b"PGPU")
        with pytest.raises(Unavailable, match="may have carried out") as caught:
            Client(urls, server.token).create_profile("one", ONE)  # a second time would be a Conflict
        assert caught.value.code == "outcome_unknown"
        relay.lose("reply", b"GET /v1/profiles")
        assert [each.name for each in Client(urls, server.token).profiles()] == ["one"] and relay.sprung.is_set()


def test_servers_of_one_database_each_have_an_admin_token_and_a_stalled_one_is_passed_by(tmp_path):
    shared = "--database", f"sqlite:///{tmp_path}/shared.db"
    with Server(tmp_path / "a", *shared) as first, Server(tmp_path / "b", *shared) as second:
        assert [each.name for each in Client(second.url, first.token).tokens()] == ["admin", "admin-2"]
        first.admin.delete_token("admin-2")
        revoked = second.token
        second.stop()
        second.start()
        with pytest.raises(Unauthenticated):
            Client(first.url, revoked).tokens()
        second.pause()  # it has no chore that writes, so it holds no lock
        assert Client(f"{second.url},{first.url}", second.token).create_profile("one", ONE)


@pytest.mark.skipif(not (shutil.which("openssl") or os.environ.get("CI")), reason="needs openssl")
def test_tls_serves_those_who_trust_the_certificate(tmp_path):
    def certificate(name):
        key = "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", f"{name}.key"
        subject = "-subj", f"/CN={name}", "-addext", "subjectAltName=DNS:localhost"
        subprocess.run(["openssl", "req", "-x509", *key, *subject, "-out", name], cwd=tmp_path, check=True)
        return str(tmp_path / name)

    def hosts():
        assert server.process.poll() is None, server.log.read_text()
        with suppress(Unavailable, OSError):
            return [Client(url, (server.state / "admin-token").read_text(), own).hosts()]

    own, other = certificate("own"), certificate("other")
    server = Server(tmp_path / "server", "--tls-certificate", own, "--tls-key", f"{own}.key").launch()
    url = f"https://localhost:{server.port}"
    try:
        until(hosts)
        token = (server.state / "admin-token").read_text()
        assert server.cli("token", "list").returncode == 0  # on its own machine, unaided
        for where, ca in ((url, None), (url, other), (url.replace("localhost", "127.0.0.1"), own)):
            with pytest.raises(Unavailable, match=r"Cannot use TLS.*SPLICE_CA"):
                Client(where, token, ca).create_profile("one", ONE)
        environment = {"SPLICE_URL": url, "SPLICE_TOKEN": token, "SPLICE_CA": own}
        with Process(tmp_path / "host", "simulate", "gpu", environment=environment):
            until(lambda: any(host.free for host in hosts()[0]))
    finally:
        server.kill()


def test_an_empty_token_does_not_become_the_admins(server):
    assert server.cli("token", "list").returncode == 0
    done = server.cli("token", "list", token="")
    assert done.returncode == 9 and "The token is empty" in done.stderr
