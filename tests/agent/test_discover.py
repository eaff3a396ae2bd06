import json
import re
import tarfile
from collections import Counter
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from splice.agent import naming
from splice.agent.config import Config
from splice.cli.machine import app
from splice.model.errors import Invalid
from splice.model.settings import parse_settings


def discover(folder, *options):
    return CliRunner().invoke(app, ["discover", "--sysfs", str(folder), *options], catch_exceptions=False).stdout


def found(folder):
    answer = json.loads(discover(folder, "--json"))
    return {device["address"]: device for device in answer["devices"]}, answer


def facts(device, names):
    return [device[name] for name in names.split()]


def put(root, address, **files):
    folder = root / "bus/pci/devices" / address
    folder.mkdir(parents=True)
    for name, value in files.items():
        path = folder / name.rstrip("_")
        path.symlink_to(value) if value.startswith("../") else path.write_bytes(value.encode("latin-1") + b"\n")


@pytest.fixture
def tree(tmp_path):
    gpu = {"vendor": "0x10de", "device": "0x20b5", "class_": "0x030200"}
    links = {f"virtfn{n}": f"../0000:41:{1 + n // 8:02x}.{n % 8}" for n in range(16)}
    put(tmp_path, "0000:41:00.0", **gpu, **links, numa_node="1", iommu_group="../groups/7")
    for link in links.values():
        put(tmp_path, link[3:], **gpu, physfn="../0000:41:00.0")
    put(tmp_path, "10000:01:00.0", vendor="0x19E5", device="0xD802", class_="0x120000", numa_node="-1")
    put(tmp_path, "0000:00:01.0", vendor="0x8086", device="0x2030", class_="0x060400")
    put(tmp_path, "0000:00:02.0", vendor="\xff\xfe", device="")
    put(tmp_path, "0000:00:03.0", vendor="0x1002", device="0x74a1", numa_node="\xb2", driver="../0000:00:03.0/driver")
    put(tmp_path, "notes.txt")
    return tmp_path


def test_a_card_with_sixteen_vfs_is_one_card_and_odd_functions_stop_nothing(tree):
    devices, answer = found(tree)
    assert list(devices) == ["0000:00:03.0", "0000:41:00.0", "10000:01:00.0"]
    assert facts(devices["0000:41:00.0"], "kind vendor_id numa_node iommu_group") == ["gpu", "10de", 1, 7]
    assert devices["0000:41:00.0"]["vfs"][9:11] == ["0000:41:02.1", "0000:41:02.2"]
    assert facts(devices["10000:01:00.0"], "product_id numa_node") == ["d802", None]
    assert "no IOMMU group" in devices["10000:01:00.0"]["problem"]
    assert [each["address"] for each in answer["skipped"]] == ["0000:00:02.0", "notes.txt"]


def test_the_printed_snippet_is_a_configuration_that_selects_only_the_usable_accelerators(tree):
    put(tree, "0000:51:00.0", vendor="0x19e5", device="0xd802", class_="0x120000", iommu_group="../groups/8")
    snippet = discover(tree).partition("# For ")[2].partition("\n")[2]
    selectors = parse_settings(snippet.encode(), Config, "the snippet").selectors
    assert [selector.address for selector in selectors] == [("0000:41:00.0",), ("0000:51:00.0",)]


def test_a_folder_that_is_not_sysfs_is_refused(tmp_path):
    with pytest.raises(Invalid, match="not a sysfs tree"):
        discover(tmp_path)


def test_names_come_from_pci_ids_if_it_has_them(tmp_path):
    ids = tmp_path / "pci.ids"
    ids.write_text("10de  NVIDIA\n# a remark\n\t20b5  A100\n\t\t10de 2330  a subsystem\n10df  Emulex\n\t2330  Other\n")
    assert naming.names("10de", "20b5", (str(ids),)) == ("NVIDIA", "A100")
    assert naming.names("10de", "2330", (str(ids),)) == ("NVIDIA", None)
    assert naming.names("10de", "20b5", (str(tmp_path / "absent"),)) == (None, None)


