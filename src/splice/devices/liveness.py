"""Which agents are there, and waking them when they have work."""

import asyncio
import math
import time
from collections.abc import Callable
from hashlib import blake2b

import msgspec
from more_itertools import chunked
from msgspec.structs import replace

from splice.devices import adoption, agent_fencing, hosts, units
from splice.devices.records import Device, Host, Unit
from splice.devices.state import State
from splice.hosting import GuestTask, HostWork
from splice.model.errors import Unauthenticated, Unavailable
from splice.store import heartbeats

LONGEST_POLL = 20.0
# After so many answers in quick succession, a host gets one in so many seconds, and takes several changes in one pass.
_AT_ONCE, _SPACING = 25, 0.02
_SILENCED_AT_ONCE = 25  # each takes a millisecond, during which no request is served


class Liveness:
    """Heartbeats stay outside the ledger. Only a host's falling silent or coming back is a write."""

    def __init__(
        self,
        state: State,
        silent_after: float,
        guests: Callable[[str], tuple[GuestTask, ...]],
        monotonic: Callable[[], float] = time.monotonic,
    ) -> None:
        self._state, self._silent_after, self._guests = state, silent_after, guests
        self._monotonic = monotonic
        self._checked = monotonic()
        self._heard: set[str] = set()  # since the last check
        self._last_changes: dict[str, tuple[float | None, float]] = {}  # by host: its heartbeat, and since when
        self._waiting: dict[str, list[asyncio.Future[None]]] = {}
        self._told: dict[str, str] = {}  # by host: the version that its last poll got, until it is woken
        self._paced: dict[str, float] = {}  # by host: until when its answers would have lasted, evenly spaced
        self._closed = False
        state.units.watchers.append(self._changed_on_host)
        state.devices.watchers.append(self._changed_on_host)
        state.hosts.watchers.append(self._host_changed)

    def _changed_on_host(self, old: Unit | Device | None, new: Unit | Device | None) -> None:
        if record := new or old:
            self.wake(record.host)

    def _host_changed(self, old: Host | None, new: Host | None) -> None:
        if old and new and (old.reported, old.challenger_id) != (new.reported, new.challenger_id):
            self.wake(new.uuid)

    def wake(self, host: str) -> None:
        self._told.pop(host, None)
        for poll in self._waiting.pop(host, ()):
            if not poll.done():
                poll.set_result(None)

    def hear(self, uuid: str) -> None:
        self._heard.add(uuid)

    async def work(self, uuid: str, seen: str) -> HostWork:
        """A host's tasks, as soon as they differ from the version that it has seen, or after a wait."""
        self.hear(uuid)
        if self._state.hosts[uuid].silent and self._state.hosts[uuid].reported:
            await self._state.store.write(hosts.set_silent, self._state, {uuid: False})
        loop = asyncio.get_running_loop()
        # Thousands wait at once, so each keeps only a future and a timer. They end in groups, on a warm cache.
        wait = min(LONGEST_POLL, self._silent_after / 3)
        timer = loop.call_at(math.ceil((loop.time() + wait) * 10) / 10, self.wake, uuid)
        deadline = loop.time() + wait * 0.9
        try:
            if seen and (pause := self._paced.get(uuid, 0) - _AT_ONCE * _SPACING - loop.time()) > 0:
                await asyncio.sleep(pause)
            if self._told.pop(uuid, None) == seen and not self._closed:
                await self._woken(uuid)
            while (work := await self._work(uuid)).version == seen and not self._closed and loop.time() < deadline:
                del work
                await self._woken(uuid)
        finally:
            timer.cancel()
        self._told[uuid], self._paced[uuid] = work.version, max(self._paced.get(uuid, 0), loop.time()) + _SPACING
        return work

    def _woken(self, uuid: str) -> asyncio.Future[None]:
        self._waiting.setdefault(uuid, []).append(poll := asyncio.get_running_loop().create_future())
        return poll

    async def _work(self, uuid: str) -> HostWork:
        state = self._state
        while not (position := state.store.position):  # it is reconnecting, and memory may be out of date
            await state.store.fresh()
        if not (host := state.hosts.get(uuid)):
            raise Unauthenticated("The database was restored from a backup that lacks this host. Enrol it again.")
        guests = self._guests(uuid)
        if not host.reported:  # a guest's devices may turn out to have moved, or to be someone else's
            guests = tuple(replace(guest, order=None) for guest in guests)
        content = units.tasks(state, uuid), not host.reported, adoption.spared(state, uuid)
        encoded = msgspec.json.encode((content, guests, position.epoch))
        return HostWork(
            blake2b(encoded, digest_size=8).hexdigest() + agent_fencing.build_challenge_suffix(host),
            *content,
            host=uuid,
            epoch=position.epoch,
            revision=position.revision,
            report_sequence=host.report_sequence if state.devices_of(uuid) else None,
            guests=guests,
        )

    async def check(self, judge: bool) -> None:
        """Share heartbeats with the other servers. With `judge`, withhold the hosts that no server has heard from."""
        state, now = self._state, self._monotonic()
        # While this server was stalled or the database was unreachable, agents could not be heard.
        if not judge or now > self._checked + max(2, self._silent_after / 2):
            self._last_changes = {}
        self._checked = now
        heard, self._heard = self._heard, set()
        if not state.hosts.rows:
            return
        try:
            await heartbeats.record_heartbeats(state.store.aside, heard)
            if not judge:
                return
            values = await heartbeats.read_heartbeats(state.store.aside)
        except Unavailable:
            self._last_changes = {}
            self._heard |= heard
            raise
        for batch in chunked(self._find_overdue_hosts(values, now), _SILENCED_AT_ONCE):
            if still_overdue := {uuid: True for uuid in batch if uuid not in self._heard}:
                await state.store.write(hosts.set_silent, state, still_overdue)
            if self._monotonic() > now + 1:  # the rest at the next check, with what has been heard by then
                break

    def _find_overdue_hosts(self, values: dict[str, float], now: float) -> list[str]:
        """Return the hosts that are not yet silent, and whose heartbeat in `values` has stopped changing."""
        previous_changes, self._last_changes = self._last_changes, {}
        for host in self._state.hosts.rows.values():
            if not (host.silent or host.retired):
                value, previous = values.get(host.uuid), previous_changes.get(host.uuid)
                self._last_changes[host.uuid] = previous if previous and previous[0] == value else (value, now)
        return [uuid for uuid, (_, since) in self._last_changes.items() if now - since >= self._silent_after]

    def close(self) -> None:
        """End every poll, so that the server can stop."""
        self._closed = True
        for host in list(self._waiting):
            self.wake(host)
