"""Identifies the NVMe drives that are erased when ARQs are released."""

from collections.abc import Iterable

from splice.devices.state import State

_MAX_LISTED = 32  # a profile may be in use on every host


def list_drive_names(state: State, arq_uuids: Iterable[str]) -> list[str]:
    """Return the sorted names (HOST_ADDRESS) of the NVMe drives that the ARQs in `arq_uuids` hold, whole or as a VF."""
    devices = (
        state.devices[state.deployables[unit.deployable].device] for uuid in arq_uuids for unit in state.units_of(uuid)
    )
    return sorted({state.name_of(device) for device in devices if device.holds_data})


def format_erase_warning(state: State, arq_uuids: Iterable[str], subject: str = "This") -> str:
    """Return a sentence to append to advice that releases `arq_uuids`, or "" if they hold no drive.

    The sentence begins with a space, and then `subject`, which names the advised action.
    """
    if not (names := list_drive_names(state, arq_uuids)):
        return ""
    listed = ", ".join(names[:_MAX_LISTED]) + f" and {len(names) - _MAX_LISTED} more" * (len(names) > _MAX_LISTED)
    return f" {subject} erases the NVMe drive{'s' * (len(names) > 1)} {listed}: copy the data first."
