"""IOMMU groups, cards and displays as real servers have them."""

import pytest

from splice.agent import naming
from splice.agent.discover import describe, discover
from splice.agent.drivers.pci import PF
from splice.agent.machine import Linux
from splice.agent.scan import Function
from tests.agent.bench import SimulatedBench
from tests.agent.sysfs_tree import SysfsTree, create_drivers

GPU, SIBLING, OTHER = "0000:41:00.0", "0000:41:00.1", "0000:42:00.0"
A100 = ("10de:20b5", "030200")


@pytest.fixture
def tree(tmp_path):
    return SysfsTree(tmp_path)


def create_driver(tree, address=GPU, **settings):
    return create_drivers(Linux(tree.root), {"address": address, **settings})[address]


def list_unit(driver):
    return [function.address for function in driver.functions(PF)]


def assert_refusal(refusal, expected):
    assert refusal is None if expected is None else expected in (refusal or "")


@pytest.mark.parametrize(
    ("pci_class", "driver", "expected"),
    [
        ("060000", None, None),  # a host bridge
        ("060100", None, None),  # an ISA bridge
        ("060400", "pcieport", None),
        ("130000", None, None),  # AMD's dummy function
        ("020000", None, None),
        ("020000", "vfio-pci", None),
        ("030200", "pci-stub", None),
        ("060400", "shpchp", "driver shpchp makes VFIO refuse the group"),
        ("060100", "lpc_ich", "driver lpc_ich makes VFIO refuse the group"),
        ("020000", "igb", "is bound to igb"),
        ("068000", "nvidia-nvswitch", "is bound to nvidia-nvswitch"),
        ("030200", "vfio-pci", "Select both"),
    ],
)
def test_another_member_of_the_group_is_judged_by_its_driver_and_stays_with_the_host(tree, pci_class, driver, expected):
    tree.add_function(GPU, *A100, 7)
    tree.add_function(OTHER, "1022:1482", pci_class, 7, driver)
    assert_refusal(create_driver(tree).refusal(), expected)
    assert list_unit(create_driver(tree)) == [GPU]


def test_an_audio_function_is_not_offered_without_the_driverless_display_of_its_group(tree):
    tree.add_function(GPU, "1234:1111", "038000", 7)
    tree.add_function(SIBLING, "8086:2668", "040300", 7)
    assert f"with {GPU}, which is not selected" in create_driver(tree, SIBLING).refusal()


def test_an_acpi_device_with_a_driver_blocks_its_group(tree):
    tree.add_function(GPU, *A100, 7)
    tree.add_link("kernel/iommu_groups/7/devices/AMDI0020:00", "devices/platform/AMDI0020:00")
    assert create_driver(tree).refusal() is None
    tree.add_link("devices/platform/AMDI0020:00/driver", "bus/platform/drivers/dw-apb-uart")
    assert "AMDI0020:00, which is bound to dw-apb-uart" in create_driver(tree).refusal()


def test_two_selected_cards_in_one_group_are_one_unit_with_the_functions_of_both(tree):
    for address in (GPU, OTHER):
        tree.add_function(address, *A100, 7, "nouveau")
    tree.add_function("0000:42:00.1", "10de:1aef", "040300", 7, "snd_hda_intel")
    drivers = create_drivers(Linux(tree.root), {"id": "10de:20b5"})
    assert (drivers[GPU].refusal(), list_unit(drivers[GPU])) == (None, [GPU, OTHER, "0000:42:00.1"])
    assert f"with {GPU}, and goes to the same guest" in drivers[OTHER].refusal()


def test_a_drive_is_never_a_companion_because_it_would_not_be_erased(tree):
    tree.add_function(GPU, *A100, 7)
    tree.add_function(OTHER, "144d:a826", "010802", 7)
    drivers = create_drivers(Linux(tree.root), {"address": [GPU, OTHER]})
    assert ["another device" in driver.refusal() for driver in drivers.values()] == [True, True]


def test_a_card_whose_functions_have_their_own_groups_is_one_unit(tree):
    tree.add_function(GPU, "10de:1e30", "030000", 7)
    tree.add_function(SIBLING, "10de:10f7", "040300", 8, "snd_hda_intel")
    usb = tree.add_function("0000:41:00.2", "10de:1ad6", "0c0330", 9, "xhci_hcd")
    drivers = create_drivers(Linux(tree.root), {"id": "10de:*"})
    assert (drivers[GPU].refusal(), list_unit(drivers[GPU])) == (None, [GPU, SIBLING, "0000:41:00.2"])
    assert f"is a function of the card {GPU}" in drivers[SIBLING].refusal()
    tree.write_file(f"{usb}/usb3/3-1/product", "Keyboard")
    assert "the USB device 3-1 is attached" in create_driver(tree).refusal()


