from uuid import uuid4

import pytest

from tests.openstack.cloud import ARQS, FAKE, UNBIND, binding

PROFILES = "/device_profiles"


@pytest.mark.parametrize("wrap", [lambda each: each, lambda each: [each]], ids=["bare", "in_a_list"])
def test_a_profile_may_have_standard_and_preferred_traits(api, wrap):
    group = {"resources: FPGA": 1, "trait:OWNER_CYBORG": "required", "trait:CUSTOM_FAKE_DEVICE": "preferred"}
    reply = api("POST", PROFILES, wrap({"name": "kind", "groups": [group]}))
    assert reply.status == 201 and "warnings" not in reply.body
    assert reply.body["groups"][0]["resources:FPGA"] == "1"
    assert api("DELETE", f"{PROFILES}/{reply.body['uuid']}").status == 204


def test_a_name_that_no_device_has_is_accepted_with_a_warning(api):
    group = {"resources:CUSTOM_NONE": "1", "trait:CUSTOM_FAKE_DEVISE": "required"}
    reply = api("POST", PROFILES, [{"name": "typo", "groups": [group]}])
    assert reply.status == 201 and "CUSTOM_NONE" in reply.body["warnings"][0]
    assert "Did you mean CUSTOM_FAKE_DEVICE" in reply.headers["Warning"]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"name": ""}, "name"),
        ({"name": "n" * 256}, "name"),
        ({"groups": []}, "groups"),
        ({"groups": [{"resources:FPGAS": "1"}]}, "resources:FPGAS"),
        ({"groups": [{"resources:FPGA": "x"}]}, "resources:FPGA"),
        ({"groups": [FAKE | {"trait:CUSTOM_A": "maybe"}]}, "trait:CUSTOM_A"),
    ],
)
def test_a_bad_profile_is_refused_with_the_field(api, change, named):
    reply = api("POST", PROFILES, [{"name": "bad", "groups": [FAKE]} | change])
    assert reply.status == 400 and named in reply.body["error_message"]


def test_a_profile_in_use_cannot_be_deleted(api):
    api("POST", PROFILES, [{"name": "busy", "groups": [FAKE | {"resources:FPGA": "2"}, FAKE]}])
    arqs = api.create("busy")
    assert [api.arq(uuid)["device_profile_group_id"] for uuid in arqs] == [0, 0, 1]
    assert api("DELETE", f"{PROFILES}/busy").status == 409
    assert api("DELETE", f"{ARQS}?arqs={','.join(arqs)}").status == 204
    assert api("DELETE", f"{PROFILES}?value=busy").status == 204


def test_a_bind_is_listed_at_once_and_an_unbind_clears_it(api):
    (uuid,), instance = api.create(), str(uuid4())
    assert api.bind([uuid], instance=instance).status == 202
    (arq,) = api("GET", f"{ARQS}?instance={instance}&bind_state=resolved").body["arqs"]
    assert (arq["state"], arq["attach_handle_type"], arq["attach_handle_info"]["bus"]) == ("Bound", "TEST_PCI", "0c")
    assert api("PATCH", f"{ARQS}/{uuid}", {uuid: UNBIND}).status == 202
    assert [api.arq(uuid)[key] for key in ("state", "instance_uuid", "attach_handle_info")] == ["Unbound", None, {}]


def test_a_bind_that_fails_in_part_holds_nothing_and_can_be_deleted(api):
    good, bad, instance = *api.create(), *api.create(), str(uuid4())
    patch = {good: binding("cn1", api.provider("cn1"), instance), bad: binding("cn1", str(uuid4()), instance)}
    assert api("PATCH", ARQS, patch, service=True).status == 400
    assert [api.arq(uuid)["state"] for uuid in (good, bad)] == ["Initial", "Initial"]
    assert api("DELETE", f"{ARQS}?arqs={good},{uuid4()},{bad}", service=True).status == 404
    assert api("GET", ARQS).body == {"arqs": []}


def test_novas_bind_on_another_host_replaces_the_earlier_set(api):
    first, second, instance = api.create(), api.create(), str(uuid4())
    for arqs, host in ((first, "cn1"), (second, "cn2")):
        assert api.bind(arqs, host, instance, service=True).status == 202
    assert [arq["uuid"] for arq in api("GET", f"{ARQS}?instance={instance}").body["arqs"]] == second


def test_an_operators_attribute_comes_and_goes_and_a_reported_one_stays(api):
    number = api("GET", "/deployables").body["deployables"][0]["id"]
    own = api("POST", "/attributes", {"deployable_id": number, "key": "rack", "value": "r\xe9"}).body
    listed = api("GET", f"/attributes?deployable_id={number}").body["attributes"]
    assert [each["value"] for each in listed] == ["FPGA", "CUSTOM_FAKE_DEVICE", "r\xe9"]
    assert [api("DELETE", f"/attributes/{each['uuid']}").status for each in (listed[0], own)] == [409, 204]
