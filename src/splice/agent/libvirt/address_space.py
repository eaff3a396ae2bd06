"""Room in the guest's physical address space for its RAM and for large BARs, also of devices attached later.

The mark's attribute `added` lists what was added here, so that it can be told from the user's own XML and removed.
"""

from collections.abc import Iterator
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from splice.agent.libvirt import buses
from splice.agent.libvirt.elements import (
    ALIAS_PREFIX,
    MARK,
    ensure_child,
    get_alias,
    get_integer,
    get_kib,
    is_x86_64,
    remove_all,
    set_kib,
)
from splice.agent.libvirt.host_pci import HostPci
from splice.agent.machine import Fault

_QEMU = "{http://libvirt.org/schemas/domain/qemu/1.0}"
_MIB, _GIB, _TIB = 2**20, 2**30, 2**40
_DEFAULT_ADDRESS_BITS, _MAX_ADDRESS_BITS = 40, 52  # QEMU's default, and the architecture's limit
_DEFAULT_PORT_WINDOW = 2 * _MIB  # what firmware gives an empty port
_DEFAULT_HOLE = 32 * _GIB  # of OVMF and of q35
_OTHER_BARS = _GIB  # an allowance for the domain's own devices
_MAX_OVMF_APERTURE = 16 * _TIB
_HYPERTRANSPORT_START = 1012 * _GIB  # on AMD CPUs, QEMU moves RAM above 1 TiB if anything would reach this
_APERTURE_OPTION = "name=opt/ovmf/X-PciMmio64Mb,string="  # libvirt's <sysinfo type='fwcfg'> refuses opt/ovmf/
_MODELS_WITHOUT_IO = ("virtio", "virtio-non-transitional", "virtio-serial", "virtio-scsi", "qemu-xhci", "nec-xhci")
_ROOT_BUS = "devices/controller[@type='pci'][@index='0']"
_ADDED_PATHS = frozendict({
    "maxphysaddr": "cpu/maxphysaddr",
    "pdpe1gb": "cpu/feature[@name='pdpe1gb']",
    "pcihole64": f"{_ROOT_BUS}/pcihole64",
})  # fmt: skip
ElementTree.register_namespace("qemu", _QEMU[1:-1])


