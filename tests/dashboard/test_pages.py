"""The dashboard at the wire. What needs a browser is in in_chromium.py."""

import html
import re
from urllib.parse import urlencode
from uuid import uuid4

import pytest

from splice.api.dashboard.routes import DashboardApi
from splice.client import Client
from splice.model.errors import NoFit
from splice.sim.fleet import Fleet
from tests.dashboard.scene import DOMAIN, FLAVORS, scene
from tests.harness import until
from tests.operations.wire import fetch
from tests.preloaded import PreloadedServer

SAME = {"Sec-Fetch-Site": "same-origin"}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with scene(tmp_path_factory.mktemp("scene"), {"gpu": 4, "mig": 1, "vgpu": 1}) as server:
        yield server


def sign_in(server, token, headers=SAME, prefix="", **more):
    return fetch(server, f"{prefix}/sign-in", "POST", headers=headers, body=urlencode({"token": token, **more}))


def cookie(reply):
    return {"Cookie": reply.headers["Set-Cookie"].partition(";")[0]}


def rows(server, path, token=None):
    """The rows of a page's tables, by their first cells."""
    found = re.findall(r"<tr>(.*?)</tr>", fetch(server, path, token=token).data.decode(), re.S)
    cells = [[html.unescape(re.sub("<.*?>", "", c)).strip() for c in re.split("</t[dh]>", row)] for row in found]
    return {row[0]: row[1:-1] for row in cells}


def promised(server, name):
    return int(until(lambda: (count := rows(server, "/capacity")[name][1]).isdigit() and count))


def test_a_session_works_on_every_server_and_ends_with_signing_out_or_with_its_token(tmp_path):
    database = ("--database", f"sqlite:///{tmp_path}/splice.db")
    with (
        PreloadedServer(tmp_path / "a", *database) as one,
        PreloadedServer(tmp_path / "a", *database, "--only", "placement") as two,
    ):
        token = one.admin.create_token("ann", ["manager"]).secret
        first, second = (sign_in(one, f" {token}\r\n", next="/history?host=a") for _ in range(2))
        assert (first.status, first.headers["Location"]) == (303, "/history?host=a")
        assert {"HttpOnly", "SameSite=Lax"} <= set(first.headers["Set-Cookie"].split("; "))
        assert "Secure" in sign_in(one, token, SAME | {"Origin": "https://splice.test"}).headers["Set-Cookie"]
        secret = cookie(first)["Cookie"].partition("=")[2]
        stored = b"".join(file.read_bytes() for file in tmp_path.glob("splice.db*"))
        assert token.encode() not in stored and secret.encode() not in stored

        assert fetch(two, "/dashboard", headers=cookie(first)).status == 200
        assert two.http("GET", "/").body["versions"] and two.http("GET", "/capacity").status == 404
        assert fetch(one, "/v1/hosts", headers=cookie(first)).status == 401
        assert one.http("GET", "/v1/hosts", token=secret).status == 401

        fetch(two, "/dashboard/sign-out", "POST", headers=cookie(first) | SAME)
        assert [fetch(one, "/", headers=cookie(each)).status for each in (first, second)] == [401, 200]
        one.admin.delete_token("ann")
        assert fetch(two, "/dashboard", headers=cookie(second)).status == 401


def test_signing_in_needs_a_good_token_and_leads_to_no_other_site(site):
    enrolling = site.admin.create_token("enrolling", ["enrol"]).secret
    for token, status in (("", 401), ("wrong", 401), ("é\0", 401), (enrolling, 403)):
        reply = sign_in(site, token)
        assert (reply.status, reply.headers.get("Set-Cookie"), b'role="alert"' in reply.data) == (status, None, True)
    for elsewhere in ("//other.test", "/\\other.test", "https://other.test/", "/\t/other.test", "/a\r\nX: y"):
        assert sign_in(site, site.token, next=elsewhere).headers["Location"] == "/"
    assert fetch(site, "/sign-in", headers={}).headers["Location"] == "/"


