"""Editing a domain's identity, size and devices, and comparing it with its layout. Pure."""

import re
from collections.abc import Iterator
from contextlib import suppress
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from more_itertools import map_reduce

from splice import cpus, hostdev
from splice.agent.libvirt import address_space, buses, sizing
from splice.agent.libvirt.buses import Slot
from splice.agent.libvirt.elements import ALIAS_PREFIX, MARK, ensure_child, get_alias, remove_all
from splice.agent.libvirt.host_pci import HostPci
from splice.hosting import GuestDevice, Layout

_USER_DEVICE_TAGS = ("acpi", "rom")  # what an admin may add to a device of Splice's
ElementTree.register_namespace("splice", MARK[1:].partition("}")[0])


class _Builder(ElementTree.TreeBuilder):
    def start_ns(self, prefix: str, uri: str) -> None:
        with suppress(ValueError):  # tools look for their own prefix in <metadata>, so it is kept
            ElementTree.register_namespace(prefix or "ns0", uri)


def read(xml: str) -> Element:
    return ElementTree.fromstring(xml, ElementTree.XMLParser(target=_Builder()))


def write(element: Element) -> str:
    return ElementTree.tostring(element, "unicode")


def owner(domain: Element) -> str | None:
    """The uuid of the instance that a domain is."""
    return domain.findtext(f"metadata/{MARK}")


def strip(domain: Element) -> None:
    """Remove the mark, and all devices, buses and address space that Splice added."""
    address_space.release_address_space(domain)
    remove_all(domain, f"metadata/{MARK}")
    if domain.find("metadata/*") is None:
        remove_all(domain, "metadata")
    devices = ensure_child(domain, "devices")
    devices[:] = [device for device in devices if device.tag == "controller" or not get_alias(device)]
    buses.strip_buses(devices)


def prepare_definition(domain: Element, name: str, domain_uuid: str, uuid: str, layout: Layout) -> list[str]:
    """Make `domain` the instance `uuid`, without devices yet. Return a sentence for each setting that it overrides."""
    is_user_xml = owner(domain) != uuid
    ensure_child(domain, "name").text, ensure_child(domain, "uuid").text = name, domain_uuid
    for entry in domain.findall("sysinfo/system/entry[@name='uuid']"):  # libvirt insists that the two agree
        entry.text = domain_uuid
    cpu = ensure_child(domain, "cpu")
    if domain.get("type") == "kvm" and not cpu.get("mode") and cpu.find("model") is None:
        cpu.set("mode", "host-model")  # as in Nova; QEMU's default CPU has none of the features in the host's traits
    strip(domain)
    _set_mark(domain, uuid)
    return sizing.apply_size(domain, layout, is_user_xml)


def apply_layout(domain: Element, uuid: str, layout: Layout, host: HostPci, keep_addresses: bool = False) -> list[str]:
    """Give a defined `domain` all of `layout`, and return a sentence for each setting that this overrides.

    With `keep_addresses`, its devices stay where they are if they can, because guests name NICs by their addresses.
    """
    is_user_xml, slots = owner(domain) is None, list(list_slots(layout, host))
    functions = {get_alias(device): device for slot in slots for device in slot.functions.values()}
    old_functions = _list_attached(domain)
    keep_addresses = keep_addresses and _has_slots(domain, slots)
    devices = ensure_child(domain, "devices")
    address_space.release_address_space(domain)
    if not keep_addresses:
        buses.strip_buses(devices)
    _set_mark(domain, uuid)
    overrides = sizing.apply_size(domain, layout, is_user_xml)
    parts = {part for device in functions.values() for part in hostdev.parts(device)}  # also if put back by hand
    devices[:] = [
        each for each in devices if each not in old_functions.values() and parts.isdisjoint(hostdev.parts(each))
    ]
    kept_tags = (*_USER_DEVICE_TAGS, "address") if keep_addresses else _USER_DEVICE_TAGS
    for alias, device in functions.items():
        device.extend([child for child in old_functions.get(alias, ()) if child.tag in kept_tags])
        devices.append(device)
    if not keep_addresses:
        buses.add_buses(domain, len(layout.cells), slots)
    return overrides + address_space.reserve_address_space(domain, [slot.bar_bytes for slot in slots], host)


