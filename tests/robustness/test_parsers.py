"""Each parser reads every spelling of a value as that value, and refuses all else with a reason."""

import json
import os
from contextlib import suppress
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splice import cpus, hostdev
from splice.agent.config import pci_address, pci_id
from splice.api.placement import queries
from splice.cli.profiles import parse_groups
from splice.cli.quotas import parse_limit
from splice.instances import ports, specs
from splice.instances.records import Flavor
from splice.model import profile, vgpu
from splice.model.bitstream import read_header
from splice.model.errors import Invalid
from splice.model.request import Group
from splice.model.settings import parse_settings
from splice.protocol import Handle
from splice.server.config import Config
from splice.sim import fpga

seeded = settings(max_examples=1000 if os.environ.get("SPOIL") else 30, derandomize=True, deadline=None)
PIECES = [*"0179af,:.-^!=_ \n\t[]{}\"'²٣\0", "0x", "in:", "9" * 5000, "resources", "trait", "CUSTOM_A", "PGPU", "A40"]
scraps = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)
symbols = st.text("AB_1", min_size=1, max_size=3).map("CUSTOM_".__add__)
addresses = st.tuples(st.integers(0, 2**32 - 1), st.integers(0, 255), st.integers(0, 31), st.integers(0, 7))
amounts = st.dictionaries(symbols, st.integers(1, 60), min_size=1, max_size=4)
NEWEST = SimpleNamespace(version=39)
PARSERS = {
    "cpus": (cpus.parse, ValueError),
    "address": (pci_address, ValueError),
    "id": (pci_id, ValueError),
    "mac": (ports._mac, Invalid),
    "vgpu": (lambda text: (vgpu.parse(vgpu.class_of(text)), vgpu.spelling_hint(text)), ()),
    "groups": (lambda text: profile.clean_groups(parse_groups(text), ["PGPU"], []), Invalid),
    "spec key": (lambda text: specs.clean({text: "1"}, ["PGPU"], []), Invalid),
    "spec value": (lambda text: specs.clean({"hw:mem_page_size": text, "hw:numa_cpus.0": text}, [], []), Invalid),
    "limit": (lambda text: parse_limit("PGPU", text), Invalid),
    "bitstream": (
        lambda text: [read_header(fpga.gbs("a" * 32, "f")[:n] + text.encode(), 9999) for n in (20, 60)],
        Invalid,
    ),
    "settings": (lambda text: parse_settings(f"workers = {text}".encode(), Config, "file"), Invalid),
    **{
        key: (lambda text, key=key: queries.group(NEWEST, {key: [text]}, ""), Invalid)
        for key in ("resources", "required", "member_of", "in_tree")
    },
}


@seeded
@given(st.lists(scraps, min_size=3, max_size=3))
def test_any_text_is_read_or_refused(texts):
    for text in [*texts, *PIECES]:
        for parse, refusal in PARSERS.values():
            with suppress(refusal):
                parse(text)


@seeded
@given(st.frozensets(st.integers(0, 40)), st.frozensets(st.integers(0, 40)))
def test_cpu_sets(included, excluded):
    assert cpus.parse(cpus.spell(included)) == included
    text = " , ".join([*(f"^{each}" for each in excluded), cpus.spell(included)])
    assert cpus.parse(text) == included - excluded


@seeded
@given(addresses, st.booleans())
def test_pci_addresses_as_each_tool_prints_them_and_through_xml(parts, with_mac):
    kernel = "{:04x}:{:02x}:{:02x}.{:x}".format(*parts)
    forms = ["{:08X}:{:02X}:{:02X}.{:X}", "pci_{:04x}_{:02x}_{:02x}_{:x}", "0x{:x}:0x{:x}:0x{:x}.0x{:x}"]
    assert {pci_address(form.format(*parts)) for form in forms} == {kernel}
    (element,) = hostdev.elements(Handle("PCI", kernel), "02:00:00:00:00:01" if with_mac else None)
    assert list(hostdev.parts(ElementTree.fromstring(ElementTree.tostring(element)))) == [kernel]