def test_every_route_refuses_strangers_and_other_sites_and_allows_what_the_api_allows(site):
    session = cookie(sign_in(site, site.token))
    for route in DashboardApi.routes:
        path = route.path.replace("{name}", "gpu-4" if "hosts" in route.path else "gpu-4_0000:13:00.0")
        if route.method == "POST":
            for origin in ({}, {"Sec-Fetch-Site": "same-site"}, {"Origin": "null"}, {"Origin": "http://127.0.0.1:1"}):
                assert fetch(site, path, "POST", headers=session | origin).status == 403, path
        if route.rule:
            reply = fetch(site, path, route.method, headers=SAME)
            assert (reply.status, b"gpu-1" in reply.data) == (401, False), path
            assert "default-src 'none'" in reply.headers["Content-Security-Policy"]
        for token in site.tokens.values() if "{name}" in route.path else ():
            ours = fetch(site, path, route.method, headers=SAME | {"X-Auth-Token": token}).status
            assert ours == site.http(route.method, f"/v1{path}", token=token).status, path
    assert b"<button" not in fetch(site, "/hosts/gpu-4", token=site.tokens["manager"]).data.partition(b"<main")[2]


def test_only_an_admin_sees_the_names_of_other_projects(site):
    paths = ["/", "/hosts/gpu-1", "/hosts/mig-1", "/devices/gpu-1_0000:13:00.0", "/capacity", "/history", "/usage"]
    paths += ["/usage.csv", "/history?host=gpu-3", "/explain?what=flavor:train.4xh100&host=gpu-3", "/explain"]
    paths += [f"/devices/{site.stuck}", "/v1/history"]
    others = ["research", "speech", "llm-train", "pretrain", "notebook", "stray", site.admin.instance("llm-train").uuid]
    for token in (site.token, *site.tokens.values()):
        text = "".join(fetch(site, path, token=token).data.decode() for path in paths)
        assert "segment-1" in text
        assert [name for name in others if name in text] == others * (token == site.token)


def test_users_text_stays_text_and_bad_input_is_named(site):
    text = '"><img src=x>'
    for path, status in (("/?q", 200), ("/?of", 200), ("/history?host", 404), ("/history?since", 400)):
        reply = fetch(site, f"{path}={urlencode({'': text})[1:]}")
        assert (reply.status, b"<img src=x" in reply.data, b"&lt;img src=x" in reply.data) == (status, False, True)
    site.admin.create_flavor(stored := "<i>x", 1, 100, properties={"resources:PGPU": 1})
    [guest] = site.admin.create_instances("odd", stored, DOMAIN, "gpu-2", project="odd")
    for path in ("/capacity", "/explain", "/explain?what=flavor:%3Ci%3Ex"):
        data = fetch(site, path).data
        assert b"<i>x" not in data and b"&lt;i&gt;x" in data
    handle = site.admin.finish(guest).bindings[0].handle
    site.hosts["gpu-2"].hold(handle, guest=text, running=False)
    site.admin.finish(site.admin.delete_instance("odd"))
    for path in ("/hosts/gpu-2", f"/devices/gpu-2_{handle.address}", "/history"):
        assert b"<img src=x" not in until(lambda p=path: b"&lt;img src=x" in (d := fetch(site, p).data) and d)
    site.hosts["gpu-2"].let_go(text)
    site.admin.delete_flavor(stored)
    until(lambda: site.admin.host("gpu-2").free["PGPU"] == 2)
    for path, words in (
        ("/?page=0", "page"),
        ("/usage?since=2030-01-02&until=2030-01-01", "Swap them"),
        ("/hosts/gpu-9", "Did you mean"),
        ("/explain?what=flavor:none", "no flavor none"),
        ("/explain?query=resources%3DPGPU", "resources"),
        ("/nowhere", "could not be found"),
    ):
        reply = fetch(site, path)
        assert reply.status in (400, 404) and words in reply.data.decode().partition('role="alert"')[2], path


