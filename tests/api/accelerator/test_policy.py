from uuid import UUID, uuid4

import pytest

from splice.api.accelerator.routes import AcceleratorApi
from tests.api.accelerator.wire import Wire
from tests.openstack.cloud import ARQS, UNBIND
from tests.preloaded import PreloadedServer

READ_PROFILES = {"cyborg:device_profile:get_all", "cyborg:device_profile:get_one"}
READ_ARQS = {"cyborg:arq:get_all", "cyborg:arq:get_one"}
WRITE_ARQS = {"cyborg:arq:create", "cyborg:arq:update", "cyborg:arq:delete"}
READ_HARDWARE = {f"cyborg:{kind}:get_{n}" for kind in ("device", "deployable", "attribute") for n in ("all", "one")}
GUARDED = [route for route in AcceleratorApi.routes if route.path not in ("/", "/v2")]
ALLOWED = {
    "nobody": set(),
    "reader": READ_PROFILES | READ_ARQS,
    "member": READ_PROFILES | READ_ARQS | WRITE_ARQS,
    "service": {"cyborg:device_profile:get_all", "cyborg:arq:get_all", "splice:host:rank"} | WRITE_ARQS,
    "manager": READ_PROFILES | READ_ARQS | WRITE_ARQS | READ_HARDWARE,
    "admin": {route.rule[0] for route in GUARDED},
}


@pytest.mark.parametrize("role", ALLOWED)
def test_each_role_reaches_its_routes_and_no_others(api, role):
    for route in GUARDED:
        path = route.path.removeprefix("/v2").format(uuid=UUID(int=1), name="absent")
        status = api(route.method, path, role=role).status
        assert (status != 403) == (route.rule[0] in ALLOWED[role]) and status < 500, (route.method, path, status)


def test_a_token_without_a_project_reaches_nothing(api):
    scope = {"OpenStack-System-Scope": "all"}
    assert api.server.http("GET", "/accelerator/v2/devices", token="admin", headers=scope).status == 403


def test_another_project_sees_and_changes_nothing(api):
    (uuid,), other = api.create(role="member"), {"role": "member", "project": "two"}
    assert api("GET", ARQS, **other).body == {"arqs": []}
    assert [api(method, f"{ARQS}/{uuid}", **other).status for method in ("GET", "DELETE")] == [404, 404]
    assert api.bind([uuid], **other).status == 404
    assert api("DELETE", f"{ARQS}/{uuid}", role="member").status == 204


def test_what_nova_bound_only_nova_releases(api):
    (uuid,), instance = api.create(role="member"), str(uuid4())
    api.bind([uuid], instance=instance, role="member", service=True)
    for role in ("member", "admin"):
        for each in (
            ("PATCH", ARQS, {uuid: UNBIND}),
            ("DELETE", f"{ARQS}/{uuid}"),
            ("DELETE", f"{ARQS}?instance={instance}"),
        ):
            reply = api(*each, role=role)
            assert reply.status == 403 and "requires a service token" in reply.body["error_message"]
    assert api("DELETE", f"{ARQS}?instance={instance}", role="member", project="two", service=True).status == 204
    assert api("GET", f"{ARQS}/{uuid}").status == 404


def test_a_policy_file_written_for_cyborg_applies(tmp_path):
    (tmp_path / "policy.yaml").write_text('"cyborg:device:get_all": "rule:project_reader_api"')
    with PreloadedServer(tmp_path, "--auth", "headers", "--policy", tmp_path / "policy.yaml") as server:
        assert [Wire(server)("GET", path, role="reader").status for path in ("/devices", "/deployables")] == [200, 403]
