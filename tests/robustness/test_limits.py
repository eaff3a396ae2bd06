"""The limits of docs/limits.md, and the pages of lists."""

import asyncio
import json
import socket
from contextlib import suppress
from urllib.parse import urlencode
from uuid import uuid4

import pytest
import uvloop
from falcon.asgi import App
from hypothesis import given, settings
from hypothesis import strategies as st

from splice.api import limits
from splice.model.errors import Invalid, SpliceError
from splice.server import http
from splice.sim import fpga
from tests.harness import until
from tests.robustness.world import ROUTES

WITH_BODIES = {line: route for line, route in ROUTES.items() if route.max_body and line[:3] in ("POS", "PUT", "PAT")}


def test_too_large_a_body_is_refused_before_it_is_sent(world):
    for line, route in WITH_BODIES.items():
        with socket.create_connection(("127.0.0.1", world.server.port), 60) as connection:
            connection.sendall(
                f"{world.filled(line)} HTTP/1.1\r\nHost: x\r\nX-Auth-Token: {world.permitted(line)}\r\n"
                "Content-Type: application/json\r\nSec-Fetch-Site: same-origin\r\n"
                "OpenStack-API-Version: placement 1.39\r\n"
                f"Content-Length: {route.max_body + 1}\r\n\r\n{{".encode()
            )
            assert connection.recv(1000).startswith(b"HTTP/1.1 413"), line


def test_the_client_hears_why_its_body_is_refused_and_can_go_on(world):
    for _ in range(5):
        with pytest.raises(SpliceError, match="over 1 MiB"):
            world.admin.create_profile("long", [{"resources:PGPU": 1}], "x" * 2**20)
        assert world.admin.profile("one")


