"""Cards that are at another PCI address than before. Each keeps its record and its holders."""

import logging
import re
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from splice.devices import hosts, offering, rollback
from splice.devices.lifecycle import UnitState
from splice.devices.records import Device, Host, Unit
from splice.devices.state import State
from splice.model.card_identity import get_card_identity
from splice.protocol import DeviceReport, Handle

log = logging.getLogger(__name__)
_PCI_ADDRESS = re.compile(r"([0-9a-f]{4,8}):([0-9a-f]{2}):([0-9a-f]{2})\.([0-7])")


def follow_moved_cards(tx: State, host: Host, cards: Sequence[DeviceReport]) -> None:
    """Give each device of `host` the address at which `cards` lists its serial."""
    _mark_repeated_serials(tx, host)
    identity_counts = Counter(map(get_card_identity, cards))
    for card in cards:
        identity = get_card_identity(card)
        if identity is None or identity_counts[identity] > 1 or not _PCI_ADDRESS.fullmatch(card.address):
            continue
        devices = [device for device in tx.devices_with_identity(identity) if device.host == host.uuid]
        if not devices or any(each.serial_is_shared or each.serial_is_repeated or each.imported for each in devices):
            continue
        # Schema 0001 made a second record of a moved card. The record that has holders is the one to keep.
        device = max(devices, key=lambda each: (bool(offering.holders(tx, each)), each.report.address == card.address))
        if device.report.address != card.address and _PCI_ADDRESS.fullmatch(device.report.address):
            _move_device(tx, device, devices, card.address)


def _mark_repeated_serials(tx: State, host: Host) -> None:
    """When one of two cards with the same serial fails, the other must not be taken for it at a new address."""
    devices = [device for device in tx.devices_of(host.uuid) if device.report.serial and not device.missing]
    identity_counts = Counter(get_card_identity(device.report) for device in devices)
    for device in devices:
        if identity_counts[get_card_identity(device.report)] > 1 and not device.serial_is_repeated:
            tx.devices.put(replace(device, serial_is_repeated=True))


def _move_device(tx: State, device: Device, records_of_card: Sequence[Device], new_address: str) -> None:
    other_records = [record for record in records_of_card if record is not device]
    if any(offering.holders(tx, record) and record.report.address == new_address for record in other_records):
        return
    for record in other_records:
        if not offering.holders(tx, record):
            hosts.remove_device(tx, record)
    old_address = device.report.address
    log.warning("%s (serial %s) has moved to %s.", tx.name_of(device), device.report.serial, new_address)
    tx.devices.put(replace(device, report=replace(device.report, address=new_address), updated=tx.clock()))
    for deployable in tx.deployables_of(device.uuid):
        key = deployable.report.key.replace(old_address, new_address)
        tx.deployables.put(replace(deployable, report=replace(deployable.report, key=key)))
        for unit in tx.units_on(deployable.uuid):
            unit = _move_unit(tx, unit, old_address, new_address)
            if device.holds_data and unit.state is UnitState.CLEANING:
                reason = f"It moved from {old_address} before it was erased. Run `splice device clean` to erase it."
                rollback.quarantine_unit(tx, unit, reason)


def _move_unit(tx: State, unit: Unit, old_address: str, new_address: str) -> Unit:
    handle = unit.handle and _translate_handle(unit.handle, old_address, new_address)
    original_address = unit.moved_from or old_address
    moved_from = original_address if unit.state is UnitState.BOUND and original_address != new_address else None
    if unit.arq and not unit.aside and unit.state is UnitState.BOUND and (arq := tx.arqs[unit.arq]).handle:
        tx.arqs.put(replace(arq, handle=handle, updated=tx.clock()))
    return tx.units.put(replace(unit, handle=handle, attempt=unit.attempt + 1, moved_from=moved_from))


def _translate_handle(handle: Handle, old_address: str, new_address: str) -> Handle:
    """VFs and companion functions keep their routing ID offset from the card's own function."""
    offset = _parse_routing_id(new_address) - _parse_routing_id(old_address)

    def translate_address(address: str) -> str:
        routing_id = max(0, _parse_routing_id(address) + offset)
        return f"{routing_id >> 16:04x}:{routing_id >> 8 & 0xFF:02x}:{routing_id >> 3 & 0x1F:02x}.{routing_id & 7}"

    companions = tuple(map(translate_address, handle.companions))
    return replace(handle, address=handle.address and translate_address(handle.address), companions=companions)


def _parse_routing_id(address: str) -> int:
    """Return the PCI domain, bus, device and function of `address` as one integer."""
    domain, bus, device, function = (int(field, 16) for field in re.split("[:.]", address))
    return domain << 16 | bus << 8 | device << 3 | function
