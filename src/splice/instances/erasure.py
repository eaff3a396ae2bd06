"""Identifies the NVMe drives that each action on an instance erases."""

from splice.devices import erasure, health
from splice.instances.records import Instance
from splice.instances.state import GuestState


def list_erased_drives(state: GuestState, instance: Instance) -> dict[str, tuple[str, ...]]:
    """Return the drive names by action. An action that erases nothing has no key."""
    drives = {action: erasure.list_drive_names(state, uuids) for action, uuids in _list_arqs(state, instance).items()}
    return {action: tuple(names) for action, names in drives.items() if names}


def format_warning(state: GuestState, instance: Instance, action: str) -> str:
    """Return the sentence to append to advice that recommends `action`, or "" if that erases nothing."""
    subject = "--replace-devices" if action == "replace_devices" else f"A {action}"
    return erasure.format_erase_warning(state, _list_arqs(state, instance).get(action, ()), subject)


def _list_arqs(state: GuestState, instance: Instance) -> dict[str, set[str]]:
    """Return the uuids of the ARQs that each action releases."""
    old = set(instance.seat.arqs if instance.seat else ())
    new = set(instance.new.arqs if instance.new else ())
    if instance.unconfirmed:
        return {"delete": old | new, "confirm": old - new, "revert": new - old}
    return {"delete": old | new, "replace_devices": {uuid for uuid in old if health.list_failed_devices(state, [uuid])}}
