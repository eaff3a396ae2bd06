"""The guest's PCI buses, which put each device on its NUMA node, under its switch and in its card's slot."""

from collections.abc import Iterator
from itertools import batched
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement

from more_itertools import map_reduce

from splice.agent.libvirt.elements import ALIAS_PREFIX, get_alias, get_integer
from splice.agent.machine import Fault

SPARE_PORTS = 4  # on each node of a q35 guest, because a port cannot be added while it runs
_BUS_NUMBERS = 192  # of the 256, for the nodes to share
_SLOT_COUNT = 32
_HOT_PLUG_SLOTS = frozendict({
    "pcie-root-port": range(1),
    "pcie-switch-downstream-port": range(1),
    "pci-expander-bus": range(1, _SLOT_COUNT),
})  # fmt: skip


class Slot(NamedTuple):
    """The functions of one card, which share a slot of the guest."""

    functions: dict[int, Element]  # by guest function number, and always with 0
    cell: int | None
    switches: tuple[str, ...]  # the host's, outermost first
    bar_bytes: int


def strip_buses(devices: Element) -> None:
    """Remove the controllers that Splice added."""
    controllers = [controller for controller in devices.iterfind("controller") if get_alias(controller)]
    indexes = {get_integer(controller, "index") for controller in controllers}
    devices[:] = [device for device in devices if device not in controllers]
    for device in devices:  # someone put it on one of these buses; libvirt assigns it another address
        for address in device.findall("address[@type='pci']"):
            if get_integer(address, "bus") in indexes:
                device.remove(address)


