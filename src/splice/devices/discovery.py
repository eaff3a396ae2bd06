"""Taking in a host's report. What it says of hardware never ends a claim or a binding."""

import uuid
from collections import Counter

from msgspec.structs import replace

from splice.devices import adoption, cards, duplicates, hosts, offering, readdressing, rollback, units
from splice.devices.records import Deployable, Device, Host
from splice.devices.state import State, new_uuid
from splice.model.budget import Budget
from splice.model.card_identity import is_same_card
from splice.model.errors import Invalid
from splice.model.provider import Provider
from splice.protocol import DeployableReport, DeviceReport, Report


def take_report(tx: State, host_uuid: str, report: Report) -> None:
    _check(report)
    rollback.check_version(tx, report.epoch, report.revision)
    hosts.keep_order(tx, host_uuid, "devices", report.sent)
    host = hosts.rename(tx, tx.hosts[host_uuid], report.name)
    host = replace(host, reported=True, silent=False, problem=None, machine_id=report.machine_id)
    host = tx.hosts.put(replace(host, report_sequence=report.sequence, boot_id=report.boot_id))
    rollback.end_superseded_units(tx, host.uuid, report.superseded)
    report = adoption.adopt(tx, host, report)
    readdressing.follow_moved_cards(tx, host, report.devices)
    known = tx.devices_of(host.uuid)
    matched = [(next((d for d in known if is_same_card(d.report, each)), None), each) for each in report.devices]
    present, addresses = {device.uuid for device, _ in matched if device}, {each.address for each in report.devices}
    for device in known:
        if device.uuid not in present:
            held = bool(offering.holders(tx, device))
            if not device.missing:
                device = tx.devices.put(replace(device, missing=True, leaving=held, updated=tx.clock()))
            if not held and (device.report.address in addresses or device.duplicate_of):
                hosts.remove_device(tx, device)
    for old, each in matched:
        _take_device(tx, host, old, each)
    cards.link(tx, host)
    hosts.name_providers(tx, host)
    offering.refresh_host(tx, host)
    offering.attach(tx, host)
    duplicates.compare_with_report(tx, host)


def _check(report: Report) -> None:
    parts = [each for device in report.devices for each in device.deployables]
    for what, values in (("address", [d.address for d in report.devices]), ("key", [each.key for each in parts])):
        if repeated := [value for value, count in Counter(values).items() if count > 1]:
            raise Invalid(f"The report has the {what} {repeated[0]} twice.")
    for part in parts:
        if len({shape.resource_class for shape in part.shapes}) < len(part.shapes):
            raise Invalid(f"The report gives {part.key} two shapes of one resource class.")
        if (region := part.region) and not any(
            shape.resource_class == region.resource_class and shape.placements == (region.slots,)
            for shape in part.shapes
        ):
            raise Invalid(f"The report gives {part.key} a region that is not the one unit of a shape.")


def _take_device(tx: State, host: Host, old: Device | None, report: DeviceReport) -> None:
    facts = replace(report, deployables=(), serial=report.serial or (old.report.serial if old else None))
    device = old or Device(new_uuid(), tx.clock(), tx.next_number("device"), host.uuid, facts)
    if device.missing or device.report != facts:
        device = replace(device, report=facts, missing=False, leaving=False, updated=tx.clock())
    if not old or old.report.serial != facts.serial:
        device = duplicates.check_serial(tx, device)
    tx.devices.put(device)
    if device.duplicate_of and not tx.deployables_of(device.uuid):
        return  # a new deployable would be cleaned, which may erase the data of the other record's holder
    known = {deployable.report.key: deployable for deployable in tx.deployables_of(device.uuid)}
    for part in report.deployables:
        lasting = replace(part, intake=(), confirm=None)
        if deployable := known.pop(part.key, None):
            tx.deployables.put(replace(deployable, report=lasting, missing=False))
        else:
            deployable = add_deployable(tx, host, device, lasting)
            for unit in part.intake:
                units.take_in(tx, deployable, unit.resource_class, unit.slots, part.confirm)
    for deployable in known.values():
        if report.problem or tx.units_on(deployable.uuid) or deployable.provider in tx.forest.used:
            tx.deployables.put(replace(deployable, missing=True))
        else:
            hosts.remove_deployable(tx, deployable)


def add_deployable(tx: State, host: Host, device: Device, report: DeployableReport) -> Deployable:
    """With a provider that offers nothing and is in no tree yet."""
    name = f"{host.name}_{report.key}"
    provider = str(uuid.uuid3(uuid.NAMESPACE_DNS, name))  # as Cyborg derives it
    if tx.providers.get(provider) or tx.deployables.get(provider):
        provider = new_uuid()
    tx.providers.put(Provider(provider, name, provider, tx.clock(), budget=Budget(()), detached=True))
    number = tx.next_number("deployable")
    # One uuid for both, because `openstack accelerator` shows a deployable's and asks for its provider's.
    return tx.deployables.put(Deployable(provider, tx.clock(), number, device.uuid, provider, report))
