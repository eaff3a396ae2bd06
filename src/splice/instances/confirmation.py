"""Confirms a resize or move at its deadline, because until then the instance holds both assignments."""

from msgspec.structs import replace

from splice.instances import erasure, operations
from splice.instances.records import Instance
from splice.instances.state import GuestState


def get_blocking_reason(state: GuestState, instance: Instance) -> str | None:
    """Return why confirming the unconfirmed `instance` could lose data or the guest, and so needs its owner."""
    if instance.stranded:
        return "it never reached its new size or host"
    if drives := erasure.list_erased_drives(state, instance).get("confirm"):
        return f"that would erase {', '.join(drives)}"
    if instance.drift:  # the domain may still use the old assignment
        return f"it {instance.drift}"
    # If the new host is lost, `retire_host` restores the guest on the old assignment.
    return state.get_unknown_reason(instance)


def list_due(state: GuestState) -> list[Instance]:
    """Return the instances to confirm now, and those from an older release that have no deadline yet."""
    now = state.clock()
    return [
        instance
        for instance in state.unconfirmed_instances(True)
        if instance.confirm_at is None
        or (instance.confirm_at <= now and not instance.operation and not get_blocking_reason(state, instance))
    ]


def confirm_due(tx: GuestState) -> None:
    for instance in list_due(tx):
        if instance.confirm_at is None:
            tx.instances.put(replace(instance, confirm_at=tx.clock() + tx.confirm_after))
        else:
            operations.settle(tx, replace(instance, failure=None), keep_new=True)