def test_an_integrated_gpu_leaves_the_chipset_functions_of_its_slot_with_the_host(tree):
    tree.add_function(GPU, "1002:164e", "030000", 7)
    tree.add_function(SIBLING, "1002:1640", "040300", 8)
    tree.add_function("0000:41:00.2", "1022:1649", "108000", 9, "ccp")
    tree.add_function("0000:41:00.3", "1022:15b6", "0c0330", 10, "xhci_hcd")
    assert list_unit(create_driver(tree)) == [GPU, SIBLING]


def test_ports_of_a_nic_that_have_their_own_groups_are_separate_units(tree):
    tree.add_function(GPU, "8086:1572", "020000", 7)
    tree.add_function(SIBLING, "8086:1572", "020000", 8)
    drivers = create_drivers(Linux(tree.root), {"id": "8086:1572"}).values()
    assert [(driver.refusal(), list_unit(driver)) for driver in drivers] == [(None, [GPU]), (None, [SIBLING])]


def test_a_whole_alveo_has_both_of_its_functions(tree):
    tree.add_function(GPU, "10ee:5004", "120000", 7)
    tree.add_function(SIBLING, "10ee:5005", "120000", 8)
    drivers = create_drivers(Linux(tree.root), {"id": "10ee:*", "driver": "pci"})
    assert (drivers[GPU].refusal(), list_unit(drivers[GPU])) == (None, [GPU, SIBLING])
    assert f"is a function of the card {GPU}" in drivers[SIBLING].refusal()


REGIONS, UNSAFE = "kernel/iommu_groups/7/reserved_regions", "module/vfio_iommu_type1/parameters/allow_unsafe_interrupts"
NO_REMAPPING = {"kernel/irq/9/chip_name": "IO-APIC", "kernel/irq/24/chip_name": "DMAR-MSI"}


@pytest.mark.parametrize(
    ("files", "settings", "expected"),
    [
        ({REGIONS: "0x7df83000 0x7df84fff direct\n0xfee00000 0xfeefffff msi"}, {}, "1:1 mapping"),
        ({REGIONS: "0x7df83000 0x7df84fff direct"}, {"vfs": 1}, None),  # its VFs have their own groups
        ({REGIONS: "0x0 0xffffff direct-relaxable\n0xfd00000000 0xffffffffff reserved"}, {}, None),
        ({"kernel/iommu_groups/7/name": "vfio-noiommu"}, {"allow_unsafe_isolation": True}, "no-IOMMU mode"),
        (NO_REMAPPING, {"allow_unsafe_isolation": True}, "no interrupt remapping"),
        ({"class/iommu/dmar0/intel-iommu/ecap": "f020d2"}, {}, "no interrupt remapping"),
        (
            {"class/iommu/dmar0/intel-iommu/ecap": "f020da", "kernel/irq/9/chip_name": "IR-IO-APIC", UNSAFE: "Y"},
            {},
            None,
        ),
        ({"kernel/irq/9/chip_name": "GICv3", "kernel/irq/50/chip_name": "ITS-MSI"}, {}, None),
        (NO_REMAPPING | {UNSAFE: "Y"}, {}, "`allow_unsafe_isolation = true`"),
        (NO_REMAPPING | {UNSAFE: "Y"}, {"allow_unsafe_isolation": True}, None),
    ],
)
def test_a_group_number_does_not_prove_that_a_device_is_assignable(tree, files, settings, expected):
    tree.add_function(GPU, *A100, 7, sriov_totalvfs=4)
    for path, content in files.items():
        tree.write_file(path, content)
    assert_refusal(create_driver(tree, **settings).refusal(), expected)


def test_groups_that_the_acs_override_patch_has_split_are_not_trusted(tree):
    class PatchedKernel(Linux):
        def document(self, path):
            return b"ro pcie_acs_override=downstream" if path == "/proc/cmdline" else super().document(path)

    tree.add_function(GPU, *A100, 7)
    assert "`pcie_acs_override`" in create_drivers(PatchedKernel(tree.root), {"address": GPU})[GPU].refusal()


def test_a_device_on_the_denylist_of_vfio_pci_is_refused_until_that_is_disabled(tree):
    tree.add_function(GPU, "8086:0b25", "088000", 7)
    assert "disable_denylist=1" in create_driver(tree).refusal()
    tree.write_file("module/vfio_pci/parameters/disable_denylist", "Y")
    assert create_driver(tree).refusal() is None


