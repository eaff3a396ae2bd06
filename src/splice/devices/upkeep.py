"""Work that no request starts. Each step can run on any number of servers at once."""

from msgspec.structs import replace

from splice.devices import arqs, duplicates, hosts, offering, programming
from splice.devices.lifecycle import ArqState
from splice.devices.state import State

ABANDONED_AFTER = 24 * 3600.0


async def tidy(state: State) -> None:
    """Attach providers whose root has come, and remove missing devices that were released."""
    if state.detached(True) or state.leaving(True):
        await state.store.write(_tidy, state)
    if duplicates.find_resolved(state):
        await state.store.write(duplicates.release_resolved, state)
    if programming.overdue(state) or programming.withdrawn(state):
        await state.store.write(programming.expire, state)


def _tidy(tx: State) -> None:
    hosts.reap(tx)
    deployables = [tx.deployable_with_provider(provider.uuid) for provider in tx.detached(True)]
    for uuid in {tx.devices[each.device].host for each in deployables if each}:
        offering.attach(tx, tx.hosts[uuid])


def distrust_hosts(tx: State) -> None:
    """A backup says that units are free and clean which may have been used since. Only their agents know."""
    live = [tx.hosts.put(replace(host, reported=False)) for host in tx.hosts.all() if not host.retired]
    hosts.set_silent(tx, {host.uuid: True for host in live})


def expire_abandoned(tx: State) -> None:
    """Nova leaves ARQs behind when a boot fails before their bind."""
    cutoff = tx.clock() - ABANDONED_AFTER
    for arq in tx.arqs.all():
        if arq.by_nova and arq.state is ArqState.INITIAL and arq.created < cutoff:
            arqs.remove(tx, arq)
