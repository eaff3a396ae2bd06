"""Schedules the searches for orphaned ARQs, and releases an ARQ only if two separate sweeps find it orphaned."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from splice.devices.erasure import format_erase_warning
from splice.devices.records import Arq
from splice.devices.state import State
from splice.openstack import orphans, settings
from splice.openstack.cloud import Cloud, Server
from splice.openstack.service import Refused

log = logging.getLogger(__name__)


class OrphanSweeper:
    """Suspected ARQs are kept in memory, so a process that takes over the lease needs two sweeps of its own."""

    def __init__(
        self, state: State, cloud: Cloud, nova: settings.Nova, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._state, self._cloud, self._clock = state, cloud, clock
        self._interval, self._delay = nova.sweep_interval, min(nova.confirmation_delay, nova.sweep_interval)
        self._suspected_arqs: set[Arq] = set()
        self._requested_instances: set[str] = set()
        # A full sweep is due at the start, because servers may have been deleted while Splice was down.
        self._next_full_sweep = self._earliest_next_sweep = clock()

    def request_check(self, instances: Iterable[str]) -> None:
        """Sweep the ARQs of `instances` before the next full sweep is due."""
        self._requested_instances.update(instances)

    async def sweep_if_due(self) -> None:
        """Sweep all instances every `sweep_interval`, and suspected or requested ones after `confirmation_delay`."""
        if self._clock() < self._earliest_next_sweep:
            return
        self._suspected_arqs = {arq for arq in self._suspected_arqs if self._state.arqs.get(arq.uuid) == arq}
        instances = self._requested_instances | {str(arq.instance) for arq in self._suspected_arqs}
        is_full_sweep = self._clock() >= self._next_full_sweep
        if not (is_full_sweep or instances):
            return
        self._requested_instances = set()
        try:
            if is_full_sweep:
                await self._sweep_arqs(self._state.arqs.rows.values())
                await self._cloud.keystone.call("GET", "/")  # logs a wrong login or region before any caller meets it
                self._next_full_sweep = self._clock() + self._interval
            else:
                await self._sweep_arqs(arq for uuid in instances for arq in self._state.arqs_of_instance(uuid))
        finally:
            self._earliest_next_sweep = self._clock() + self._delay

    async def _sweep_arqs(self, arqs: Iterable[Arq]) -> None:
        """Check each instance of `arqs` once. ARQs that were bound without Nova are skipped."""
        neutron_error: orphans.PortsUnknown | None = None
        server_errors: list[Refused] = []
        for instance, held_arqs in orphans.by_instance(arq for arq in arqs if arq.by_nova).items():
            try:
                server = await self._cloud.server(instance)
                await self._check_instance(held_arqs, server, ask_neutron=neutron_error is None)
            except orphans.PortsUnknown as error:  # what Nova alone decides is still released
                neutron_error = error
            except Refused as error:
                if error.answer not in (404, 409, 500):  # these may concern only one server
                    raise
                server_errors.append(error)
                continue
            if server and server.tenant_id and any(arq.project != server.tenant_id for arq in held_arqs):
                await self._state.store.write(_set_project, self._state, instance, server.tenant_id)
        if server_errors:
            log.warning("The sweep skipped %d of Nova's servers. First error: %s", len(server_errors), server_errors[0])
        if neutron_error:
            raise neutron_error

    async def _check_instance(self, held_arqs: Sequence[Arq], server: Server | None, ask_neutron: bool) -> None:
        reasons = await orphans.among(self._state, self._cloud if ask_neutron else None, held_arqs, server)
        self._suspected_arqs.difference_update(arq for arq in held_arqs if arq not in reasons)
        if not reasons:
            return
        await self._cloud.check_sight()
        for arq, reason in reasons.items():
            if arq in self._suspected_arqs:
                await orphans.release_arq(self._state, self._cloud, arq, reason)
            elif self._state.arqs.get(arq.uuid) == arq:
                self._suspected_arqs.add(arq)
                log.warning(
                    "Accelerator request %s appears orphaned, because %s (instance %s). "
                    "It is released if another sweep confirms that, in %g s or later.%s",
                    *(arq.uuid, reason, arq.instance, self._delay),
                    format_erase_warning(self._state, [arq.uuid], "The release"),
                )


def _set_project(tx: State, instance: str, project: str) -> None:
    """Nova binds with the token of whoever evacuates or unshelves, who need not be the owner."""
    for arq in tx.arqs_of_instance(instance):
        tx.arqs.put(replace(arq, project=project))
