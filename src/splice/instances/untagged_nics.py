"""Finds network functions that a guest gets without a port, and so without an enforced MAC address and VLAN."""

from collections import Counter

from splice.instances import seats
from splice.instances.records import Instance, Seat
from splice.instances.state import GuestState


def list_added_classes(state: GuestState, instance: Instance) -> list[str]:
    """Return the resource classes of the untagged network functions that the pending attach or resize adds.

    Those that replace equal ones on the same physical network are not additions. Nor are any that the unchanged
    flavor and attachments give on another host, because they were already allowed.
    """
    old, new = instance.seat, instance.new
    if not (old and new) or (old.flavor == new.flavor and len(new.grants) <= len(old.grants)):
        return []
    added = _count_functions(state, new) - _count_functions(state, old)
    return sorted({resource_class for resource_class, _ in added})


def _count_functions(state: GuestState, assignment: Seat) -> Counter[tuple[str, frozenset[str]]]:
    """Count by resource class and physical network traits."""
    counts = Counter[tuple[str, frozenset[str]]]()
    for uuid in (uuid for grant in assignment.grants if not grant.port for uuid in grant.arqs):
        if (unit := state.unit_with_arq(uuid)) and seats.is_network_function(state, unit):
            traits = state.providers[state.deployables[unit.deployable].provider].traits
            counts[unit.shape, frozenset(trait for trait in traits if trait.startswith("CUSTOM_PHYSNET_"))] += 1
    return counts
