"""From a running Cyborg and Placement to Splice, and back, under running guests."""

import json
from contextlib import contextmanager

import pytest

from splice.sim.fleet import Fleet
from tests.harness import until
from tests.openstack import stack
from tests.openstack.cloud import ARQS, CYBORG, FAKE, PLACEMENT, Cloud
from tests.openstack.deployment import EAGER, OPENRC, delete_servers, endpoints, given, keystone_server

DATABASES = ("--placement", f"{stack.DATABASE}/placement", "--cyborg", f"{stack.DATABASE}/cyborg")
AGGREGATE = "5f0c0c1e-0000-4000-8000-000000000001"


@pytest.fixture(scope="module")
def upstream():
    stack.empty_upstream()
    stack.use_upstream()
    cloud = Cloud()
    delete_servers(cloud)
    cloud.flavor("one", FAKE), cloud.flavor("three", FAKE | {"resources:FPGA": "2"}, FAKE)
    cloud.call("placement", "PUT", "/traits/CUSTOM_GOLD")
    assert cloud.set_part("cn1_FakeDevice", "traits", ["CUSTOM_FAKE_DEVICE", "CUSTOM_GOLD"]).status == 200
    assert cloud.set_part("cn1", "aggregates", [AGGREGATE]).status == 200
    cloud.call("accelerator", "POST", ARQS, {"device_profile_name": "one"}, user="demo")
    yield cloud
    stack.stop(*stack.CYBORGS)


@pytest.fixture
def guests(upstream):
    """The first one's unit is given back, so that the others do not simply hold the first units of their device."""
    early, *kept = (upstream.boot(flavor, user="admin", host="cn1") for flavor in ("one", "three", "one"))
    upstream.delete(early, user="admin")
    yield [*kept, upstream.boot("one")]
    delete_servers(Cloud())


def run_import(server, *options):
    server.environment |= OPENRC
    done = server.cli("import", "--json", *options)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Reading" in done.stderr and "100%" in done.stderr
    return json.loads(done.stdout)


def bindings(arqs):
    def address(arq):
        return [int(arq["attach_handle_info"].get(part, "0"), 16) for part in ("bus", "device", "function")]

    fields = ("state", "device_profile_name", "device_profile_group_id", "device_rp_uuid", "instance_uuid", "hostname")
    return {arq["uuid"]: [address(arq), arq["attach_handle_uuid"], *map(arq.get, fields)] for arq in arqs}


def everything(cloud):
    """What the two APIs show of all that an import must keep."""
    found = {"arqs": bindings(cloud.arqs())}
    for kind in ("device_profiles", "devices", "deployables", "attributes"):
        listed = cloud.call("accelerator", "GET", f"/{kind}")[kind]
        found[kind] = {each["uuid"]: [each.get(key) for key in ("name", "groups", "rp_uuid", "key")] for each in listed}
    for each in cloud.call("placement", "GET", "/resource_providers")["resource_providers"]:
        name, parts = each["name"], ("aggregates", "usages")
        totals = {kind: inventory["total"] for kind, inventory in cloud.part(name, "inventories").items()}
        traits = set(cloud.part(name, "traits")) - {"OWNER_CYBORG"}
        found[each["uuid"]] = [
            name,
            each["parent_provider_uuid"],
            totals,
            traits,
            *(cloud.part(name, p) for p in parts),
        ]
    for server in cloud.servers():
        consumer = cloud.call("placement", "GET", f"/allocations/{server['id']}")
        found[server["id"]] = consumer | {"allocations": cloud.allocations(server["id"])}
    return found


def generations(providers):
    return {each["uuid"]: each["generation"] for each in providers["resource_providers"]}


@contextmanager
def switched(server, folder):
    stack.stop(*stack.CYBORGS)
    stack.switch(*endpoints(server))
    with Fleet(server.url, server.token, folder, "fake", stack.HOSTS):
        yield Cloud()


def switch_back(deleted):
    """As the manual says."""
    stack.use_upstream()
    cloud = Cloud()
    for uuid in deleted:
        cloud.call("accelerator", "DELETE", f"{ARQS}?instance={uuid}", service=True)
    for device in cloud.call("accelerator", "GET", "/devices")["devices"]:
        cloud.call("accelerator", "POST", f"/devices/{device['uuid']}/enable")
    assert stack.nova_manage("placement", "audit", "--delete", check=False).returncode in (0, 4)
    return cloud