def list_slots(layout: Layout, host: HostPci) -> Iterator[Slot]:
    """Yield the layout's devices. Each function has an alias that follows from what it takes of the host."""
    for device in layout.devices:
        functions = _build_functions(device)
        if device.handle.type == "MDEV":  # sysfs has no BARs for it, and they are no larger than its parent's
            yield Slot({0: functions.popitem()[1]}, device.cell, (), host.bar_bytes.get(device.handle.address or "", 0))
            continue
        for addresses in map_reduce(sorted(functions), lambda address: address.rpartition(".")[0]).values():
            # A guest finds a slot only through function 0, so the lowest function takes that number.
            numbered = {int(each[-1]) if index else 0: functions[each] for index, each in enumerate(addresses)}
            bar_bytes = sum(host.bar_bytes.get(address, 0) for address in addresses)
            yield Slot(numbered, device.cell, host.switches.get(addresses[0], ()), bar_bytes)


def attached(domain: Element) -> dict[str, str]:
    """By alias, the host devices that Splice put in."""
    return {alias: part for alias, device in _list_attached(domain).items() for part in hostdev.parts(device)}


def list_multifunction_aliases(domain: Element) -> set[str]:
    return {alias for alias, device in _list_attached(domain).items() if buses.is_multifunction(device)}


def foreign(domain: Element) -> set[str]:
    ours = attached(domain)
    return {part for part in hostdev.parts(domain) if ours.get(_format_alias(part)) != part}


def list_vcpu_pins(domain: Element, vcpu_count: int) -> list[frozenset[int]]:
    """Return the host CPUs of each vCPU. The set of an unconfined vCPU is empty."""
    pins = {int(pin.get("vcpu", 0)): pin.get("cpuset", "") for pin in domain.iterfind("cputune/vcpupin")}
    default = next((vcpu.get("cpuset", "") for vcpu in domain.iterfind("vcpu")), "")
    return [cpus.parse(pins.get(vcpu, default)) for vcpu in range(vcpu_count)]


def drift(domain: Element, layout: Layout) -> str | None:
    expected_parts = {part for device in layout.devices for part in _build_functions(device)}
    if lacking := expected_parts.difference(hostdev.parts(domain)):
        return f"lacks its device {min(lacking)}"
    if (actual := sizing.get_size(domain)) != (layout.vcpus, layout.memory_mb):
        return f"has {actual[0]} CPUs and {actual[1]} MB, not its flavor's {layout.vcpus} and {layout.memory_mb}"
    if list_vcpu_pins(domain, layout.vcpus) != list(map(cpus.parse, layout.pins or [layout.cpuset] * layout.vcpus)):
        return "has its CPUs pinned otherwise than Splice set them"
    return None


def _set_mark(domain: Element, uuid: str) -> None:
    ensure_child(ensure_child(domain, "metadata"), MARK).text = uuid


def _build_functions(device: GuestDevice) -> dict[str, Element]:
    """Return an element for each PCI address or mdev UUID of `device`."""
    elements = hostdev.elements(device.handle, device.mac, device.vlan)
    functions = {next(hostdev.parts(element)): element for element in elements}
    for part, element in functions.items():
        SubElement(element, "alias", name=_format_alias(part))
    return functions


def _list_attached(domain: Element) -> dict[str, Element]:
    devices = domain.iterfind("devices/*")
    return {get_alias(device): device for device in devices if device.tag != "controller" and get_alias(device)}


def _has_slots(domain: Element, slots: list[Slot]) -> bool:
    """Whether `domain` has exactly the functions of `slots`, and those of one card in one slot."""
    present = _list_attached(domain)
    expected = {get_alias(device): len(slot.functions) > 1 for slot in slots for device in slot.functions.values()}
    return bool(present) and expected == {alias: buses.is_multifunction(device) for alias, device in present.items()}


def _format_alias(part: str) -> str:
    return ALIAS_PREFIX + re.sub("[:.]", "_", part)