def test_the_map_follows_the_fleet(site):
    def shown(query=""):
        return re.findall(r'href="/hosts/([^"]+)"', fetch(site, f"/?{query}").data.decode())

    assert shown() == ["gpu-1", "gpu-2", "gpu-3", "gpu-4", "mig-1", "vgpu-1"]
    assert [shown(f"tone={tone}") for tone in ("broken", "cleaning", "off")] == [["gpu-1"], ["gpu-1"], ["gpu-4"]]
    assert (shown("tone=free&of=PGPU"), shown("q=+MIG&of=")) == (["gpu-1", "gpu-2", "gpu-4"], ["mig-1"])
    assert rows(site, "/")["PGPU"] == ["", "10", "19", "1", "1", "1"]
    assert fetch(site, "/hosts/gpu-2/drain", "POST", headers=SAME | {"X-Auth-Token": site.token}).status == 303
    assert (shown("tone=off"), rows(site, "/")["PGPU"]) == (["gpu-2", "gpu-4"], ["", "8", "19", "1", "1", "3"])
    site.admin.resume_host("gpu-2")


def test_as_many_more_fit_as_the_page_says(site):
    admin = site.admin
    admin.create_flavor("cpus", 12, 1024, properties={"hw:numa_nodes": 1, "hw:cpu_policy": "dedicated"})
    admin.create_flavor("memory", 1, 300_000)
    for name in [*FLAVORS, "cpus", "memory"]:
        count = promised(site, name)
        with pytest.raises(NoFit, match=f"Only {count} of" if count else "No host fits"):
            admin.create_instances("trial", name, DOMAIN, count=count + 1)
    member, made = Client(site.url, site.tokens["member"]), []
    for left in range(promised(site, "one-gpu"), 0, -1):
        assert promised(site, "one-gpu") == left
        made.append(member.create_request("one-gpu"))
    assert (len(made), promised(site, "one-gpu"), promised(site, "infer.h100")) == (10, 0, 0)
    for request in made:
        member.delete_request(request.uuid)
    until(lambda: promised(site, "one-gpu") == 10)


def test_a_disk_that_hosts_share_is_counted_once_and_a_function_on_every_device_that_has_it(server, tmp_path):
    admin, pool, group = server.admin, str(uuid4()), str(uuid4())

    def put(provider, what, value):
        path = f"/placement/resource_providers/{provider}"
        body = {what: value, "resource_provider_generation": server.http("GET", path).body["generation"]}
        assert server.http("PUT", f"{path}/{what}", body).status == 200

    with Fleet(server.url, server.token, tmp_path, "fpga", 2):
        until(lambda: server.all_free(2) and all(host.room for host in admin.hosts()))
        server.http("POST", "/placement/resource_providers", {"name": "pool", "uuid": pool})
        put(pool, "inventories", {"DISK_GB": {"total": 10_000}})
        put(pool, "traits", ["MISC_SHARES_VIA_AGGREGATE"])
        for provider in (pool, *(host.provider for host in admin.hosts())):
            put(provider, "aggregates", [group])
        admin.create_function("gzip", bitstreams=["gzip-d5005", "gzip-arria10"])
        admin.create_flavor("large", 1, 1024, 3000)
        admin.create_flavor("either", 1, 1024, 900)
        admin.create_flavor("gzip", 1, 1024, properties={"resources:CUSTOM_GZIP": 1})
        for name, count in (("large", 3), ("either", 13), ("gzip", 6)):
            assert promised(server, name) == count
            with pytest.raises(NoFit, match=f"Only {count} of"):
                admin.create_instances("trial", name, DOMAIN, count=count + 1)
        put(pool, "inventories", {"DISK_GB": {"total": 30_000}})
        admin.create_flavor("huge", 1, 1024, 40_000)
        assert (promised(server, "large"), promised(server, "huge")) == (10, 0)
        put(pool, "inventories", {"DISK_GB": {"total": 40_000}})
        assert promised(server, "huge") == 1
