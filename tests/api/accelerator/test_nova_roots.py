"""A server that is set up for Keystone, with none to be reached."""

import subprocess
import sys

import pytest

from splice.sim.fleet import Fleet
from tests.harness import free_port
from tests.preloaded import PreloadedServer

LOGIN = '[keystone]\nauth_url = "http://127.0.0.1:{}/v3"\nusername = "splice"\npassword = "pw"\n'


def test_hosts_wait_for_novas_root_and_an_absent_keystone_is_a_503(tmp_path):
    with (
        PreloadedServer(tmp_path, "--auth", "keystone", config=LOGIN.format(free_port())) as server,
        Fleet(server.url, server.token, tmp_path / "hosts", "fake", ["cn1"]),
    ):
        (host,) = server.admin.hosts()
        assert (host.state, host.free) == ("waiting", {"FPGA": 0}) and "Nova has not created" in host.detail
        assert server.http("GET", "/accelerator/v2/devices", token="any").status == 503
        assert "Traceback" not in server.log.read_text()


def test_an_auth_url_that_wants_a_token_itself_is_refused_and_does_not_hang(tmp_path, server):
    login = LOGIN.format(server.port).replace("/v3", "/placement/traits")
    with PreloadedServer(tmp_path / "other", "--auth", "keystone", config=login) as other:
        answer = other.http("GET", "/placement/traits", token="any")
        assert answer.status == 503 and "so it is not Keystone" in str(answer.body)


def test_under_a_root_of_novas_only_profiles_match_our_devices(tmp_path):
    with PreloadedServer(tmp_path) as server:
        root = server.http("POST", "/placement/resource_providers", {"name": "cn1.example.test"}).body["uuid"]
        with Fleet(server.url, server.token, tmp_path / "hosts", "fake", ["cn1"]):
            assert server.admin.host("cn1").provider == root
            queries = ("resources=FPGA:1", "resourcesdevice_profile_0=FPGA:1", "resources=FPGA:1&required=OWNER_CYBORG")
            found = [server.http("GET", f"/placement/allocation_candidates?{query}").body for query in queries]
            assert [len(each["allocation_requests"]) for each in found] == [0, 1, 1]


@pytest.mark.parametrize(
    ("config", "missing", "words"),
    [
        ("", "nothing", "needs a [keystone] table"),
        ('[keystone]\nauth_url = "http://127.0.0.1:1"', "nothing", "Give `username` and `password`"),
        (LOGIN.format(1), "keystonemiddleware", "pip install 'splice[openstack]'"),
    ],
)
def test_a_set_up_that_cannot_work_says_what_to_do(tmp_path, config, missing, words):
    server = PreloadedServer(tmp_path, "--auth", "keystone", config=config)
    program = f"import sys; sys.modules[{missing!r}] = None; from splice.cli import main; main()"
    command = [sys.executable, "-c", program, *server.arguments]
    done = subprocess.run(command, env=server.environment, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and words in done.stderr and "Traceback" not in done.stderr
