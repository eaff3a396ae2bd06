"""NVIDIA's rule for several vGPUs in one guest: at a profile's creation, in the solver, in a claim and in a bind."""

import uuid

import pytest

from splice.model import vgpu
from splice.model.errors import Invalid, NoFit
from splice.model.provider import AS_MDEV, OWNER
from splice.sim.boards import TYPES
from splice.sim.fleet import Fleet
from splice.sim.vgpu import would_start
from tests.harness import until
from tests.instances.guests import Guests
from tests.preloaded import PreloadedServer
from tests.vgpu.cards import Site, card, handles

WHOLE, SERIES, MATCH = "only whole GPUs", "series combine", "must match"
TABLE = [
    ("M60-8Q M60-8Q", None),
    ("M60-4Q M60-4Q", WHOLE),
    ("M60-8Q M60-4Q", WHOLE),
    ("M60-8A M60-8A", SERIES),
    ("M60-2B M60-2B", SERIES),
    ("P40-24Q P40-24Q", None),
    ("P40-24C P40-24C", None),
    ("P40-12Q P40-12Q", WHOLE),
    ("P40-24C P40-12C", WHOLE),
    ("P40-24Q P40-24C", MATCH),
    ("P40-24A P40-24A", SERIES),
    ("P40-2B P40-2B", SERIES),
    ("V100-16Q V100-16Q", None),
    ("V100-4Q V100-4Q", None),
    ("V100-16C V100-4C", None),
    ("V100-4Q V100-4C", MATCH),
    ("V100-16A V100-16A", SERIES),
    ("V100-2B V100-2B", SERIES),
    ("A40-48C A40-16C", None),
    ("A30-8C A16-8C", MATCH),
    ("H100XM-4-40C H100XM-2-20C", None),
    ("H100XM-1-10C H100XM-40C", None),
    ("V100-1Q " * 16, None),
    ("V100-1Q " * 17, "at most 16"),
]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """One host with every board of the table."""
    folder = tmp_path_factory.mktemp("boards")
    cards = [card(board) for board in ("M60", "P40", "V100") * 2]
    cards += [card(board, vfs=2) for board in ("A40", "A40", "A30", "A16", "H100XM")] + [card("H100XM", "mig", 2)]
    (folder / "all.toml").write_text("".join(each.replace("BUS", f"{0x41 + n:x}") for n, each in enumerate(cards)))
    with PreloadedServer(folder) as server, Fleet(server.url, server.token, folder, folder / "all.toml") as fleet:
        until(lambda: server.all_free(1))
        site = Site(server.url, server.token, *fleet)
        site.server = server
        yield site


def providers_for(site, names):
    """A GPU for each, in turn among those that have the type."""
    having = {name: [d.providers[0] for d in site.devices() if vgpu.class_of(name) in d.free] for name in set(names)}
    return [having[name][number % len(having[name])] for number, name in enumerate(names)]


@pytest.mark.parametrize(("names", "broken"), TABLE)
def test_every_part_agrees_with_the_table(site, names, broken):
    names, http, consumer = names.split(), site.server.http, uuid.uuid4()
    classes = [vgpu.class_of(name) for name in names]
    by_name = {kind.name.split()[1]: kind for kind in TYPES.values()}
    assert would_start([by_name[name] for name in names]) == (not broken)

    before_any_host = vgpu.never_legal({name: classes.count(name) for name in classes}, {})
    assert broken in before_any_host if broken else before_any_host is None

    query = "&".join(f"resources{number}={name}:1" for number, name in enumerate(classes, 1))
    offered = http("GET", f"/placement/allocation_candidates?{query}&group_policy=none&limit=5").body
    assert bool(offered["allocation_requests"]) == (not broken)

    allocations = {}
    for provider, name in zip(providers_for(site, names), classes, strict=True):
        amounts = allocations.setdefault(provider, {"resources": {}})["resources"]
        amounts[name] = amounts.get(name, 0) + 1
    body = {"allocations": allocations, "consumer_generation": None, "consumer_type": "INSTANCE"}
    reply = http("PUT", f"/placement/allocations/{consumer}", body | {"project_id": "p", "user_id": "u"})
    http("DELETE", f"/placement/allocations/{consumer}")
    if broken:
        assert reply.status == 409 and broken in reply.body["errors"][0]["detail"]
        with pytest.raises(Invalid, match=broken):
            site.profile(*names)
    else:
        assert reply.status == 204
        site.host.hold(*handles(request := site.take(*names)))
        site.host.let_go()
        site.release(request)


def test_maxwell_combines_no_c_series_and_the_driver_overrules_the_table():
    assert vgpu.company("CUSTOM_VGPU_M60_8C", vgpu.MAXWELL, True).most == 1
    assert vgpu.company("CUSTOM_VGPU_P40_8C", vgpu.PASCAL, False, fractions=True, most=4).most == 4
    assert vgpu.company("CUSTOM_VGPU_V100_8C", vgpu.VOLTA, False, fractions=False, most=16).most == 1
    loners = {
        name: [vgpu.company(name, 7, False, mixes=False)] for name in ("CUSTOM_VGPU_A40_8C", "CUSTOM_VGPU_A40_4C")
    }
    assert MATCH in vgpu.never_legal(dict.fromkeys(loners, 1), loners)