@pytest.mark.parametrize(
    ("start", "filling", "size", "status"),
    [
        ("GET /healthz?", "a", 2**16, b"414"),
        ("GET /healthz HTTP/1.1\r\nHost: x\r\nX-Long: ", "a", 2**18, b"431"),
        ("GET /healthz HTTP/1.1\r\nHost: x\r\n", "a: b\r\n", 2**18, b"431"),
        (
            "POST /v1/profiles HTTP/1.1\r\nHost: x\r\n{}Transfer-Encoding: chunked\r\n\r\n0\r\n",
            "a: b\r\n",
            2**19,
            b"431",
        ),
    ],
)
def test_a_head_without_end_is_refused(world, start, filling, size, status):
    with socket.create_connection(("127.0.0.1", world.server.port), 60) as connection:
        start = start.format(f"X-Auth-Token: {world.server.token}\r\n")
        with suppress(ConnectionError):
            connection.sendall((start + filling * (size // len(filling))).encode())
        assert connection.recv(1000).startswith(b"HTTP/1.1 " + status)


def test_a_whole_head_over_the_limit_is_refused(world):
    for size, status in ((2**18 - 1000, 200), (2**18 + 1000, 431)):
        assert world.server.http("GET", "/healthz", headers={"X-Long": "a" * size}).status == status


def test_a_request_is_refused_without_waiting_for_its_body(world):
    for more in ("", "Expect: 100-continue\r\n"):
        with socket.create_connection(("127.0.0.1", world.server.port), 60) as connection:
            connection.sendall(f"POST /v1/profiles HTTP/1.1\r\nHost: x\r\nContent-Length: 50\r\n{more}\r\n".encode())
            assert connection.recv(1000).startswith(b"HTTP/1.1 401")


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"GET /healthz HTTP/2.0\r\nHost: x\r\n\r\n", b"505"),
        (b"GET /healthz\r\n\r\n", b"505"),
        (b"GET http://x HTTP/1.1\r\nHost: x\r\n\r\n", b"400"),
        (b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\njunk\r\n\r\n", b"200"),
        (b"GET /healthz HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: 9\r\n\r\n", b"200"),
    ],
)
def test_an_odd_request_gets_one_answer_and_its_connection_is_closed(world, sent, status):
    with socket.create_connection(("127.0.0.1", world.server.port), 60) as connection:
        connection.sendall(sent)
        answer = connection.makefile("rb").read()
    assert answer.startswith(b"HTTP/1.1 " + status) and answer.count(b"\r\n\r\n") == 1


def test_a_client_that_stops_reading_is_dropped(monkeypatch):
    async def ask():
        async def endless():
            try:
                for _ in range(200):
                    yield bytes(2**20)
                    await asyncio.sleep(0)
            finally:
                ended.set()

        async def sink(_, response):
            response.stream = endless()

        app, ended, stop = App(), asyncio.Event(), asyncio.Event()
        app.add_sink(sink)
        with (
            socket.create_server(("127.0.0.1", 0)) as listener,
            socket.create_connection(listener.getsockname()) as own,
        ):
            serving = asyncio.create_task(http.serve(app, listener, None, stop))
            own.sendall(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
            await ended.wait()
            stop.set()
            await serving

    monkeypatch.setattr(http, "READ_SECONDS", 0.2)
    uvloop.run(asyncio.wait_for(ask(), 60))


def test_an_offer_to_upgrade_is_passed_over(world):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}
    profile = {"name": f"h2-{uuid4()}", "groups": [{"resources:PGPU": "1"}]}
    assert world.server.http("POST", "/v1/profiles", profile, headers=offer).status == 201
    assert world.server.http("DELETE", f"/v1/profiles/{profile['name']}", headers=offer).status == 204


def test_an_amount_of_any_size_is_only_too_much(world):
    reply = world.server.http("GET", f"/placement/allocation_candidates?resources=VCPU:{10**30}")
    assert reply.body["allocation_requests"] == []


def test_a_head_that_trickles_in_is_not_waited_for_without_end(monkeypatch):
    async def trickle():
        stop = asyncio.Event()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            serving = asyncio.create_task(http.serve(App(), listener, None, stop))
            silent, _unused = await asyncio.open_connection(*listener.getsockname())
            reader, writer = await asyncio.open_connection(*listener.getsockname())
            writer.write(b"GET / HTTP/1.1\r\nHost: x\r\n\r\nGET /")
            assert (await reader.readuntil(b"}")).startswith(b"HTTP/1.1 404")
            with suppress(ConnectionError):
                while not reader.at_eof():
                    writer.write(b"a")
                    await writer.drain()
                    await asyncio.sleep(0.02)
            assert await silent.read() == b""
            stop.set()
            await serving

    monkeypatch.setattr(http, "HEAD_SECONDS", 0.5)
    asyncio.run(asyncio.wait_for(trickle(), 60))


@pytest.mark.parametrize("framing", ["Content-Length: 9000\r\n\r\n", "Transfer-Encoding: chunked\r\n\r\n2328\r\n"])
def test_a_bitstream_whose_upload_is_cut_off_is_not_kept(world, framing):
    whole, name = fpga.gbs(str(uuid4()), str(uuid4())).ljust(9000, b"\0"), f"cut-{uuid4()}"
    with socket.create_connection(("127.0.0.1", world.server.port), 60) as connection:
        head = f"PUT /v1/bitstreams/{name} HTTP/1.1\r\nHost: x\r\nX-Auth-Token: {world.server.token}\r\n{framing}"
        connection.sendall(head.encode() + whole[:8000])
        assert world.server.http("GET", f"/v1/bitstreams/{name}").status == 404
    until(lambda: any(name in line for line in world.server.log.read_text().splitlines()))
    assert world.server.http("GET", f"/v1/bitstreams/{name}").status == 404
    assert world.server.http("PUT", f"/v1/bitstreams/{name}", whole).body["size"] == 9000


def test_a_body_without_a_length_is_cut_off_too(world):
    with socket.create_connection(("127.0.0.1", world.server.port), 60) as connection:
        head = f"POST /v1/profiles HTTP/1.1\r\nHost: x\r\nX-Auth-Token: {world.server.token}\r\n"
        connection.sendall(f"{head}Transfer-Encoding: chunked\r\n\r\n100001\r\n{' ' * 0x100001}\r\n".encode())
        assert connection.recv(1000).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize("path", ["/v1/profiles", "/accelerator/v2/device_profiles", "/placement/allocations"])
def test_deep_json_is_refused(world, path):
    for body in (b"[" * 33 + b"]" * 33, b'{"a":' * 100_000):
        reply = world.send(f"POST {path}", body)
        assert reply.status == 400 and b"more than 32 levels" in reply.data


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.booleans(), st.text('[]{}"\\a', max_size=5)), min_size=28, max_size=36))
def test_depth_is_that_of_the_document_whatever_its_strings_hold(levels):
    document = 0
    for is_list, text in levels:
        document = [text, document] if is_list else {text: document}
    try:
        limits.check_depth(json.dumps(document).encode())
    except Invalid:
        assert len(levels) > 32
    else:
        assert len(levels) <= 32


