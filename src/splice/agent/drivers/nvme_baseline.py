"""Comparing an NVMe drive with its configuration before the last tenant, and restoring its namespaces."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from splice.agent.drive_record import DriveConfiguration, Namespace
from splice.agent.drivers.nvme_cli import Controller
from splice.agent.drivers.nvme_structures import decode_plain_formats
from splice.agent.machine import Fault


def read_configuration(primary: Controller, controller: Controller) -> DriveConfiguration:
    """`controller` is `primary` for a whole drive, or else the VF's."""
    return DriveConfiguration(primary.read_firmware(), primary.identity.capacity_bytes, controller.read_namespaces())


def describe_drive_changes(baseline: DriveConfiguration, current: DriveConfiguration) -> Iterator[str]:
    """Describe the differences that the agent cannot undo."""
    old, new = baseline.firmware, current.firmware
    if new.active != old.active:
        yield f"its firmware is {new.active!r}, not {old.active!r}"
    elif new.after_reset != old.after_reset:
        yield f"its next reset activates firmware {new.after_reset!r}, not {old.after_reset!r}"
    for slot, (old_revision, new_revision) in enumerate(zip(old.slots, new.slots, strict=True), 1):
        if new_revision != old_revision and (old_revision, new_revision) != (old.active, new.active):
            yield f"firmware slot {slot} holds {new_revision!r}, not {old_revision!r}"
    if current.capacity_bytes != baseline.capacity_bytes:
        yield f"its capacity is {current.capacity_bytes} bytes, not {baseline.capacity_bytes}"


def describe_namespaces(namespaces: Sequence[Namespace]) -> str:
    return f"[{', '.join(f'{ns.nsid}: {ns.nsze} blocks of {ns.block_size} bytes' for ns in namespaces)}]"


def is_same_layout(first: Sequence[Namespace], second: Sequence[Namespace]) -> bool:
    """Compare without the ids, which the drive chooses."""
    return [replace(namespace, nsid=0) for namespace in first] == [replace(namespace, nsid=0) for namespace in second]


def attach_all_namespaces(controller: Controller) -> None:
    """Attach every namespace of a whole drive to `controller`, and to no other."""
    own_id = controller.identity.controller_id
    for nsid in controller.list_allocated_ids():
        controller_ids = controller.list_controller_ids(nsid)
        for controller_id in sorted(controller_ids - {own_id}):
            controller.detach_namespace(nsid, controller_id)
        if own_id not in controller_ids:
            controller.attach_namespace(nsid)


def restore_formats(controller: Controller, expected: Sequence[Namespace]) -> None:
    """Give each attached namespace the LBA format and protection information of the `expected` one with its id."""
    formats = {namespace.nsid: (namespace.flbas, namespace.dps) for namespace in controller.read_namespaces()}
    for namespace in expected:
        if formats.get(namespace.nsid) not in (None, (namespace.flbas, namespace.dps)):
            controller.set_format(namespace)


def replace_namespaces(controller: Controller, namespaces: Sequence[Namespace]) -> None:
    """Delete every namespace of a whole drive, then create and attach `namespaces`."""
    _delete_all_namespaces(controller)
    _create_namespaces(controller, namespaces)


def allocate_whole_capacity(controller: Controller) -> None:
    """Replace every namespace with a single one, so that erasing it reaches the blocks of deleted namespaces too."""
    attached_ids = controller.list_attached_ids()  # not every controller identifies the broadcast id
    if not (formats := decode_plain_formats(controller.read_namespace_page(*attached_ids[:1]))):
        raise Fault(f"{controller.address} has unallocated capacity, and no LBA format in which to erase it.")
    flbas, block_size = next(iter(formats.items()))
    _delete_all_namespaces(controller)
    block_count = controller.read_identity().unallocated_bytes // block_size
    _create_namespaces(controller, [Namespace(0, block_count, block_count, flbas, 0, 0, block_size)])


def _delete_all_namespaces(controller: Controller) -> None:
    for nsid in controller.list_attached_ids():
        controller.detach_namespace(nsid, controller.identity.controller_id)
    for nsid in controller.list_allocated_ids():
        controller.delete_namespace(nsid)
    controller.rescan_namespaces()
    controller.wait_for_scan()  # or the kernel may keep an old disk for a reused id


def _create_namespaces(controller: Controller, namespaces: Sequence[Namespace]) -> None:
    for namespace in namespaces:
        controller.create_namespace(namespace)
    attach_all_namespaces(controller)
    controller.rescan_namespaces()
