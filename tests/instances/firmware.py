"""Boots real firmware in the domains that Splice defines for H100s. `make test-firmware` runs it.

Each host device is replaced by QEMU's pci-testdev with a 128 GiB BAR, at the same guest address.
"""

import json
from itertools import pairwise
from xml.etree import ElementTree
from xml.etree.ElementTree import SubElement

import libvirt
import libvirt_qemu
import pytest

from tests.harness import until
from tests.instances.test_libvirt import UEFI, folder, site  # noqa: F401

BAR_BYTES = 2**37
QEMU = "{http://libvirt.org/schemas/domain/qemu/1.0}"


def build_stand_in(xml):
    root = ElementTree.fromstring(xml)
    for element in (*root.findall("uuid"), *root.findall("cputune"), *root.findall("numatune")):
        root.remove(element)  # this machine lacks the simulated host's CPUs and nodes
    root.find("name").text, devices = "stand-in", root.find("devices")
    root.find("vcpu").attrib.clear()
    aliases = {
        int(controller.get("index")): controller.find("alias").get("name")
        for controller in devices.iterfind("controller[@type='pci'][alias]")
    }
    command_line = SubElement(root, f"{QEMU}commandline")
    for hostdev in devices.findall("hostdev"):
        devices.remove(hostdev)
        bus = aliases[int(hostdev.find("address").get("bus"), 0)]
        for argument in (
            "-device",
            json.dumps({"driver": "pci-testdev", "membar": BAR_BYTES, "bus": bus, "addr": "0"}),
        ):
            SubElement(command_line, f"{QEMU}arg", value=argument)
    return ElementTree.tostring(root, "unicode")


def run_qmp(domain, command, **arguments):
    request = json.dumps({"execute": command, "arguments": arguments})
    return json.loads(libvirt_qemu.qemuMonitorCommand(domain, request, 0))["return"]


def list_functions(functions):
    for function in functions:
        yield function
        yield from list_functions(function.get("pci_bridge", {}).get("devices", ()))


def read_ranges(domain):
    """Return the address ranges of the mapped large BARs, and of the windows of Splice's empty ports."""
    functions = list(list_functions(function for bus in run_qmp(domain, "query-pci") for function in bus["devices"]))
    regions = [region for function in functions for region in function["regions"] if region["size"] == BAR_BYTES]
    windows = [
        function["pci_bridge"]["bus"]["prefetchable_range"]
        for function in functions
        if "-port-" in function["qdev_id"] and not function["pci_bridge"].get("devices")
    ]
    bars = [range(region["address"], region["address"] + BAR_BYTES) for region in regions if region["address"] > 0]
    return bars, [range(window["base"], window["limit"] + 1) for window in windows]


@pytest.mark.parametrize("firmware", ["", UEFI], ids=["seabios", "ovmf"])
@pytest.mark.parametrize(
    ("gpu_count", "node_count", "spare_port_count"), [(8, 2, 12), (4, 1, 4), (1, 1, 4)], ids=["eight", "four", "one"]
)
def test_firmware_maps_every_bar_and_leaves_windows_for_more(
    server, folder, firmware, gpu_count, node_count, spare_port_count  # noqa: F811
):  # fmt: skip
    ports = "".join(f"<controller type='pci' index='{index}' model='pcie-root-port'/>" for index in range(1, 15))
    xml = f"""<domain type='qemu'><os><type machine='q35'>hvm</type>{firmware}</os><features><acpi/></features>
        <devices><controller type='pci' index='0' model='pcie-root'/>{ports}</devices></domain>"""  # as virt-manager
    with site(server, folder, "gpu", 1) as (_, hypervisors, guests):
        guests.flavor("gpus", 2, 512, resources__PGPU=gpu_count, hw__numa_nodes=node_count)
        guests.create("vm", "gpus", xml)
        connection = libvirt.open(f"qemu+unix:///session?socket={folder}/gpu-1/libvirt/libvirt-sock")
        domain = connection.createXML(build_stand_in(hypervisors["gpu-1"].find("vm").config))
        until(lambda: len(read_ranges(domain)[0]) == gpu_count, timeout=600, pause=0.5)
        bars, windows = read_ranges(domain)
        cpu_path = run_qmp(domain, "query-cpus-fast")[0]["qom-path"]
        address_bits = run_qmp(domain, "qom-get", path=cpu_path, property="phys-bits")
    assert [len(window) > BAR_BYTES for window in windows] == [True] * spare_port_count
    ranges = sorted([*bars, *windows], key=lambda each: each.start)
    assert all(first.stop <= second.start for first, second in pairwise(ranges))
    assert ranges[0].start >= 2**32 and ranges[-1].stop <= 2**address_bits