@seeded
@given(st.binary(min_size=6, max_size=6), st.sampled_from([":", "-", " "]))
def test_mac_addresses(mac, between):
    for text in (mac.hex(between), mac.hex(".", 2).upper(), mac.hex()):
        if mac[0] & 1 or not any(mac):
            with pytest.raises(Invalid, match="unicast"):
                ports._mac(text)
        else:
            assert ports._mac(text) == mac.hex(":")


@seeded
@given(st.sampled_from(["A40", "H100XM", "RTX6000P"]), st.integers(0, 7), st.integers(0, 999), st.sampled_from("ABCQ"))
def test_vgpu_names(board, slices, gigabytes, series):
    name = f"{board}{f'-{slices}' * bool(slices)}-{gigabytes}{series}"
    (found,) = {vgpu.class_of(each) for each in (name, f"NVIDIA {name}", f" grid {name.lower()}", vgpu.class_of(name))}
    assert vgpu.parse(found) == (board, slices, gigabytes, series)


@seeded
@given(amounts, st.dictionaries(symbols, st.sampled_from(["required", "forbidden", "preferred"]), max_size=3))
def test_profile_groups_as_typed_and_as_json(resources, traits):
    group = {f"resources:{name}": str(n) for name, n in resources.items()} | {
        f"trait:{t}": v for t, v in traits.items()
    }
    loose = " , ".join(f"{key.replace(':', ' : ')} = {value}" for key, value in group.items())
    for text in (",".join(map("=".join, group.items())), loose, json.dumps(group), json.dumps([group])):
        assert profile.clean_groups(parse_groups(text), [], []) == (group,)


@seeded
@given(
    amounts, st.lists(st.frozensets(symbols, min_size=1, max_size=3), max_size=3), st.frozensets(symbols), st.uuids()
)
def test_placement_groups(resources, required, forbidden, uuid):
    query = {
        "resources_a": [",".join(f"{name}:{n}" for name, n in resources.items())],
        "required_a": [*(f"in:{','.join(each)}" for each in required), *(f"!{each}" for each in forbidden)],
        "member_of_a": [f"in:{uuid},{uuid}", f"!{uuid}"],
    }
    one = frozenset([str(uuid)])
    assert queries.group(NEWEST, query, "_a") == Group("_a", resources, tuple(required), forbidden, (one,), one)


small = st.integers(1, 4)
SPECS = {
    "hw:numa_nodes": small,
    "hw:cpu_sockets": small,
    "hw:cpu_threads": small,
    "hw:cpu_policy": st.sampled_from(["shared", "dedicated", "mixed"]),
    "hw:cpu_dedicated_mask": st.sampled_from(["0", "^0", "1-3", "9"]),
    "hw:mem_page_size": st.sampled_from(["large", "2MB", "1GB"]),
    "resources:PCPU": small,
}


@seeded
@given(st.sampled_from([4, 6, 8]), st.lists(st.sampled_from(list(SPECS)), max_size=3), st.data())
def test_extra_specs_that_are_accepted_deal_out_each_cpu_and_all_memory(vcpus, keys, data):
    cleaned = specs.clean({key: data.draw(SPECS[key]) for key in keys}, ["PCPU"], [])
    flavor = Flavor(name="f", vcpus=vcpus, ram=6144, disk=0, properties=cleaned)
    with suppress(Invalid):
        cells = specs.cells(flavor)
        sockets, cores, threads = specs.topology(flavor, cells)
        assert sockets * cores * threads == vcpus
        if cells:
            assert sorted(cpu for cell in cells for cpu in cell.cpus) == list(range(vcpus))
            assert sum(cell.memory_mb for cell in cells) == 6144
            assert all(set(cell.dedicated) <= set(cell.cpus) for cell in cells)
