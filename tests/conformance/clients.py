"""The unmodified OpenStack clients, with a token and an endpoint. Run with `make test-conformance`."""

import json
import shlex
from uuid import uuid4

import pytest

from tests.conformance.peers import BIN, ENVIRONMENT, run
from tests.harness import until

SDK = """
import sys, openstack
auth = {"endpoint": sys.argv[1], "token": sys.argv[2]}
placement = openstack.connect(auth_type="admin_token", auth=auth).placement
placement.create_resource_class(name="CUSTOM_SDK")
placement.create_trait("CUSTOM_SDK")
provider = placement.create_resource_provider(name="sdk")
placement.create_resource_provider_inventory(provider, "CUSTOM_SDK", total=4, resource_provider_generation=0)
provider = placement.get_resource_provider(provider.id)
placement.set_resource_provider_aggregates(provider, provider.id)
traits = placement.get_resource_provider_trait(provider)
placement.set_resource_provider_trait(traits, traits=["CUSTOM_SDK"], resource_provider_generation=2)
print([each.total for each in placement.resource_provider_inventories(provider)])
print([each.name for each in placement.resource_providers(required="CUSTOM_SDK", member_of=provider.id)])
placement.delete_resource_provider(provider)
print(list(placement.resource_providers()))
"""


def client(server, path, *options):
    def openstack(command, fails=False):
        reads = not fails and " delete " not in command and not command.startswith(("trait create", "resource class"))
        auth = ["--os-auth-type=admin_token", f"--os-endpoint={server.url}{path}", f"--os-token={server.token}"]
        result = run("openstack", *auth, *options, *shlex.split(command), *["-f", "json"] * reads)
        assert bool(result.returncode) == fails, result.stderr
        return json.loads(result.stdout) if reads else result.stderr

    return openstack


@pytest.mark.parametrize("commands", ["openstackclient", "cyborgclient"])
def test_openstack_accelerator_binds_a_device_that_placement_then_shows_as_used(server, gpus, commands, monkeypatch):
    """python-openstackclient 10.5 has these commands itself, and ignores python-cyborgclient's. Release 9 uses them."""
    if plugin := commands == "cyborgclient":
        monkeypatch.setitem(ENVIRONMENT, "PYTHONPATH", str(BIN.parent / "older"))
    openstack = client(server, "/accelerator/v2")
    assert sorted(each["type"] for each in openstack("accelerator device list")) == ["GPU"] * 16 + ["NIC"] * 4
    deployable = next(d for d in openstack("accelerator deployable list --long") if d["name"] == "gpu-1_0000:13:00.0")
    usages = f"/placement/resource_providers/{deployable['uuid']}/usages"
    assert "1 or more" in openstack("""accelerator device profile create p '[{"resources:PGPU": "0"}]'""", fails=True)
    profile = openstack("""accelerator device profile create p '[{"resources:PGPU": "1"}]'""")
    arq = openstack("accelerator arq create p")["uuid"]
    bind = f"accelerator arq bind {arq} HOST {uuid4()} {deployable['uuid']}" + " any-project" * plugin
    assert "not on gpu-2" in openstack(bind.replace("HOST", "gpu-2"), fails=True)
    bound = openstack(bind.replace("HOST", "gpu-1"))
    assert (bound["state"], bound["attach_handle_type"]) == ("Bound", "PCI")
    assert bound["attach_handle_info"] == {"domain": "0000", "bus": "13", "device": "00", "function": "0"}
    assert server.http("GET", usages).body["usages"] == {"PGPU": 1}
    assert openstack(f"accelerator arq unbind {arq}")["state"] == "Unbound"
    assert server.http("GET", usages).body["usages"] == {"PGPU": 0}
    openstack(f"accelerator arq delete {arq}")
    assert openstack("accelerator arq list") == []
    openstack(f"accelerator device profile delete {profile['uuid']}")
    until(lambda: server.all_free(2))


def test_osc_placement_works(server):
    openstack, consumer, aggregate = client(server, "/placement"), uuid4(), uuid4()
    root = openstack("resource provider create cn1")["uuid"]
    child = openstack(f"resource provider create cn1-gpu --parent-provider {root}")["uuid"]
    openstack("trait create CUSTOM_GOLD")
    openstack(f"resource provider inventory set {root} --resource VCPU=8 --resource VCPU:max_unit=4")
    openstack(f"resource provider inventory set {child} --resource PGPU=1")
    assert openstack(f"resource provider trait set {child} --trait CUSTOM_GOLD") == [{"name": "CUSTOM_GOLD"}]
    openstack(f"resource provider aggregate set {root} --aggregate {aggregate} --generation 1")
    query = (
        f"allocation candidate list --resource VCPU=2 --resource PGPU=1 --required CUSTOM_GOLD --member-of {aggregate}"
    )
    assert {row["resource provider"] for row in openstack(query)} == {root, child}
    openstack(
        f"resource provider allocation set {consumer} --allocation rp={root},VCPU=2 --allocation rp={child},PGPU=1 "
        "--project-id p --user-id u --consumer-type INSTANCE"
    )
    assert openstack(query) == []
    assert openstack(f"resource provider usage show {root}") == [{"resource_class": "VCPU", "usage": 2}]
    assert "has allocations" in openstack(f"resource provider delete {child}", fails=True)
    openstack(f"resource provider allocation delete {consumer}")
    openstack(f"resource provider delete {child}")
    assert [each["name"] for each in openstack("resource provider list")] == ["cn1"]


def test_openstacksdk_works(server):
    result = run("python", "-c", SDK, f"{server.url}/placement", server.token)
    assert result.stdout.splitlines() == ["[4]", "['sdk']", "[]"], result.stderr
