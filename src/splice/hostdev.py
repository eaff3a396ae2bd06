"""Attach handles as libvirt's XML spells them, in both directions."""

import re
from collections.abc import Iterator
from uuid import UUID
from xml.etree.ElementTree import Element, SubElement

from splice.protocol import Handle

FIELDS = ("domain", "bus", "slot", "function")


def elements(handle: Handle, mac: str | None = None, vlan: int | None = None) -> list[Element]:
    """One for each function. With a MAC address, the first is a network interface."""
    if handle.type == "MDEV":
        device = Element("hostdev", mode="subsystem", type="mdev", model="vfio-pci")
        SubElement(SubElement(device, "source"), "address", uuid=str(handle.uuid))
        return [device]
    found, managed = list[Element](), "yes" if handle.managed else "no"
    for address in (handle.address, *handle.companions) if handle.type == "PCI" and handle.address else ():
        place = {name: f"0x{part}" for name, part in zip(FIELDS, re.split("[:.]", address), strict=True)}
        if mac and not found:
            device, place = Element("interface", type="hostdev", managed=managed), {"type": "pci", **place}
            SubElement(device, "mac", address=mac)
            if vlan:
                SubElement(SubElement(device, "vlan"), "tag", id=str(vlan))
        else:
            device = Element("hostdev", mode="subsystem", type="pci", managed=managed)
        SubElement(SubElement(device, "source"), "address", place)
        found.append(device)
    return found


def parts(element: Element) -> Iterator[str]:
    """The PCI addresses and mdev UUIDs that a device, or all devices under an element, take from the host."""
    for address in element.iterfind(".//source/address"):
        if uuid := address.get("uuid"):
            yield str(UUID(uuid))
        elif "slot" in address.attrib:
            yield "{:04x}:{:02x}:{:02x}.{:x}".format(*(int(address.get(name, "0"), 0) for name in FIELDS))
