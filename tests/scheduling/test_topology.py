"""Links, from a host's kernel and NVML to the devices that a request gets."""

import os
import random
import re
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

import pytest

from splice.model.errors import Invalid, NoFit
from splice.model.profile import MARKER
from splice.sim.fleet import Fleet
from tests.harness import until
from tests.instances.guests import BARE
from tests.scheduling.layouts import card, check_against_every_set, write


def board(links=lambda number: ()):
    """GPUs 0 to 7, two to a switch and four to a node, and a NIC on the switch of 2 and 3, and that of 6 and 7."""

    def bridges(switch, port):
        return [f"0000:{switch}0:01.0", f"0000:{switch}1:00.0", f"0000:{switch}2:0{port}.0"]

    gpus = [card(at(n), n // 4, bridges(n // 2, n % 2), [at(peer) for peer in links(n)]) for n in range(8)]
    return gpus + [card(at(8 + n), n, bridges(2 * n + 1, 2), kind="nic") for n in range(2)]


def at(number):
    return f"0000:a{number}:00.0"


def bridged(number):
    return [number ^ 2]


def cube_mesh(number):
    return [number ^ each for each in (1, 2, 3, 4)]


@contextmanager
def hosts(server, folder, cards, names, selectors=""):
    before = len(server.admin.hosts())
    with Fleet(
        server.url, server.token, folder / names[0], write(folder / "host.toml", cards, selectors), names
    ) as fleet:
        until(lambda: server.all_free(before + len(names)))
        yield fleet


def ask(server, *groups, host=None):
    profile = server.admin.create_profile(f"p{len(server.admin.profiles())}", groups)
    request = server.admin.create_request(profile.name, host)
    return request.host, sorted(int(each.handle.address[6]) for each in request.bindings)


def gpus(count, affinity=None):
    return {"resources:PGPU": count} | ({"accel:affinity": affinity} if affinity else {})


@pytest.mark.parametrize("links", [lambda _: (), bridged, cube_mesh], ids=["pcie", "bridged", "cube mesh"])
def test_the_first_candidate_is_the_closest_set(server, tmp_path, links):
    with hosts(server, tmp_path, board(links), ["h"]):
        assert check_against_every_set(server, "h", board(links), random.Random(1), 24) > 80


def test_the_first_candidate_on_a_dgx2_is_the_closest_set(server, tmp_path):
    if not os.environ.get("SPLICE_CAPTURES"):
        pytest.skip("set SPLICE_CAPTURES to the folder of hardware captures")
    top, cards = ElementTree.parse(Path(os.environ["SPLICE_CAPTURES"]) / "hwloc-dgx2.xml").getroot(), []

    def walk(element, node, bridges):
        address, nodes = element.get("pci_busid"), element.get("nodeset")
        if re.match("0302", element.get("pci_type", "")):
            cards.append(card(address, node, bridges, ["nvswitch"] * 6))
        for child in element.findall("object"):
            walk(child, int(nodes, 16).bit_length() - 1 if nodes else node, bridges + [address] * bool(address))

    walk(top, 0, [])
    assert [each["numa_node"] for each in cards] == [0] * 8 + [1] * 8
    for number, gpu in enumerate(cards[::2]):  # the capture leaves out the NIC that each pair has
        cards.append(
            card(f"0001:0{number}:00.0", gpu["numa_node"], [*gpu["bridges"][:-1], f"0002:0{number}:00.0"], kind="nic")
        )
    with hosts(server, tmp_path, cards, ["dgx"]):
        assert check_against_every_set(server, "dgx", cards, random.Random(1), 60) > 500


def test_nvlink_wins_across_hosts_and_is_remembered_once_vfio_has_the_cards(server, tmp_path):
    with hosts(server, tmp_path, board(), ["pcie"]), hosts(server, tmp_path, board(bridged), ["linked"]) as fleet:
        assert fleet["linked"].function(at(0)).driver == "vfio-pci"
        fleet["linked"].stop()
        fleet["linked"].start()
        host, (one, other) = ask(server, gpus(2))
        assert (host, other) == ("linked", one ^ 2)


def test_an_operator_can_name_links_that_nvml_cannot_see(server, tmp_path):
    with hosts(server, tmp_path, board(), ["h"], f'[[device]]\naddress = "{at(1)}, {at(6)}"\nnvlink = "Bridge 1"\n'):
        assert ask(server, gpus(2, "nvlink")) == ("h", [1, 6])


def test_small_requests_leave_close_sets_whole(server, tmp_path):
    with hosts(server, tmp_path, board(), ["a", "b"]):
        taken = [ask(server, gpus(count)) for count in (1, 2, 1)]
        assert len({(host, number // 4) for host, numbers in taken for number in numbers}) == 1
        assert ask(server, gpus(4, "numa"))[0] == taken[0][0] != ask(server, gpus(8))[0]


def test_a_required_link_is_never_given_up(server, tmp_path):
    nic = {"resources:CUSTOM_NIC": 1}
    with hosts(server, tmp_path, board(bridged), ["h"]):
        for count, link in ((3, "nvlink"), (3, "switch"), (5, "numa")):
            with pytest.raises(NoFit, match="accel:affinity"):
                ask(server, gpus(count, link))
        labelled = [each | {"accel:affinity": f" Switch : {label}"} for label in "ab" for each in (gpus(2), nic)]
        assert ask(server, *labelled) == ("h", [2, 3, 6, 7, 8, 9])
        with pytest.raises(NoFit):
            ask(server, gpus(2, "nvlink"))
        with pytest.raises(Invalid, match="nvlink, switch or numa"):
            ask(server, gpus(2, "near"))


def test_novas_query_and_a_flavor_keep_to_a_profiles_required_link(server, gpus):
    profile = server.admin.create_profile("pair", [{"resources:PGPU": 1, "accel:affinity": "switch"}] * 2)
    marker = MARKER + profile.uuid.replace("-", "").upper()
    groups = [f"resourcesdevice_profile_{n}=PGPU:1&requireddevice_profile_{n}=OWNER_CYBORG,!{marker}" for n in (0, 1)]
    answer = server.http("GET", f"/placement/allocation_candidates?group_policy=none&{'&'.join(groups)}").body
    switches = {each.providers[0]: (each.host, each.switch) for each in server.admin.devices()}
    used = [{switches[uuid] for uuid in each["allocations"]} for each in answer["allocation_requests"]]
    assert len(used) == 16 and {len(each) for each in used} == {1}
    server.admin.create_profile("three", [{"resources:PGPU": 3, "accel:affinity": "switch"}])
    server.admin.create_flavor("three", 2, 2048, 0, {"accel:device_profile": "three"})
    with pytest.raises(NoFit, match="accel:affinity"):
        server.admin.create_instances("vm", "three", BARE)
