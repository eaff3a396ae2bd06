"""One card under two hosts: one that was moved, or a machine that enrolled again under another name.

The newer device is withheld, and is not cleaned, until the older record is gone or proves to be another card.
"""

import logging

from msgspec.structs import replace

from splice.devices import hosts, offering, rollback
from splice.devices.lifecycle import UnitState
from splice.devices.records import Device, Host
from splice.devices.state import State
from splice.model.card_identity import get_card_identity, is_same_card

log = logging.getLogger(__name__)


def check_serial(tx: State, device: Device) -> Device:
    """Return `device`, which is new or has a new serial, marked as a duplicate if another host has the same card."""
    others = _list_other_records(tx, device)
    if not others:
        return replace(device, duplicate_of=None)
    if any(other.serial_is_shared for other in others):
        return replace(device, serial_is_shared=True)
    original = max(others, key=lambda other: (bool(offering.holders(tx, other)), not other.duplicate_of))
    log.warning("%s appears to be the same card as %s.", tx.name_of(device), tx.name_of(original))
    _request_report(tx, original.host)
    for deployable in tx.deployables_of(device.uuid) if device.holds_data else ():  # its serial was unreadable before
        for unit in tx.units_on(deployable.uuid):
            if unit.state is UnitState.CLEANING:
                rollback.quarantine_unit(tx, unit, f"It was not erased, because it is also {tx.name_of(original)}.")
    return replace(device, duplicate_of=original.uuid)


def compare_with_report(tx: State, host: Host) -> None:
    """`host` has just reported. A card that it still has cannot also be in another running machine."""
    for device in tx.duplicate_devices(True):
        original = tx.devices.get(device.duplicate_of or "")
        # A dual-ported drive really is in two machines, and its serial is unique by the NVMe specification.
        if not original or original.host != host.uuid or original.missing or original.holds_data:
            continue
        other_host = tx.hosts[device.host]
        if not other_host.silent and (not host.boot_id or host.boot_id != other_host.boot_id):
            tx.devices.put(replace(original, serial_is_shared=True))
            _release_device(tx, replace(device, serial_is_shared=True))


def find_resolved(state: State) -> list[Device]:
    """Return the duplicates whose older record is gone, or has neither a holder nor a host that reports it."""
    return [device for device in state.duplicate_devices(True) if _is_resolved(state, device)]


def release_resolved(tx: State) -> None:
    while resolved := find_resolved(tx):
        device = resolved[0]
        if original := tx.devices.get(device.duplicate_of or ""):
            device = replace(device, disabled=device.disabled or original.disabled)
            hosts.remove_device(tx, original)  # if the card returns there, it is new and is cleaned
        if successor := next((other for other in _list_other_records(tx, device) if not other.duplicate_of), None):
            tx.devices.put(replace(device, duplicate_of=successor.uuid))
            _request_report(tx, successor.host)
        else:
            _release_device(tx, device)


def _list_other_records(state: State, device: Device) -> list[Device]:
    """Return the devices of other hosts that have the serial of `device`, or lacking one, its machine and address."""
    card = device.report
    records = [other for other in state.devices_with_identity(get_card_identity(card)) if other.host != device.host]
    for host in state.hosts_with_machine_id(state.hosts[device.host].machine_id) if card.driver != "fake" else ():
        records += [
            other
            for other in state.devices_of(host.uuid)
            if host.uuid != device.host and not (card.serial and other.report.serial)
            if is_same_card(other.report, card)
        ]
    return records


def _is_resolved(state: State, device: Device) -> bool:
    original = state.devices.get(device.duplicate_of or "")
    if original is None:
        return True
    return (original.missing or state.hosts[original.host].silent) and not offering.holders(state, original)


def _release_device(tx: State, device: Device) -> None:
    offering.refresh(tx, tx.devices.put(replace(device, duplicate_of=None)))
    _request_report(tx, device.host)  # which creates its deployables


def _request_report(tx: State, host_uuid: str) -> None:
    tx.hosts.put(replace(tx.hosts[host_uuid], reported=False))