def unpacked(captures, name, folder):
    with tarfile.open(captures / name) as archive:
        archive.extractall(folder, filter="tar")
    return folder


def test_capture_of_a_qat_card_and_an_x722(captures, tmp_path):
    devices, answer = found(unpacked(captures, "nfd-qat-x722-sysfs.tar.gz", tmp_path))
    kinds = {address: device["kind"] for address, device in devices.items() if device["kind"] != "other"}
    assert kinds == {"0000:3b:00.0": "qat", "0000:3f:00.0": "nic"}
    assert [facts(devices[each], "enabled_vfs max_vfs numa_node") for each in kinds] == [[16, 16, 0], [0, 32, 0]]
    assert [each["address"] for each in answer["skipped"]] == ["0000:00:1f.2"]
    assert all(devices[address]["problem"] for address in kinds) and "[[device]]" not in discover(tmp_path)


def test_capture_of_an_fpga_with_no_class(captures, tmp_path):
    (device,) = found(unpacked(captures, "opae-d5005-sysfs.tar.gz", tmp_path) / "tmp")[0].values()
    assert facts(device, "address kind numa_node max_vfs root_port") == [
        "0000:05:00.0",
        "fpga",
        None,
        1,
        "0000:00:02.0",
    ]


def test_capture_of_vgpu_fragments(captures, tmp_path):
    devices, answer = found(unpacked(captures, "harvester-nvidia-vgpu-sysfs.tar.gz", tmp_path))
    (parent,) = answer["mdev_parents"]
    assert devices == {} and [each["address"] for each in answer["skipped"]] == ["0000:26:00.4"]
    assert (parent["name"], parent["product_id"], len(parent["mdev_types"])) == ("0000:08:01.7", "25b6", 15)
    assert [kind["name"][-2:] for kind in parent["mdev_types"] if kind["available"]] == ["4Q", "4A", "4C"]


def test_capture_of_an_e810_and_a_drive(captures, tmp_path):
    archive = (captures / "procfs-e810-nvme.ttar").read_text(errors="replace")
    for name, link, content in re.findall(r"(?m)^Path: fixtures/(sys/.*)\n(?:SymlinkTo: (.*)|Lines: 1\n(.*))", archive):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(link) if link else path.write_text(content.removesuffix("EOF"))
    assert {a: facts(d, "kind numa_node iommu_group kernel_driver max_vfs") for a, d in found(tmp_path)[0].items()} == {
        "0000:01:00.0": ["nvme", None, 11, "nvme", 0],
        "0000:a2:00.0": ["nic", 1, None, "ice", 128],
    }


def test_topology_of_a_dgx2(captures, tmp_path):
    """The capture is hwloc's, and is laid out here as sysfs would have it."""

    def lay_out(element, folder):
        if address := element.get("pci_busid"):
            folder /= address
            folder.mkdir(parents=True)
            code, vendor, product = re.findall(r"\w+", element.get("pci_type"))[:3]
            for name, value in {"class": f"{code}00", "vendor": vendor, "device": product}.items():
                (folder / name).write_text(f"0x{value}")
            (tmp_path / "bus/pci/devices" / address).symlink_to(folder)
        for child in element:
            lay_out(child, folder)

    (tmp_path / "bus/pci/devices").mkdir(parents=True)
    lay_out(ElementTree.parse(captures / "hwloc-dgx2.xml").getroot(), tmp_path / "devices")
    devices, answer = found(tmp_path)
    assert Counter(device["product_id"] for device in devices.values()) == {"1db8": 16, "1ac2": 11}  # V100, NVSwitch
    devices = {address: device for address, device in devices.items() if device["kind"] == "gpu"}
    assert list(Counter(device["switch"] for device in devices.values()).values()) == [2] * 8
    assert list(Counter(device["root_port"] for device in devices.values()).values()) == [4] * 4
    assert [each["address"] for each in answer["skipped"]] == ["0000:66:00.0"]