def bind(server, name, hostname, provider, instance, service=None):
    path = "/accelerator/v2/accelerator_requests"
    headers = {"X-Service-Token": service} if service else {}
    arq = server.http("POST", path, {"device_profile_name": name}, headers=headers).body["arqs"][0]["uuid"]
    values = {"hostname": hostname, "device_rp_uuid": provider, "instance_uuid": instance}
    return server.http(
        "PATCH", path, {arq: [{"op": "add", "path": f"/{k}", "value": v} for k, v in values.items()]}, headers=headers
    )


def test_a_second_bind_cannot_make_an_illegal_set(site):
    names, instance = ["A30-8C", "A16-8C"], str(uuid.uuid4())
    first, second = (
        bind(site.server, site.profile(name).name, site.host.name, provider, instance)
        for name, provider in zip(names, providers_for(site, names), strict=True)
    )
    site.server.http("DELETE", f"/accelerator/v2/accelerator_requests?instance={instance}")
    assert (first.status, second.status) == (202, 409) and MATCH in str(second.body)
    until(lambda: all(device.state == "free" for device in site.devices()))


def test_a_bound_vgpu_counts_for_its_guest_after_its_allocation_has_moved(site):
    names, instance, http = ["A30-8C", "A16-8C"], str(uuid.uuid4()), site.server.http
    providers, migration = providers_for(site, names), str(uuid.uuid4())
    bind(site.server, site.profile(names[0]).name, site.host.name, providers[0], instance)
    held = http("GET", f"/placement/allocations/{instance}").body
    moved = held | {"consumer_generation": None, "consumer_type": "MIGRATION"}
    emptied = held | {"allocations": {}, "consumer_type": "INSTANCE"}
    assert http("POST", "/placement/allocations", {instance: emptied, migration: moved}).status == 204
    second = bind(site.server, site.profile(names[1]).name, site.host.name, providers[1], instance)
    http("DELETE", f"/accelerator/v2/accelerator_requests?instance={instance}")
    http("DELETE", f"/placement/allocations/{migration}")
    assert second.status == 409 and MATCH in str(second.body)
    until(lambda: all(device.state == "free" for device in site.devices()))


def test_a_standalone_guest_is_resized_to_another_series_on_its_own_host(host):
    site = host("vgpu")
    until(lambda: next(each for each in site.admin.hosts() if each.name == site.host.name).room)
    guests = Guests(site.admin)
    for name in ("A40-4C", "A40-4Q"):
        site.admin.create_flavor(name, 2, 2048, 0, {f"resources1:{name}": 1})
    guests.create("resized", "A40-4C", host=site.host.name, start=True)
    guests.act("resized", "resize", flavor="A40-4Q", host=site.host.name)
    guests.act("resized", "confirm")
    until(lambda: [where[1] for where in site.vgpus().values()] == ["NVIDIA A40-4Q"])
    guests.delete("resized")


def test_plain_vgpus_come_from_gpus_whose_default_types_combine(host):
    site = host(card("A30", vfs=1), card("A16", vfs=1), card("A30", vfs=1))
    with pytest.raises(NoFit, match=MATCH):
        site.ask("VGPU", "VGPU", "VGPU")
    site.host.hold(*handles(site.take("VGPU", "VGPU")))
    assert {where[1] for where in site.vgpus().values()} == {"NVIDIA A30-4C"}


def test_nova_is_offered_only_what_it_would_attach(server, tmp_path):
    root = server.http("POST", "/placement/resource_providers", {"name": "cn"}).body["uuid"]
    (tmp_path / "cn.toml").write_text(
        card("A40", vfs=2).replace("BUS", "41") + card("A40", vfs=2, vendor_vfio=True).replace("BUS", "42")
    )
    query = f"/placement/allocation_candidates?resources1=CUSTOM_VGPU_A40_8C:1&required1={OWNER}"
    nova = server.admin.create_token("nova", roles=["service", "admin"]).secret

    def offered():
        return [next(iter(each["allocations"])) for each in server.http("GET", query).body["allocation_requests"]]

    with Fleet(server.url, server.token, tmp_path / "hosts", tmp_path / "cn.toml", ["cn"]) as fleet:
        site = Site(server.url, server.token, *fleet)
        mdevs, vfio = site.devices()
        profile = site.profile("A40-8C")
        assert AS_MDEV in mdevs.traits and offered() == [] and len(profile.warnings) == 2
        assert "older than 34" in str(
            bind(server, profile.name, "cn", mdevs.providers[0], str(uuid.uuid4()), nova).body
        )
        generation = server.http("GET", f"/placement/resource_providers/{root}").body["generation"]
        body = {"traits": ["OWNER_NOVA"], "resource_provider_generation": generation}
        server.http("PUT", f"/placement/resource_providers/{root}/traits", body)
        assert offered() == [*mdevs.providers]
        assert bind(server, profile.name, "cn", mdevs.providers[0], str(uuid.uuid4()), nova).status == 202
        assert "keep its driver" in str(
            bind(server, profile.name, "cn", vfio.providers[0], str(uuid.uuid4()), nova).body
        )
