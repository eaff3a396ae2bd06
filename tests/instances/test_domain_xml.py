"""How a domain's XML is rewritten for a layout, as the real libvirt accepts and prints it."""

import tempfile
from pathlib import Path
from uuid import uuid4
from xml.etree import ElementTree

import pytest
from msgspec.structs import replace

from splice.agent.config import Guests
from splice.agent.libvirt import capacity, domain, sizing, traits
from splice.agent.libvirt.host_pci import HostPci, read_host_pci
from splice.agent.libvirt.orders import Orders
from splice.agent.machine import Fault, Linux
from splice.hosting import Cell, GuestDevice, GuestTask, Layout, Order
from splice.protocol import Handle
from splice.sim.kernel import Kernel
from splice.sim.machine import SimulatedMachine
from splice.sim.spec import load_spec
from tests.instances.test_libvirt import UEFI, libvirtd, pytestmark  # noqa: F401

GIB = 2**30
GPUS = [f"0000:{bus}:00.0" for bus in ("13", "14", "33", "34", "93", "94", "b3", "b4")]
FLOATING = Layout(2, 2048, (2, 1, 1), "0", (), (), ())
TWO_NODES = Layout(
    8, 8192, (2, 4, 1), "0", ("0",) * 8, (Cell(0, (0, 1, 2, 3), 4096, 2048), Cell(1, (4, 5, 6, 7), 4096, 2048)), ()
)
SIZE = "<memory unit='GiB'>4</memory><vcpu>4</vcpu>"
CELL = "<cell id='0' cpus='0-3' memory='4' unit='GiB' {}/>"
# Like virtiofs, which an unprivileged libvirt 9 lacks, this is refused unless all memory is shared.
VHOST_USER = """<disk type='vhostuser'><driver name='qemu' type='raw'/><source type='unix' path='/srv/socket'/>
    <target dev='vda' bus='virtio'/></disk>"""


class GuestFixture:
    """Gives one instance's orders to a real libvirt, on a simulated host of the preset `gpu`."""

    def __init__(self, hypervisor, name=None):
        self.hypervisor, self.uuid = hypervisor, str(uuid4())
        self.name, self.machine = name or self.uuid[:8], SimulatedMachine(Kernel("host", load_spec("gpu")))

    def run_order(self, verb, layout=FLOATING, **fields):
        """Return the settings that the order overrode."""
        order = Order("1", verb, **fields)
        task = GuestTask(self.uuid, self.name, self.uuid, layout, order)
        orders = Orders(self.hypervisor, self.machine, Guests(), "host", task, order)
        getattr(orders, verb)()
        if verb == "define":
            assert domain.drift(self.read_config(), layout) is None
        return orders.overrides

    def read_config(self):
        return ElementTree.fromstring(self.hypervisor.find(self.name).config)


@pytest.fixture(scope="module")
def hypervisor():
    with tempfile.TemporaryDirectory(prefix="lv") as directory:
        Path(directory).chmod(0o755)
        with libvirtd(Path(directory) / "home") as connected:
            yield connected


@pytest.fixture
def guest(hypervisor):
    return GuestFixture(hypervisor)


def build_xml(settings="", devices="", machine_type="q35", firmware=""):
    return f"""<domain type='qemu' xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'>{settings}
        <os><type arch='x86_64' machine='{machine_type}'>hvm</type>{firmware}</os><features><acpi/></features>
        <devices>{devices}</devices></domain>"""


def add_gpus(layout, addresses, companions=()):
    handles = [Handle("PCI", address, companions=companions) for address in addresses]
    return replace(layout, devices=tuple(GuestDevice(handle, int(handle.address >= GPUS[4])) for handle in handles))


def list_guest_paths(root):
    """Return, by host address, the indexes of the guest's buses from the device up to the root bus."""
    controllers = {int(each.get("index")): each for each in root.iterfind("devices/controller[@type='pci']")}

    def list_buses(element):
        address = element.find("address")
        return [] if address is None else [index := int(address.get("bus"), 0), *list_buses(controllers[index])]

    addresses = domain.attached(root)
    return {addresses[each.find("alias").get("name")]: list_buses(each) for each in root.iterfind("devices/hostdev")}