def test_batches_have_a_limit_and_work_up_to_it(world):
    claim = {"allocations": {}, "project_id": "p", "user_id": "u", "consumer_generation": None, "consumer_type": "T"}
    claims = {str(uuid4()): claim for _ in range(1001)}
    binds = {uuid: [{"op": "remove", "path": "/hostname"}] for uuid in claims}
    for line, body in (
        ("POST /placement/allocations", claims),
        ("PATCH /accelerator/v2/accelerator_requests", binds),
        (f"DELETE /accelerator/v2/accelerator_requests?arqs={','.join(claims)}", None),
        ("POST /v1/instances", {"name": "many", "flavor": "gpu", "count": 1001}),
        ("GET /v1/hosts?limit=1001", None),
    ):
        reply = world.send(line, body)
        assert reply.status == 400 and b"1000" in reply.data, line[:60]
    claims.popitem()
    assert world.send("POST /placement/allocations", claims).status == 204


def test_groups_have_a_limit_and_work_up_to_it(world):
    for count, status in ((256, 200), (257, 400)):
        query = "&".join(f"resources{n + 1}=PGPU:1" for n in range(count))
        assert world.send(f"GET /placement/allocation_candidates?group_policy=none&{query}").status == status
    with pytest.raises(Invalid, match="at most 256"):
        world.admin.create_profile("wide", [{"resources:PGPU": 1}] * 257)


def test_a_tree_has_a_greatest_depth(world):
    parent = None
    for n in range(64):
        parent = world.made("/placement/resource_providers", {"name": f"d{n}", "parent_provider_uuid": parent})["uuid"]
    for line in ("POST /placement/resource_providers", f"PUT /placement/resource_providers/{world.provider}"):
        reply = world.send(line, {"name": "deeper", "parent_provider_uuid": parent})
        assert reply.status == 400 and b"at most 64" in reply.data


def test_pages_of_any_size_make_up_each_list(world):
    for n in range(3):
        world.admin.wait(world.admin.create_request("one"))
        world.admin.create_port("nic", f"port-{n}")
    for kind in ("profiles", "requests", "flavors", "ports", "instances", "hosts", "devices", "tokens"):
        whole = world.send(f"GET /v1/{kind}").json()
        assert whole["items"] and whole["next"] is None
        for limit in (1, 3):
            found, page = [], {"next": ""}
            while page["next"] is not None:
                page = world.send(f"GET /v1/{kind}?{urlencode({'limit': limit, 'marker': page['next']})}").json()
                assert 0 < len(page["items"]) <= limit
                found += page["items"]
            assert found == whole["items"], kind


def test_a_marker_outlasts_its_record_and_clients_read_to_the_end(world):
    names = [f"f-{n}" for n in range(503)]
    for name in reversed(names):
        world.admin.create_flavor(name, 1, 1)
    first = world.send("GET /v1/flavors").json()
    assert [each["name"] for each in first["items"]] == names[:500]
    for name in (names.pop(499), names.pop(0)):
        world.admin.delete_flavor(name)
    rest = world.send(f"GET /v1/flavors?{urlencode({'marker': first['next']})}").json()["items"]
    assert [each["name"] for each in rest] == ["f-500", "f-501", "f-502", "gpu"]
    for mangled in ("garbage", first["next"][:-1], first["next"][1:]):
        assert world.send(f"GET /v1/flavors?marker={mangled}").status == 400
    assert [each.name for each in world.admin.flavors()] == [*names, "gpu"]
    assert [each["name"] for each in json.loads(world.server.cli("flavor", "list", "--json").stdout)] == [*names, "gpu"]


def test_a_mistyped_parameter_is_refused_rather_than_ignored(world):
    reply = world.send("POST /v1/import?dryrun=true", {})
    assert reply.status == 400 and "Did you mean dry_run?" in reply.json()["message"]
