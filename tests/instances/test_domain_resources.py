"""Which disks, NVRAM files and MAC addresses a domain has, and under which names."""

from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from splice.agent.libvirt.hypervisor import Libvirt, Volume
from splice.agent.libvirt.resources import identify_resources
from splice.agent.libvirt.storage import Mount, list_mounts
from splice.agent.machine import Linux
from splice.domain_resources import list_resources
from tests.instances.guests import XML, disk


def format_network_disk(protocol, name, host=""):
    return f"<disk type='network'><source protocol='{protocol}' name='{name}'>{host}</source></disk>"


@pytest.mark.parametrize(
    ("devices", "expected"),
    [
        (disk("//srv/./a/../vm.img"), {"/srv/vm.img": False}),
        ("<disk device='cdrom'><source file='/seed.iso'/></disk>", {}),
        ("<disk><source file='/base.img'/><readonly/></disk>", {}),
        ("<disk><source file='/base.img'/><transient/></disk>", {}),
        ("<disk device='floppy'><source/></disk>", {}),
        ("<disk><source file='/a'/><backingStore><source file='/base'/></backingStore></disk>", {"/a": False}),
        (
            "<disk><source file='/a'><dataStore><source dev='/b'/></dataStore></source></disk>",
            {"/a": False, "/b": False},
        ),
        ("<disk><source dev='/dev/disk/by-id/wwn-0x6001'/></disk>", {"/dev/disk/by-id/wwn-0x6001": True}),
        ("<disk><source dev='/dev/vg0/vm'/></disk>", {"/dev/vg0/vm": False}),
        ("<disk><source pool='default' volume='vm'/></disk>", {"volume:default/vm": False}),
        (format_network_disk("rbd", "vms/a", "<host name='mon2'/>"), {"rbd:vms/a": True}),
        (format_network_disk("iscsi", "iqn.2020-01.org.example:a"), {"iscsi:iqn.2020-01.org.example:a/0": True}),
        (format_network_disk("nbd", "a", "<host name='NAS'/>"), {"nbd://nas:10809/a": True}),
        (format_network_disk("nbd", "a", "<host name='localhost' port='7'/>"), {"nbd://localhost:7/a": False}),
        (format_network_disk("nbd", "a", "<host transport='unix' socket='/run/s'/>"), {"nbd:/run/s:a": False}),
        ("<hostdev type='scsi'><source protocol='iscsi' name='iqn.a/1'/></hostdev>", {"iscsi:iqn.a/1": True}),
        (
            "<hostdev type='scsi'><source><adapter name='scsi_host3'/><address bus='0' target='1' unit='2'/></source>"
            "</hostdev>",
            {"scsi_host3:0:1:2": False},
        ),
        (
            "<disk type='nvme'><source type='pci' namespace='1'>"
            "<address domain='0x0000' bus='0x55' slot='0x00' function='0x0'/></source></disk>",
            {"nvme:0x0000:0x55:0x00:0x0/1": False},
        ),
        ("<memory model='nvdimm' access='shared'><source><path>/pmem</path></source></memory>", {"/pmem": False}),
        ("<memory model='nvdimm' access='private'><source><path>/pmem</path></source></memory>", {}),
        ("<interface><mac address='52:54:0:AB:cd:1'/></interface>", {"52:54:00:ab:cd:01": True}),
    ],
)
def test_resources_have_one_spelling_and_a_scope(devices, expected):
    resources = list_resources(ElementTree.fromstring(XML.format(devices)))
    assert {resource.name: resource.is_global for resource in resources} == expected


@pytest.mark.parametrize(
    "nvram", ["<nvram>\n/vars.fd </nvram>", "<nvram type='file'><source file='/vars.fd'/></nvram>"]
)
def test_both_forms_of_nvram_are_listed(nvram):
    [resource] = list_resources(ElementTree.fromstring(f"<domain><os>{nvram}</os></domain>"))
    assert (resource.kind, resource.name) == ("nvram", "/vars.fd")


def test_the_host_resolves_symlinks_and_names_files_by_their_export(tmp_path):
    mountinfo = f"1 0 8:1 / / rw - ext4 /dev/sda1 rw\n2 1 0:50 /vms {tmp_path}/nas rw shared:1 - nfs4 nas:/export rw\n"
    mounts = list_mounts(SimpleNamespace(document=lambda _: mountinfo.encode()), [f"{tmp_path}/pool"])
    (tmp_path / "var").mkdir()
    (tmp_path / "var/images").symlink_to("../nas")
    (tmp_path / "loop").symlink_to("loop")
    disks = "".join(disk(tmp_path / path) for path in ("var/images/a.img", "loop/b.img", "pool/c.img"))
    resources = identify_resources(Linux(), None, mounts, [ElementTree.fromstring(XML.format(disks))])
    assert {resource.name.removeprefix(str(tmp_path)): resource.is_global for resource in resources} == {
        "/var/images/a.img": False,
        "/nas/a.img": True,
        "nas:/export/vms/a.img": True,
        "/loop/b.img": False,
        "/pool/c.img": True,
    }


@pytest.mark.parametrize(
    ("volume", "expected"),
    [
        (None, {}),
        (Volume("dir", "/var/a.img"), {"/var/a.img": False}),
        (Volume("netfs", "/srv/a.img"), {"/srv/a.img": True}),
        (Volume("iscsi", "/dev/disk/by-path/ip-nas-lun-1"), {"/dev/disk/by-path/ip-nas-lun-1": True}),
        (Volume("rbd", "vms/a"), {"rbd:vms/a": True}),
    ],
)
def test_a_volume_is_also_named_by_its_path(volume, expected):
    hypervisor = SimpleNamespace(find_volume=lambda *names: {("pool", "a.img"): volume}[names])
    domain = ElementTree.fromstring(XML.format("<disk><source pool='pool' volume='a.img'/></disk>"))
    resources = identify_resources(Linux(), hypervisor, [Mount("/srv", True)], [domain])
    assert {resource.name: resource.is_global for resource in resources} == {"volume:pool/a.img": False, **expected}


def test_libvirt_gives_the_path_of_a_volume():
    libvirt = pytest.importorskip("libvirt")
    pool = libvirt.open("test:///default").storagePoolLookupByName("default-pool")
    pool.createXML("<volume><name>a.img</name><capacity>1</capacity></volume>")
    hypervisor = Libvirt("test:///default")
    assert hypervisor.find_volume("default-pool", "a.img") == Volume("dir", "/default-pool/a.img")
    assert hypervisor.find_volume("default-pool", "b.img") is None
    assert hypervisor.find_volume("other-pool", "a.img") is None
    pool.destroy()
    assert hypervisor.find_volume("default-pool", "a.img") is None
