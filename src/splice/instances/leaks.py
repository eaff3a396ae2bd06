"""Finds and releases the claims that older releases leaked when a resize fell back to another host."""

from collections.abc import Iterator

from splice.devices import arqs
from splice.instances.state import GuestState
from splice.ledger import allocations
from splice.model.provider import Consumer


def list_orphaned_consumers(state: GuestState) -> Iterator[Consumer]:
    """Yield the MIGRATION consumers on Splice's own hypervisors that no assignment of an instance refers to."""
    for consumer in state.migration_consumers(True):
        instance_uuid = state.quotas.guest(consumer.uuid)
        instance = state.instances.get(instance_uuid)
        if instance_uuid == consumer.uuid or (instance and consumer.uuid in (s.consumer for s in instance.seats)):
            continue
        hosts = (state.host_with_root(state.providers[uuid].root) for uuid in consumer.allocations)
        if any(host and state.hypervisors.get(host.uuid) for host in hosts):
            yield consumer


def list_leaked_consumers(state: GuestState) -> list[Consumer]:
    """Return the orphaned consumers that an instance provably made. Any other may belong to a Placement client."""
    return [
        consumer
        for consumer in list_orphaned_consumers(state)
        if state.instances.get(state.quotas.guest(consumer.uuid))
        or any(arq.guest for arq in state.arqs_of_instance(consumer.uuid))
    ]


def release_leaked_consumers(tx: GuestState) -> None:
    """No domain ever had their devices, so no data is lost. The devices are cleaned before they are offered."""
    for consumer in list_leaked_consumers(tx):
        for arq in tx.arqs_of_instance(consumer.uuid):
            arqs.remove(tx, arq)
        if tx.consumers.get(consumer.uuid):
            allocations.deallocate(tx, consumer.uuid)
