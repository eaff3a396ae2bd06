"""Claims in Placement and bindings in the Accelerator API, which end in either order."""

from uuid import uuid4

import pytest

from tests.harness import until

ARQS = "/accelerator/v2/accelerator_requests"


@pytest.fixture
def gpu(server, gpus):
    return server.admin.devices("gpu-1")[0]


def new_arq(server, token=None):
    return server.http("POST", ARQS, {"device_profile_name": "one"}, token).body["arqs"][0]["uuid"]


def bind(server, arq, provider, instance, host="gpu-1", token=None):
    fields = {"hostname": host, "device_rp_uuid": provider, "instance_uuid": instance}
    return server.http(
        "PATCH", ARQS, {arq: [{"op": "add", "path": f"/{k}", "value": v} for k, v in fields.items()]}, token
    )


def claim(server, consumer, provider):
    body = {"allocations": {provider: {"resources": {"PGPU": 1}}}, "consumer_generation": None}
    body |= {"project_id": "p", "user_id": "u", "consumer_type": "INSTANCE"}
    return server.http("PUT", f"/placement/allocations/{consumer}", body).status


def counts(server, provider):
    path = f"/placement/resource_providers/{provider}"
    inventory = server.http("GET", f"{path}/inventories/PGPU").body
    return {"reserved": inventory["reserved"], "used": server.http("GET", f"{path}/usages").body["usages"]["PGPU"]}


@pytest.mark.parametrize("claim_ends_first", [True, False])
def test_a_unit_is_free_only_when_claim_and_binding_have_both_ended(server, gpu, claim_ends_first):
    provider, instance, arq = gpu.providers[0], str(uuid4()), new_arq(server)
    assert claim(server, instance, provider) == 204
    assert bind(server, new_arq(server), provider, str(uuid4())).status == 409
    assert bind(server, arq, provider, instance).status == 202
    assert counts(server, provider) == {"reserved": 0, "used": 1}
    first, last = [f"/placement/allocations/{instance}", f"{ARQS}/{arq}"][:: 1 if claim_ends_first else -1]
    assert server.http("DELETE", first).status == 204
    until(lambda: all(unit.state != "cleaning" for unit in server.admin.device(gpu.uuid).units))
    assert counts(server, provider) == {"reserved": int(claim_ends_first), "used": int(not claim_ends_first)}
    assert claim(server, uuid4(), provider) == 409
    assert server.http("DELETE", last).status == 204
    until(lambda: server.all_free(2))


def test_a_bind_to_a_unit_being_cleaned_waits_for_it(server, gpus, gpu):
    first, second = new_arq(server), new_arq(server)
    bind(server, first, gpu.providers[0], str(uuid4()))
    gpus["gpu-1"].hold(gpu.address)
    gpus["gpu-1"].write(gpu.address, "secret")
    server.http("DELETE", f"{ARQS}/{first}")
    assert bind(server, second, gpu.providers[0], str(uuid4())).status == 202
    assert server.http("GET", f"{ARQS}/{second}").body["state"] == "BindStarted"
    gpus["gpu-1"].let_go()
    until(lambda: server.http("GET", f"{ARQS}/{second}").body["state"] == "Bound")
    assert gpus["gpu-1"].read(gpu.address) == ""


def test_a_bad_bind_names_the_field_and_changes_nothing(server, gpu):
    arq, instance = new_arq(server), str(uuid4())
    nic = next(device for device in server.admin.devices("gpu-1") if device.kind == "nic")
    for reply, words in (
        (bind(server, arq, str(uuid4()), instance), "device_rp_uuid: no device"),
        (bind(server, arq, gpu.providers[0], instance, "gpu-2"), "is on gpu-1, not on gpu-2"),
        (bind(server, arq, gpu.providers[0], "nonsense"), "instance_uuid"),
        (bind(server, arq, nic.providers[0], instance), "needs a device with PGPU"),
    ):
        assert reply.status == 400 and words in reply.body["error_message"]
    assert server.http("GET", f"{ARQS}/{arq}").body["state"] == "Initial"
    assert server.all_free(2)


def test_a_member_cannot_bind_under_another_projects_claim(server, gpu):
    token, instance = server.admin.create_token("mallory").secret, str(uuid4())
    claim(server, instance, gpu.providers[0])
    assert bind(server, new_arq(server, token), gpu.providers[0], instance, token=token).status == 403


def test_derived_inventory_and_reported_traits_cannot_be_overwritten(server, gpu):
    path = f"/placement/resource_providers/{gpu.providers[0]}"
    before = server.http("GET", f"{path}/inventories").body
    assert server.http("PUT", f"{path}/inventories", before).body == before
    assert server.http("PUT", f"{path}/inventories", before | {"inventories": {"PGPU": {"total": 2}}}).status == 409
    assert server.http("DELETE", f"{path}/traits").status == 204
    assert server.admin.device(gpu.uuid) == gpu
