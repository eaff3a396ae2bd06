"""One server's ties to its cloud."""

from collections.abc import Awaitable, Callable
from functools import partial

from splice.devices.state import State
from splice.openstack import glance, settings
from splice.openstack.cloud import Cloud
from splice.openstack.events import Events
from splice.openstack.mirror import Mirror
from splice.openstack.sweeper import OrphanSweeper

_GATHER = 0.2  # seconds for which the changes to a provider gather, to go out together


class Link:
    def __init__(self, state: State, cloud: Cloud, nova: settings.Nova, placement: settings.Placement) -> None:
        self._sweeper = OrphanSweeper(state, cloud, nova)
        self.cloud, self.events = cloud, Events(state, cloud, nova.unshelve_wait, self._sweeper)
        self._state, self._nova, self._placement = state, nova, placement
        state.has_glance = True

    def chores(self) -> list[tuple[float, Callable[[], Awaitable[None]]]]:
        """For the server that holds the lease. Should two overlap, they only repeat each other's calls."""
        chores: list[tuple[float, Callable[[], Awaitable[None]]]] = [(0.005, self.events.deliver)]
        chores.append((1, self._sweeper.sweep_if_due))
        chores.append((0.1, partial(glance.fetch, self._state, self.cloud)))
        chores.append((self._nova.sweep_interval, partial(glance.recheck, self._state, self.cloud)))
        if self._state.foreign_placement:
            chores.append((_GATHER, Mirror(self._state, self.cloud.placement, self._placement.repair_interval).step))
        return chores
