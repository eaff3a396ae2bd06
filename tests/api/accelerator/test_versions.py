import pytest

from tests.openstack.cloud import ARQS


@pytest.mark.parametrize(
    ("asked", "agreed"),
    [("", "2.0"), ("accelerator 2.2", "2.2"), ("2.1", "2.1"), ("accelerator latest", "2.3"), ("compute 2.82", "2.0")],
)
def test_both_spellings_of_the_version_header_are_understood(api, asked, agreed):
    headers = api("GET", "/devices", version=asked).headers
    assert headers["OpenStack-API-Version"] == f"accelerator {agreed}"
    assert (headers["OpenStack-API-Minimum-Version"], headers["OpenStack-API-Maximum-Version"]) == ("2.0", "2.3")


@pytest.mark.parametrize("asked", ["accelerator 2.4", "1.0", "accelerator two"])
def test_an_unknown_version_is_refused_with_the_range(api, asked):
    reply = api("GET", "/devices", version=asked)
    assert reply.status == 406 and "2.0 to 2.3" in reply.body["error_message"]


def test_discovery_needs_no_token_and_its_link_leads_somewhere(api):
    (version,) = api.server.http("GET", "/accelerator", token="").body["versions"]
    assert version["links"][0]["href"] == f"{api.server.url}/accelerator/v2"
    assert api.server.http("GET", "/accelerator/v2", token="").body["max_version"] == "2.3"


def test_2_1_lets_an_admin_name_the_project_of_a_bind(api):
    arqs, project = api.create(), [{"op": "add", "path": "/project_id", "value": "other"}]
    assert api.bind(arqs, more=project, version="2.0").status == 406
    assert api.bind(arqs, more=project, version="2.1", role="member").status == 403
    assert api.bind(arqs, more=project, version="2.1").status == 202
    assert [arq["uuid"] for arq in api("GET", ARQS, role="reader", project="other").body["arqs"]] == arqs


def test_2_2_gets_a_profile_by_name(api):
    assert [api("GET", "/device_profiles/one", version=each).status for each in ("2.1", "2.2")] == [406, 200]


def test_2_3_shows_whether_a_device_is_enabled(api):
    (device,) = api("GET", "/devices?hostname=cn2", version="2.2").body["devices"]
    assert "status" not in device
    for action, status, free in (("disable", "maintaining", 0), ("enable", "enabled", 16)):
        assert api("POST", f"/devices/{device['uuid']}/{action}").status == 204
        assert api("GET", f"/devices/{device['uuid']}").body["status"] == status
        assert api.server.admin.device(device["uuid"]).free == {"FPGA": free}