def reserve_address_space(domain: Element, bar_bytes: list[int], host: HostPci) -> list[str]:
    """Size the address space for slots with `bar_bytes`, and return a sentence for each setting that this overrides.

    Each spare port gets a window for the host's largest device, or as much of it as the host's CPUs can address.
    """
    root_bus = domain.find(_ROOT_BUS)
    if root_bus is None or not is_x86_64(domain):
        return []
    ports, max_bits = buses.list_spare_ports(domain), _get_max_bits(domain, host)
    ram_bytes = 1024 * max(get_kib(domain.find("memory")), get_kib(domain.find("maxMemory")))
    # OVMF before 2023 maps all addresses with 2 MiB pages. Optional bits may cost an eighth of RAM in page tables.
    optional_bits = min(max_bits, get_kib(domain.find("memory")).bit_length() + 24)
    device_windows = list(map(_round_up, bar_bytes))
    root_count = 1 + sum("expander" in each.get("model", "") for each in domain.iterfind("devices/controller"))
    other_port_count = sum(not get_alias(port) for port in domain.iterfind("devices/*[@model='pcie-root-port']"))
    window = _round_up(max(host.bar_bytes.values(), default=0))
    if root_bus.findtext("pcihole64") == "0":  # the guest's operating system cannot use a 64-bit hole
        window = 0
    while True:
        windows = device_windows + [window] * (len(ports) or buses.SPARE_PORTS)
        padding = max(*windows, _OTHER_BARS) * root_count  # each root bus starts at a multiple of its largest window
        padding += sum(windows) // 128 * other_port_count  # newer OVMF gives each port up to this part of the hole
        hole = -(-(sum(windows) + padding) // _GIB) * _GIB
        bits = _count_bits(ram_bytes, hole)
        if (bits <= optional_bits and hole <= _MAX_OVMF_APERTURE) or not window:
            break
        window //= 2
    if bits > max_bits and hole > _DEFAULT_HOLE:
        raise Fault(
            f"The guest's memory and its {sum(bar_bytes) // _GIB} GiB of BARs need {bits} physical address bits, and "
            f"it can have {max_bits} on this host. Give it fewer devices, or use a host with more."
        )
    for port in ports if window > _DEFAULT_PORT_WINDOW else ():
        _override_properties(domain, get_alias(port), {"pref64-reserve": window, "io-reserve": 0})
    # I/O space lasts for ten ports. When it runs out, OVMF drops the reservations of ports, or assigns nothing at all.
    for alias in _list_ports_without_io(domain) if bar_bytes and _is_uefi(domain) else ():
        if all(device.get("alias") != alias for device in domain.iterfind(f"{_QEMU}override/*")):
            _override_properties(domain, alias, {"io-reserve": 0})
            _record_addition(domain, f"port:{alias}")
    overrides = list[str]()
    if hole > _DEFAULT_HOLE:
        overrides += [*_set_hole(domain, root_bus, hole), *_set_aperture(domain, min(hole, _MAX_OVMF_APERTURE))]
    if bits > _DEFAULT_ADDRESS_BITS:
        # QEMU measures the hole from the root bus's first BAR, which may be at the end of OVMF's aperture.
        overrides += _set_address_bits(domain, bits, preferred_bits=max(bits, min(bits + 1, optional_bits)))
    return overrides


def release_address_space(domain: Element) -> None:
    """Remove what `reserve_address_space` added."""
    aliases = {device.get("alias", "") for device in domain.iterfind(f"{_QEMU}override/*")}
    aliases = {alias for alias in aliases if alias.startswith(ALIAS_PREFIX)}
    for mark in domain.iterfind(f"metadata/{MARK}"):
        for name in mark.attrib.pop("added", "").split():
            if name in _ADDED_PATHS:
                remove_all(domain, _ADDED_PATHS[name])
            elif name.startswith("port:"):
                aliases.add(name.removeprefix("port:"))
            elif name == "aperture" and (argument := _find_aperture(domain)) is not None:
                command_line = domain.findall(f"{_QEMU}commandline")[0]
                index = list(command_line).index(argument)
                del command_line[index - 1 : index + 1]
    for override in domain.iterfind(f"{_QEMU}override"):
        override[:] = [device for device in override if device.get("alias") not in aliases]
    domain[:] = [child for child in domain if len(child) or not child.tag.startswith(_QEMU) or child.attrib]


def list_suitable_ports(domain: Element, bar_bytes: int) -> set[str]:
    """Return the aliases of the ports of the live `domain` that have a reserved window for `bar_bytes`."""
    return {
        device.get("alias", "")
        for device in domain.iterfind(f"{_QEMU}override/{_QEMU}device")
        for window in device.iterfind(f"*/{_QEMU}property[@name='pref64-reserve']")
        if get_integer(window, "value") >= bar_bytes
    }


def _is_uefi(domain: Element) -> bool:
    return domain.find("os[@firmware='efi']") is not None or domain.find("os/loader") is not None


def _override_properties(domain: Element, alias: str, properties: dict[str, int]) -> None:
    device = SubElement(ensure_child(domain, f"{_QEMU}override"), f"{_QEMU}device", alias=alias)
    frontend = SubElement(device, f"{_QEMU}frontend")
    for name, value in properties.items():
        SubElement(frontend, f"{_QEMU}property", name=name, type="unsigned", value=str(value))


def _list_ports_without_io(domain: Element) -> Iterator[str]:
    """Yield the aliases of the domain's own root ports that are empty, or have only devices without I/O BARs."""
    buses_with_io = {
        get_integer(address, "bus")
        for device in domain.iterfind("devices/*")
        for address in device.iterfind("address[@type='pci']")
        if _may_have_io_bar(device)
    }
    for port in domain.iterfind("devices/controller[@model='pcie-root-port']"):
        if not get_alias(port) and (index := get_integer(port, "index")) not in buses_with_io:
            yield next((alias.get("name", "") for alias in port.iterfind("alias")), f"pci.{index}")


def _may_have_io_bar(device: Element) -> bool:
    """Behind a PCIe port, a virtio device has none unless it is transitional. Nor has xHCI."""
    values = {
        value
        for each in (device, *device.findall("model"), *device.findall("target"))
        for value in each.attrib.values()
    }
    return "virtio-transitional" in values or values.isdisjoint(_MODELS_WITHOUT_IO)


def _round_up(size: int) -> int:
    """Return the next power of two, because a window is aligned to its largest BAR."""
    return 1 << (size - 1).bit_length() if size else 0


def _count_bits(ram_bytes: int, hole: int) -> int:
    """OVMF puts its aperture above RAM, aligned to the largest power of two that fits in it. SeaBIOS needs no more."""
    ram_end = 4 * _GIB + ram_bytes
    if ram_end + hole >= _HYPERTRANSPORT_START:
        ram_end = _TIB + ram_bytes
    alignment = 1 << (hole.bit_length() - 1)
    return (-(-ram_end // alignment) * alignment + hole - 1).bit_length()


def _get_max_bits(domain: Element, host: HostPci) -> int:
    limits = [get_integer(element, "limit") for element in domain.iterfind("cpu/maxphysaddr[@limit]")]
    return min([host.address_bits or _MAX_ADDRESS_BITS, *limits])


def _record_addition(domain: Element, name: str) -> None:
    mark = domain.findall(f"metadata/{MARK}")[0]
    mark.set("added", f"{mark.get('added', '')} {name}".strip())


def _set_hole(domain: Element, root_bus: Element, size: int) -> Iterator[str]:
    if (hole := root_bus.find("pcihole64")) is None:
        set_kib(SubElement(root_bus, "pcihole64"), size // 1024)
        _record_addition(domain, "pcihole64")
    elif get_kib(hole) * 1024 < size:
        set_kib(hole, size // 1024)
        yield f"<pcihole64>: raised to {size // _GIB} GiB, for the devices' BARs"


def _find_aperture(domain: Element) -> Element | None:
    arguments = domain.iterfind(f"{_QEMU}commandline/{_QEMU}arg")
    return next((argument for argument in arguments if "opt/ovmf/X-PciMmio64Mb" in argument.get("value", "")), None)


def _set_aperture(domain: Element, size: int) -> Iterator[str]:
    """OVMF ignores <pcihole64>."""
    if not _is_uefi(domain):
        return
    value = f"{_APERTURE_OPTION}{size // _MIB}"
    if (argument := _find_aperture(domain)) is None:
        command_line = ensure_child(domain, f"{_QEMU}commandline")
        command_line[:0] = [Element(f"{_QEMU}arg", value=each) for each in ("-fw_cfg", value)]
        _record_addition(domain, "aperture")
    elif (old_mib := argument.get("value", "").rpartition("=")[2]).isdecimal() and int(old_mib) * _MIB < size:
        argument.set("value", value)
        yield f"X-PciMmio64Mb: raised from {old_mib} to {size // _MIB}, for the devices' BARs"


def _set_address_bits(domain: Element, min_bits: int, preferred_bits: int) -> Iterator[str]:
    cpu = ensure_child(domain, "cpu")
    if (width := cpu.find("maxphysaddr")) is None:
        SubElement(cpu, "maxphysaddr", mode="emulate", bits=str(preferred_bits))
        _record_addition(domain, "maxphysaddr")
    elif 0 < (old_bits := get_integer(width, "bits")) < min_bits:
        width.set("bits", str(preferred_bits))
        yield f"<maxphysaddr>: raised from {old_bits} to {preferred_bits} bits, for the memory and the devices' BARs"
    if cpu.get("mode", "custom") != "custom" or not cpu.findtext("model"):
        return
    # Without 1 GiB pages OVMF uses only 40 bits. Many named CPU models, such as qemu64, lack them.
    if (feature := cpu.find("feature[@name='pdpe1gb']")) is None:
        SubElement(cpu, "feature", policy="require", name="pdpe1gb")
        _record_addition(domain, "pdpe1gb")
    elif feature.get("policy") in ("disable", "forbid"):
        feature.set("policy", "require")
        yield f"<feature name='pdpe1gb'>: required, because firmware needs it for {min_bits} address bits"