@pytest.mark.parametrize(
    ("driver", "boot_vga", "framebuffer", "console", "is_refused"),
    [
        ("vfio-pci", 1, None, None, False),
        ("nouveau", 1, None, "dummy device", False),
        ("nouveau", 1, f"pci0000:00/{OTHER}", "frame buffer device", False),  # the console is on the BMC
        ("nouveau", 0, "platform/efi-framebuffer.0", "frame buffer device", False),
        ("nouveau", 1, None, None, True),  # sysfs does not tell
        (None, 1, None, "VGA+", True),
        ("nouveau", 0, f"pci0000:00/{GPU}", "frame buffer device", True),
        ("vfio-pci", 1, "platform/efi-framebuffer.0", "frame buffer device", True),
    ],
)
def test_a_display_is_refused_only_if_it_has_the_console(tree, driver, boot_vga, framebuffer, console, is_refused):
    tree.add_function(GPU, "10de:2684", "030000", 7, driver, boot_vga=boot_vga)
    if framebuffer:
        tree.add_link("class/graphics/fb0", f"devices/{framebuffer}/graphics/fb0")
    if console:
        tree.write_file("class/vtconsole/vtcon0/name", f"(S) {console}")
        tree.write_file("class/vtconsole/vtcon0/bind", 1)
    assert_refusal(create_driver(tree).refusal(), "`take_over = true`" if is_refused else None)
    assert create_driver(tree, take_over=True).refusal() is None


def test_simulated_vfs_are_not_the_boot_display():
    bench = SimulatedBench()
    bench.kernel.functions["0000:82:00.0"].card.boot_display = True
    bench.machine.write("/sys/bus/pci/devices/0000:82:00.0/sriov_numvfs", "1")
    assert not bench.machine.exists("/sys/bus/pci/devices/0000:82:10.0/boot_vga")


@pytest.mark.parametrize(
    "pci_id", ["1a03:2000", "102b:0536", "1002:515e", "1234:1111", "1af4:1050", "1b36:0100", "1414:5353"]
)
def test_bmc_and_emulated_displays_are_not_gpus(pci_id):
    assert Function(GPU, *pci_id.split(":"), "030000").kind == "other"


def test_discover_suggests_nvswitches_and_no_card_whose_vf_the_host_uses(tree):
    tree.add_function(OTHER, "10de:22a3", "068000", 6)
    nic = tree.add_function(GPU, "15b3:1021", "020000", 7, "mlx5_core")
    vf = tree.add_function("0000:41:00.2", "15b3:101e", "020000", 8, "mlx5_core")
    tree.add_link(f"{nic}/virtfn0", vf)
    tree.add_link(f"{vf}/physfn", nic)
    tree.write_file(f"{vf}/net/eth1/upper_bond0")
    tree.add_link("class/net/eth1", f"{vf}/net/eth1")
    report, _, suggestion = "\n".join(describe(discover(Linux(tree.root)))).partition("# For ")
    assert "eth1 is part of bond0" in report and OTHER in suggestion and GPU not in suggestion


@pytest.mark.parametrize(
    ("pci_id", "pci_class", "expected"),
    [
        ("10de:1eb8", "030200", {"CUSTOM_NVIDIA_1EB8", "CUSTOM_PCI_NVIDIA", "CUSTOM_PCI_PRODUCT_ID_1EB8"}),
        ("8086:09c4", "120000", {"CUSTOM_FPGA_INTEL", "CUSTOM_FPGA_INTEL_PAC_ARRIA10"}),
        ("10ee:5001", "120000", {"CUSTOM_FPGA_XILINX", "CUSTOM_FPGA_PRODUCT_ID_5001"}),
        ("1bd4:1003", "010802", {"CUSTOM_SSD_INSPUR", "CUSTOM_SSD_PRODUCT_ID_1003"}),
    ],
)
def test_a_card_has_the_traits_that_cyborgs_drivers_give_it(pci_id, pci_class, expected):
    assert expected <= set(naming.default_traits(Function(GPU, *pci_id.split(":"), pci_class)))


def test_an_nvidia_mdev_type_has_cyborgs_trait(tree):
    directory = tree.add_function(GPU, "10de:1eb8", "030200", 7, "nvidia")
    tree.add_link(f"class/mdev_bus/{GPU}", directory)
    for name, content in {"name": "GRID T4-2B", "device_api": "vfio-pci", "available_instances": 8}.items():
        tree.write_file(f"{directory}/mdev_supported_types/nvidia-223/{name}", content)
    (deployable,) = create_driver(tree, mdev_types="nvidia-223").describe(())
    assert "CUSTOM_NVIDIA_1EB8_T4_2B" in deployable.traits
