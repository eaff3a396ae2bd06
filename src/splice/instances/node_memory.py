"""The shares that a guest without NUMA nodes takes of its host's nodes.

Such a guest interleaves its memory over the nodes that are charged, so it cannot take what a NUMA guest was promised.
"""

from splice.devices.records import Host
from splice.instances.state import GuestState
from splice.instances.translation import CELL, NODE_MEMORY
from splice.model.request import Group


def split_memory(state: GuestState, host: Host, memory_mb: int) -> dict[int, int] | None:
    """Return MB by node number, over as many nodes as possible, or None if no even division fits.

    A host with one node needs no shares, because its root's MEMORY_MB limits both kinds of guest.
    """
    nodes = state.hypervisors[host.uuid].report.nodes
    if len(nodes) < 2 or not memory_mb:
        return {}
    free_mb, unused_nodes = dict[int, int](), set[int]()
    for node in nodes:
        uuid = host.places[node.number].provider
        if inventory := state.providers[uuid].inventories.get(NODE_MEMORY):
            used_mb = state.forest.used.get(uuid, {}).get(NODE_MEMORY, 0)
            free_mb[node.number] = max(inventory.capacity - used_mb, 0)
            unused_nodes |= set() if used_mb else {node.number}
    numbers = sorted(free_mb, key=lambda number: -free_mb[number])
    for count in range(len(numbers), 0, -1):
        shares = dict(zip(numbers, _divide_evenly(memory_mb, count), strict=False))
        if all(0 < share <= free_mb[number] for number, share in shares.items()):
            return shares
    # The kernel moves on from a full node, which is harmless if the guest has that node to itself.
    shares, remaining_mb = {}, memory_mb
    for index, number in reversed(list(enumerate(numbers))):
        even_share = remaining_mb // (index + 1)
        if free_mb[number] and (even_share <= free_mb[number] or number in unused_nodes):
            shares[number] = min(even_share, free_mb[number])
            remaining_mb -= shares[number]
    return None if remaining_mb else shares


def build_groups(memory_mb: int, node_count: int) -> tuple[Group, ...]:
    """Return request groups that only a host with `node_count` even shares of `memory_mb` can serve."""
    shares = enumerate(filter(None, _divide_evenly(memory_mb, node_count)))
    return tuple(Group(f"node.{index}", {CELL: 1, NODE_MEMORY: share}) for index, share in shares)


def _divide_evenly(total: int, count: int) -> list[int]:
    share, remainder = divmod(total, count)
    return [share + (index < remainder) for index in range(count)]