def add_buses(domain: Element, cell_count: int, slots: list[Slot]) -> None:
    """Add buses, and give the functions of `slots` addresses on them. libvirt must have numbered the domain's own."""
    root = domain.find("devices/controller[@type='pci'][@index='0']")
    if root is None:
        return
    is_express = root.get("model") == "pcie-root"
    cells = range(cell_count) if cell_count > 1 else range(0)  # with one node, every bus is on it
    for cell in (None, *cells):
        builder, expander = _BusBuilder(domain, cell), None
        cell_slots = [slot for slot in slots if cell == (slot.cell if cells else None)]
        if cell is not None:
            expander = builder.add_controller("pcie-expander-bus" if is_express else "pci-expander-bus", "bus")
            first_bus = 256 - _BUS_NUMBERS + cell * (_BUS_NUMBERS // cell_count)
            SubElement(SubElement(expander, "target", busNr=str(first_bus)), "node").text = str(cell)
        if is_express:
            builder.add_root_ports(expander, cell_slots)
        else:
            builder.assign_conventional_slots(root if expander is None else expander, cell_slots)


def list_spare_ports(domain: Element) -> list[Element]:
    used_buses = {bus for bus, _ in _list_used_slots(domain)}
    ports = domain.iterfind("devices/controller[@model='pcie-root-port']")
    return [port for port in ports if get_alias(port) and get_integer(port, "index") not in used_buses]


def assign_hot_plug_address(domain: Element, device: Element, cell: int | None, preferred_aliases: set[str]) -> None:
    """Give `device` a free slot on a bus of its node in the live `domain`. Without such buses, libvirt chooses."""
    used_slots = _list_used_slots(domain)
    for node in (cell, None):
        controllers = [each for each in domain.iterfind("devices/controller") if f"-node{node}-" in get_alias(each)]
        controllers.sort(key=lambda each: (get_alias(each) not in preferred_aliases, "switch" in each.get("model", "")))
        candidates = [
            (get_integer(controller, "index"), slot)
            for controller in controllers
            for slot in _HOT_PLUG_SLOTS.get(controller.get("model", ""), ())
        ]
        if free_slots := [candidate for candidate in candidates if candidate not in used_slots]:
            _set_address(device, *free_slots[0])
            return
        if candidates:
            raise Fault("The guest has no free PCIe port. Stop it, attach the device, and start it again.")


def is_multifunction(device: Element) -> bool:
    addresses = device.iterfind("address[@type='pci']")
    return any(address.get("multifunction") == "on" or get_integer(address, "function") for address in addresses)


class _BusBuilder:
    """Adds the controllers of one guest node."""

    def __init__(self, domain: Element, cell: int | None) -> None:
        self._domain, self._devices, self._cell = domain, domain.findall("devices")[0], cell

    def add_controller(self, model: str, role: str) -> Element:
        index = 1 + max(get_integer(each, "index") for each in self._devices.iterfind("controller[@type='pci']"))
        controller = SubElement(self._devices, "controller", type="pci", index=str(index), model=model)
        SubElement(controller, "alias", name=f"{ALIAS_PREFIX}node{self._cell}-{role}-{index}")
        return controller

    def add_root_ports(self, expander: Element | None, slots: list[Slot]) -> None:
        groups = [*_group_by_switch(slots, depth=0), *[list[Slot]()] * SPARE_PORTS]
        for position, group in enumerate(groups):
            port = self.add_controller("pcie-root-port", "port")
            if expander is not None:  # root ports may share a slot
                function, slot = divmod(position, _SLOT_COUNT)
                _set_address(port, get_integer(expander, "index"), slot, function)
            self._fill_port(port, group, depth=0)

    def assign_conventional_slots(self, bus: Element, slots: list[Slot]) -> None:
        index, used_slots = get_integer(bus, "index"), _list_used_slots(self._domain)
        first_slot = 1 if index else 3  # the root bus has the host bridge, the chipset and the display first
        free_slots = [number for number in range(first_slot, _SLOT_COUNT) if (index, number) not in used_slots]
        for slot in slots:
            if index or len(slot.functions) > 1:  # libvirt places any other, and adds bridges as it needs them
                if not free_slots:
                    raise Fault("The guest's PCI bus has no free slot. Use the machine type q35.")
                _set_addresses(slot, index, free_slots.pop(0))

    def _fill_port(self, port: Element, slots: list[Slot], depth: int) -> None:
        """All of `slots` share the host's switches down to `depth`."""
        if len(slots) <= 1:
            for slot in slots:
                _set_addresses(slot, get_integer(port, "index"), 0)
            return
        groups = list(_group_by_switch(slots, depth + 1))
        if len(groups) == 1:
            self._fill_port(port, slots, depth + 1)
            return
        upstream = self.add_controller("pcie-switch-upstream-port", "switch")
        _set_address(upstream, get_integer(port, "index"), 0)
        for position, group in enumerate(groups):
            downstream = self.add_controller("pcie-switch-downstream-port", "port")
            _set_address(downstream, get_integer(upstream, "index"), position)
            self._fill_port(downstream, group, depth + 1)


def _group_by_switch(slots: list[Slot], depth: int) -> Iterator[list[Slot]]:
    """Yield together the slots that are under one switch at `depth`, and each other slot alone."""
    groups = map_reduce(slots, lambda slot: slot.switches[depth] if depth < len(slot.switches) else id(slot))
    for group in groups.values():
        yield from map(list, batched(group, _SLOT_COUNT, strict=False))


def _list_used_slots(domain: Element) -> set[tuple[int, int]]:
    addresses = domain.iterfind("devices/*/address[@type='pci']")
    return {(get_integer(address, "bus"), get_integer(address, "slot")) for address in addresses}


def _set_addresses(slot: Slot, bus: int, slot_number: int) -> None:
    for function, device in slot.functions.items():
        address = _set_address(device, bus, slot_number, function)
        if function == 0 and len(slot.functions) > 1:
            address.set("multifunction", "on")


def _set_address(device: Element, bus: int, slot: int, function: int = 0) -> Element:
    return SubElement(device, "address", type="pci", bus=str(bus), slot=str(slot), function=str(function))