CASES = {  # settings, devices, the layout, paths that the result has, and the tags that are reported
    "shared cell": (
        f"{SIZE}<cpu><numa>{CELL.format('memAccess="shared" discard="yes"')}</numa></cpu>", VHOST_USER, TWO_NODES,
        ["cpu/numa/cell[@id='1'][@memAccess='shared'][@discard='yes']"], ["<vcpu>", "<memory>", "<numa>"],
    ),
    "shared cell without NUMA or huge pages": (
        f"<memoryBacking><hugepages/></memoryBacking><cpu><numa>{CELL.format('memAccess="shared"')}</numa></cpu>",
        VHOST_USER, FLOATING,
        ["cpu/numa/cell[@cpus='0-1'][@memAccess='shared']", "memoryBacking/source[@type='memfd']"], ["<hugepages>"],
    ),
    "backing that excludes huge pages": (
        "<memoryBacking><source type='anonymous'/><allocation mode='ondemand'/><locked/></memoryBacking>", "",
        TWO_NODES, ["memoryBacking/locked", "memoryBacking/hugepages"], ["<source", "<allocation"],
    ),
    "limits": (
        """<maxMemory slots='4' unit='GiB'>6</maxMemory><memory unit='GiB' dumpCore='off'>4</memory>
        <memtune><hard_limit unit='GiB'>5</hard_limit></memtune>""", "", TWO_NODES,
        ["maxMemory[.='10485760']", "memtune/hard_limit[.='9437184']", "memory[@dumpCore='off']"],
        ["<memory>", "<maxMemory>", "<hard_limit>"],
    ),
    "memory devices": (
        "<maxMemory slots='4' unit='GiB'>64</maxMemory>",
        """<memory model='dimm'><target><size unit='GiB'>1</size><node>0</node></target></memory>
        <memory model='nvdimm'><source><path>/srv/nvdimm</path></source>
        <target><size unit='GiB'>1</size><node>0</node></target></memory>""",
        FLOATING, ["devices/memory[@model='nvdimm']", "memory[.='3145728']"], ["<memory"],
    ),
    "schedulers of fewer vCPUs": (
        """<vcpu>4</vcpu><cputune><vcpusched vcpus='1-2' scheduler='batch'/><vcpusched vcpus='3' scheduler='idle'/>
        </cputune>""", "", FLOATING, ["cputune/vcpusched[@vcpus='1']"], ["<vcpu>", "<vcpusched"],
    ),
    "schedulers of more vCPUs, and I/O threads": (
        """<vcpu>2</vcpu><iothreads>2</iothreads><iothreadids><iothread id='5'/></iothreadids>
        <cputune><vcpusched vcpus='0' scheduler='batch'/><vcpusched vcpus='1' scheduler='batch'/></cputune>""", "",
        TWO_NODES,
        ["cputune/vcpusched[@vcpus='7']", "cputune/iothreadpin[@iothread='1']", "cputune/iothreadpin[@iothread='5']"],
        ["<vcpu>"],
    ),
    "distances": (
        """<cpu><numa><cell id='0' cpus='0' memory='1' unit='GiB'>
        <distances><sibling id='0' value='10'/><sibling id='1' value='32'/></distances></cell>
        <cell id='1' cpus='1' memory='1' unit='GiB'/></numa></cpu>""", "", TWO_NODES,
        ["cpu/numa/cell[@cpus='0-3']/distances/sibling[@value='32']"], [],
    ),
    "empty cells of a GH200": (
        f"""<cpu><numa>{CELL.format("")}<cell id='1' memory='0'/><cell id='2' memory='0'/></numa></cpu>
        <qemu:commandline><qemu:arg value='acpi-generic-initiator,id=gi0,pci-dev=gpu,node=2'/></qemu:commandline>""",
        "", TWO_NODES,
        ["cpu/numa/cell[@id='2'][@memory='0']", "cpu/numa/cell[@id='3'][@memory='0']",
         "*/*[@value='acpi-generic-initiator,id=gi0,pci-dev=gpu,node=3']"], ["<numa>"],
    ),
    "an expander bus on a node that goes": (
        "<cpu><numa><cell id='0' cpus='0' memory='1024'/><cell id='1' cpus='1' memory='1024'/></numa></cpu>",
        """<controller type='pci' index='0' model='pcie-root'/><controller type='pci' index='1'
        model='pcie-expander-bus'><target busNr='20'><node>1</node></target></controller>""",
        FLOATING, ["devices/controller/target/node[.='0']", "cpu/numa/cell[@cpus='0-1']"], ["<numa>"],
    ),
    "more than 255 vCPUs": (
        "", "", replace(FLOATING, vcpus=256, topology=(2, 128, 1)),
        ["devices/iommu/driver[@eim='on'][@caching_mode='on']"], ["<iommu>"],
    ),
    "too few address bits": (
        "<cpu><maxphysaddr mode='emulate' bits='36'/></cpu>", "", add_gpus(FLOATING, GPUS),
        ["cpu/maxphysaddr[@bits='44']"], ["<maxphysaddr>"],
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_xml_that_depends_on_cpus_and_memory_stays_valid(guest, case):
    settings, devices, layout, expected_paths, expected_tags = CASES[case]
    overrides = guest.run_order("define", layout, xml=build_xml(settings, devices))
    assert [override.split()[0].rstrip(":") for override in overrides] == expected_tags
    config = guest.read_config()
    assert [path for path in expected_paths if config.find(path) is None] == []
    assert guest.run_order("define", layout) == []
    assert ElementTree.tostring(guest.read_config()) == ElementTree.tostring(config)
    guest.run_order("define", FLOATING if layout.cells else TWO_NODES)


def test_devices_under_one_host_switch_are_under_one_guest_switch(guest):
    guest.run_order("define", add_gpus(TWO_NODES, GPUS[:5]), xml=build_xml())
    paths = list_guest_paths(guest.read_config())
    assert [len(paths[address]) for address in GPUS[:5]] == [5, 5, 5, 5, 3]  # the last is alone, on a root port
    switches = [paths[address][1] for address in GPUS[:4]]
    assert switches[0] == switches[1] != switches[2] == switches[3]


def test_nested_host_switches_are_nested_in_the_guest(guest):
    guest.run_order("define", xml=build_xml())
    switches = dict(zip(GPUS, [("top", "left"), ("top", "left"), ("top", "right")], strict=False))
    config = guest.read_config()
    domain.apply_layout(config, guest.uuid, add_gpus(FLOATING, GPUS[:3]), HostPci({}, switches))
    guest.hypervisor.define(domain.write(config))
    first, second, third = map(list_guest_paths(guest.read_config()).get, GPUS[:3])
    assert first[1:] == second[1:] and first[3:] == third[1:]


@pytest.mark.parametrize("machine_type", ["q35", "pc"])
@pytest.mark.parametrize("layout", [FLOATING, TWO_NODES], ids=["floating", "two nodes"])
def test_the_functions_of_a_card_share_a_slot_and_keep_their_numbers(guest, machine_type, layout):
    layout = add_gpus(layout, GPUS[:1], companions=("0000:13:00.1", "0000:13:00.3", "0000:15:00.2"))
    guest.run_order("define", layout, xml=build_xml(machine_type=machine_type))
    *card, other = (address.attrib for address in guest.read_config().iterfind("devices/hostdev/address"))
    assert [int(address["function"], 0) for address in (*card, other)] == [0, 1, 3, 0]
    assert {(address["bus"], address["slot"]) for address in card} == {(card[0]["bus"], card[0]["slot"])}
    assert card[0]["multifunction"] == "on" and (other["bus"], other["slot"]) != (card[0]["bus"], card[0]["slot"])


def test_a_start_does_not_move_the_devices_of_a_domain_from_an_older_version(guest):
    guest.run_order("define", xml=build_xml())
    config, layout = guest.read_config(), add_gpus(FLOATING, GPUS[:2])
    domain.apply_layout(config, guest.uuid, layout, HostPci({}, {}))  # without switches or windows
    guest.hypervisor.define(domain.write(config))
    old_paths = list_guest_paths(config := guest.read_config())
    assert domain.drift(config, layout) is None and config.find("cpu/maxphysaddr") is None
    domain.apply_layout(config, guest.uuid, layout, read_host_pci(guest.machine), keep_addresses=True)
    guest.hypervisor.define(domain.write(config))
    assert list_guest_paths(guest.read_config()) == old_paths and config.find("cpu/maxphysaddr") is not None


def test_spare_windows_shrink_to_the_hosts_address_bits_and_devices_that_cannot_fit_are_refused(guest):
    guest.run_order("define", xml=build_xml())
    host = HostPci(dict.fromkeys(GPUS, 32 * GIB), {}, address_bits=39)
    domain.apply_layout(config := guest.read_config(), guest.uuid, add_gpus(FLOATING, GPUS[:4]), host)
    assert {int(window.get("value")) for window in config.iterfind(".//*[@name='pref64-reserve']")} == {16 * GIB}
    with pytest.raises(Fault, match="256 GiB of BARs need 40 physical address bits, and it can have 39"):
        domain.apply_layout(guest.read_config(), guest.uuid, add_gpus(FLOATING, GPUS), host)


def test_an_adopted_domain_is_given_back_as_it_was(guest):
    settings = f"""<name>{guest.name}</name><uuid>{guest.uuid}</uuid>{SIZE}
        <memtune><hard_limit unit='GiB'>5</hard_limit></memtune>
        <cputune><vcpusched vcpus='3' scheduler='batch'/></cputune>
        <cpu><numa>{CELL.format("memAccess='shared'")}<cell id='1' memory='0'/></numa></cpu>"""
    guest.hypervisor.define(build_xml(settings, firmware=UEFI))
    original = guest.hypervisor.find(guest.name).config
    assert guest.run_order("adopt", add_gpus(TWO_NODES, GPUS))
    assert sizing.get_size(guest.read_config()) == (8, 8192)
    guest.run_order("give_back", xml=original)
    assert guest.hypervisor.find(guest.name).config == original


def test_uefi_variables_do_not_pass_to_a_later_instance_of_the_same_name(hypervisor):
    def start_guest():
        guest, layout = GuestFixture(hypervisor, "web"), replace(FLOATING, memory_mb=128)
        guest.run_order("define", layout, xml=build_xml(firmware=UEFI), reset_firmware=True)
        guest.run_order("start", layout)
        hypervisor._call("web", "suspend")
        assert hypervisor.find("web").paused
        guest.run_order("start", layout)
        assert not hypervisor.find("web").paused
        guest.run_order("kill")
        return guest, Path(guest.read_config().findtext("os/nvram"))

    first, nvram = start_guest()
    with nvram.open("r+b") as file:
        file.seek(0x30000)
        file.write(b"first tenant")
    first.run_order("remove")  # as for a move, and as older versions did for a delete
    assert b"first tenant" in nvram.read_bytes()
    second, second_nvram = start_guest()
    assert second_nvram == nvram and b"first tenant" not in nvram.read_bytes()

    hypervisor._call("web", "rename", "renamed", 0)
    with pytest.raises(Fault, match="The domain renamed has the NVRAM file"):
        start_guest()
    second.run_order("remove", reset_firmware=True)
    assert not nvram.exists()


@pytest.mark.parametrize(
    "nvram", ["<nvram>{}</nvram>", "<nvram type='file'><source file='{}'/></nvram>"], ids=["text", "source"]
)
def test_a_uefi_guest_is_exported_only_with_its_nvram_on_shared_storage(guest, nvram):
    xml = build_xml().replace("<os>", "<os firmware='efi'>")
    with pytest.raises(Fault, match=r"add <nvram>PATH</nvram> to <os>"):
        guest.run_order("expect", xml=xml)
    guest.run_order("define", xml=xml.replace("</os>", nvram.format("/local/vars.fd") + "</os>"))
    with pytest.raises(Fault, match=r"/local/vars\.fd is not on shared storage"):
        guest.run_order("export")


def test_delete_keeps_the_nvram_file_of_the_domain_whose_xml_was_copied(guest):
    guest.hypervisor.define(build_xml(f"<name>template</name>{SIZE}", firmware=UEFI))
    xml = guest.hypervisor.find("template").config
    nvram = Path(domain.read(xml).findtext("os/nvram"))
    nvram.write_bytes(b"enrolled keys")
    guest.run_order("define", xml=xml, reset_firmware=True)
    guest.run_order("remove", reset_firmware=True)
    assert guest.hypervisor.find(guest.name) is None
    assert nvram.read_bytes() == b"enrolled keys"


def test_traits_come_from_the_cpu_flags_and_from_libvirt(guest):
    names = traits.read_traits(guest.machine, domain.read(guest.hypervisor.get_capabilities()))
    expected_x86 = ("SSE3", "SSE41", "AESNI", "CLMUL", "FMA3", "BMI", "SHA", "AVX512GFNI", "AMXBF16", "INTEL_VMX")
    assert set(names) >= {*(f"HW_CPU_X86_{name}" for name in expected_x86), "COMPUTE_STORAGE_BUS_VIRTIO"}
    assert "HW_CPU_X86_SVM" not in names


def test_cores_are_grouped_by_thread_siblings_although_core_ids_repeat(tmp_path):
    files = {"node/node0/cpulist": "0-3", "node/node0/meminfo": "Node 0 MemTotal: 8388608 kB"}
    for cpu in range(4):
        files[f"cpu/cpu{cpu}/topology/core_id"] = "0"
        files[f"cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % 2},{cpu % 2 + 2}"
    for name, content in files.items():
        (path := tmp_path / "devices/system" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    (node,) = capacity.nodes(Linux(tmp_path), Guests(dedicated_cpus="1-3"))
    assert node.cores == ((1, 3), (2,)) and node.dedicated == (1, 3, 2)