@pytest.mark.parametrize(
    "options",
    [pytest.param((), marks=pytest.mark.brief), ("--only", "accelerator")],
    ids=["in_place_of_both", "beside_placement"],
)
def test_guests_keep_running_through_the_switch_and_the_way_back(upstream, guests, tmp_path, options):
    before, listed = everything(upstream), upstream.call("placement", "GET", "/resource_providers")
    held = {uuid: bindings(given(upstream, uuid)) for uuid in guests}
    assert [len(each) for each in held.values()] == [3, 1, 1]
    with keystone_server(tmp_path, *options, tables=EAGER) as server:
        rehearsal = run_import(server, "--dry-run")
        assert server.admin.hosts() == server.admin.profiles() == []
        assert run_import(server, *(DATABASES if options else ())) == rehearsal
        assert run_import(server, *(() if options else DATABASES)) == rehearsal  # the other way finds the same
        assert (rehearsal["counts"]["arqs"], rehearsal["warnings"], rehearsal["differences"]) == (6, [], [])
        if not options:
            kept = server.http("GET", "/placement/resource_providers", token=upstream.token("admin")).body
            assert generations(kept) == generations(listed)
        assert {device.state for device in server.admin.devices()} <= {"used", "unavailable"}
        assert {sum(host.free.values()) for host in server.admin.hosts()} == {0}

        with switched(server, tmp_path / "hosts") as cloud:
            until(lambda: cloud.offered("cn1_FakeDevice") + cloud.offered("cn2_FakeDevice") == 32 - 5)
            assert everything(cloud) == before
            assert server.admin.audit() == []
            for uuid in guests:
                assert cloud.act(uuid, "reboot", {"type": "HARD"}, user="admin") == "ACTIVE"
                assert bindings(given(cloud, uuid)) == held[uuid]
            new = cloud.boot(
                cloud.flavor("rest", FAKE | {"resources:FPGA": str(cloud.offered("cn1_FakeDevice"))}),
                user="admin",
                host="cn1",
            )
            assert len({str(arq["attach_handle_info"]) for arq in cloud.arqs() if arq["hostname"] == "cn1"}) == 16
            cloud.delete(new, user="admin")
            cloud.delete(gone := guests.pop(), user="admin")
            late = cloud.boot("one")
            assert cloud.act(late, "shelve") == "SHELVED_OFFLOADED"

    cloud = switch_back([gone])
    assert cloud.act(late, "unshelve") == "ACTIVE"
    for uuid in guests:
        assert cloud.act(uuid, "reboot", {"type": "HARD"}, user="admin") == "ACTIVE"
        assert bindings(given(cloud, uuid)) == held[uuid]
    assert cloud.offered("cn1_FakeDevice") + cloud.offered("cn2_FakeDevice") == 32 - 5


def test_an_import_never_overwrites_and_says_what_is_wrong_with_its_source(upstream, tmp_path):
    with keystone_server(tmp_path) as server:
        cases = {
            "openrc": ({}, ()),
            "Only an admin": (OPENRC | {"OS_USERNAME": "demo", "OS_PROJECT_NAME": "demo"}, ()),
            "Cannot use Placement": (OPENRC | {"OS_PASSWORD": "wrong"}, ()),
            "Placement answered 406": (OPENRC, ("--placement", CYBORG)),
            "Cyborg answered 40": (OPENRC, ("--cyborg", PLACEMENT)),
            "Cannot read Cyborg's database": (OPENRC, ("--cyborg", DATABASES[1])),
            "already has other": (OPENRC, ()),
        }
        server.admin.create_profile("mine", [FAKE])
        environment = {name: value for name, value in server.environment.items() if not name.startswith("OS_")}
        for words, (login, options) in cases.items():
            server.environment = environment | login
            done = server.cli("import", *options)
            assert done.returncode and words in done.stderr and "Traceback" not in done.stderr, done.stderr
        assert [profile.name for profile in server.admin.profiles()] == ["mine"] and server.admin.hosts() == []
