"""Tokens, and the credentials of hosts."""

import json
import socket
from uuid import uuid4

import pytest
import urllib3

from splice.client import Client
from splice.model.errors import Unauthenticated
from tests.harness import until
from tests.preloaded import PreloadedServer
from tests.robustness.world import ROUTES

CARD = {"address": "0000:01:00.0", "kind": "gpu", "driver": "pci"}
PART = {"key": "0000:01:00.0", "shapes": [{"resource_class": "CUSTOM_CARD", "placements": [1]}]}


def enrolled(world, name):
    world.made("/v1/agent/enrol", {"name": name, "secret": (secret := str(uuid4()))})
    assert report(world, name, secret).status == 204
    return secret


def report(world, name, secret):
    return world.send("PUT /v1/agent/report", {"name": name, "devices": [CARD | {"deployables": [PART]}]}, secret)


def test_a_token_expires_and_its_name_can_then_be_used_again(world):
    made = json.loads(world.server.cli("token", "create", "brief", "--expires", "1s", "--json").stdout)
    until(lambda: world.send("GET /v1/profiles", token=made["secret"]).status == 401, pause=0.1)
    with pytest.raises(Unauthenticated, match="brief has expired"):
        Client(world.server.url, made["secret"]).profiles()
    vouched = world.send("GET /accelerator/v2/device_profiles", headers={"X-Service-Token": made["secret"]})
    assert vouched.status == 401
    again = world.admin.create_token("brief")
    assert (again.expires_at - again.created_at).days == 90
    assert Client(world.server.url, again.secret).profiles()
    assert world.admin.create_token("lasting", expires_in=None).expires_at is None


def test_a_deleted_token_stops_working_at_once_even_in_a_request_that_has_begun(world):
    secret, body = world.admin.create_token("leaver", ["admin"]).secret, b'{"name": "way-back", "roles": ["admin"]}'
    with socket.create_connection(("127.0.0.1", world.server.port)) as slow:
        slow.sendall(
            f"POST /v1/tokens HTTP/1.1\r\nHost: x\r\nX-Auth-Token: {secret}\r\n"
            f"Content-Length: {len(body) + 1}\r\n\r\n ".encode()
        )
        assert world.send("GET /v1/profiles", token=secret).status == 200
        world.admin.delete_token("leaver")
        assert world.send("GET /v1/profiles", token=secret).status == 401
        slow.sendall(body)
        assert slow.recv(1000).startswith(b"HTTP/1.1 401")


def test_a_leaked_token_is_revoked_by_its_secret(world):
    one, other = (world.token("admin", "any") for _ in range(2))
    assert one not in (said := world.server.cli("token", "delete", one)).stdout and said.returncode == 0
    assert world.send(f"DELETE /v1/tokens/{other}").status == 204
    assert [world.send("GET /v1/tokens", token=each).status for each in (one, other)] == [401, 401]


def test_no_secret_is_stored_logged_or_shown_again(tmp_path):
    with PreloadedServer(tmp_path, config='log_requests = "all"') as server:
        secrets = [server.token, server.admin.create_token("t", ["service"]).secret, "h" * 40, "splice_" + "x" * 43]
        server.http("POST", "/v1/agent/enrol", {"name": "h", "secret": secrets[2]})
        shown = ""
        for secret in secrets:
            for method, path in (line.split() for line in ROUTES if " /v1/" in line or "/usages" in line):
                headers = {"X-Auth-Token": secret, "X-Service-Token": secret}
                shown += str(urllib3.request(method, server.url + path, json={}, headers=headers).data)
            shown += str(server.http("POST", "/v1/agent/enrol", {"name": "h", "secret": secret}).body)
        server.stop()
    kept = b"".join(each.read_bytes() for each in tmp_path.rglob("*") if each.is_file() and each.name != "admin-token")
    assert b"GET /v1/tokens" in kept
    assert [each for each in secrets if each.encode() in kept or each in shown] == []


def test_a_host_acts_for_no_other(world):
    one, other = enrolled(world, "one"), enrolled(world, "other.example")
    world.admin.create_profile("card", [{"resources:CUSTOM_CARD": 1}])
    request = world.admin.create_request("card", "other.example")
    (task,) = world.send("GET /v1/agent/work", token=other).json()["tasks"]
    before = world.admin.devices("other.example"), world.admin.instance("red-guest")

    assert world.send("GET /v1/agent/work", token=one).json()["tasks"] == []
    done = [{"unit": task["unit"], "attempt": task["attempt"], "status": "done", "handle": {"type": "TEST_PCI"}}]
    world.send("POST /v1/agent/outcomes", done, one)
    compute = {"nodes": [], "cpu_ratio": 1, "disk_gb": 0, "strangers": []}
    statuses = [{"uuid": world.instance.uuid, "running": True, "drift": "so I say"}]
    assert world.send("PUT /v1/agent/guests", {"compute": compute, "statuses": statuses}, one).status == 204
    for name in ("other.example", "OTHER.example", "other"):
        assert report(world, name, one).status == 409, name
    assert world.send("POST /v1/agent/enrol", {"name": "other.example", "secret": str(uuid4())}).status == 409
    assert (world.admin.devices("other"), world.admin.instance("red-guest")) == before
    assert world.admin.request(request.uuid).state == "preparing"

    world.send("POST /v1/agent/outcomes", done, other)
    assert world.admin.request(request.uuid).state == "bound"


def test_a_reset_or_retired_host_has_no_say(world):
    reset, retired = enrolled(world, "reset"), enrolled(world, "retired")
    world.admin.reset_host("reset")
    world.admin.retire_host("retired")
    assert [report(world, "reset", reset).status, report(world, "retired", retired).status] == [401, 403]
