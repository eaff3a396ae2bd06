"""What the whole fleet is doing, counted again only for the hosts that have changed."""

import asyncio
import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Literal

from more_itertools import iter_except
from msgspec import Struct

from splice.devices import health, history, offering, serving, stock
from splice.devices.lifecycle import UnitState
from splice.devices.records import Deployable, Device, Host, Unit
from splice.devices.state import State
from splice.ledger.turns import in_turns
from splice.model.budget import interned
from splice.model.kinds import DEFAULT_CLASSES
from splice.model.provider import Provider

Condition = Literal["free", "used", "cleaning", "quarantined", "disabled", "missing", "unavailable"]
Tone = Literal["free", "part", "held", "cleaning", "broken", "off"]
UNIT_STATES = ("free", "held", "cleaning", "quarantined", "withheld")


class Card(Struct, frozen=True, cache_hash=True):
    kind: str
    condition: Condition
    tone: Tone
    units: tuple[tuple[tuple[str, str], int], ...]  # by class and one of UNIT_STATES
    failure: health.Cause | None
    model: str  # VENDOR_ID:PRODUCT_ID

    @property
    def is_held(self) -> bool:
        return any(status == "held" for (_, status), _ in self.units)


class Tally(Struct, frozen=True, cache_hash=True):
    """Hosts that look alike share one."""

    status: str
    cards: tuple[Card, ...]  # by address
    has_failed: bool  # the host itself


def host_status(host: Host) -> Literal["up", "silent", "drained", "waiting"]:
    return "silent" if host.silent else "drained" if host.drained else "waiting" if host.waiting else "up"


def card(state: State, device: Device) -> Card:
    counts: dict[tuple[str, str], int] = {}
    for part in state.deployables_of(device.uuid):
        provider = state.providers[part.provider]
        holds = provider.budget.holds if provider.budget else ()
        failed = {u.slots for u in state.units_on(part.uuid) if u.state is UnitState.QUARANTINED} if holds else ()
        for hold in holds:
            key = hold.shape, "quarantined" if hold.slots in failed else "cleaning" if hold.dirty else "held"
            counts[key] = counts.get(key, 0) + 1
        for name, inventory in provider.inventories.items():
            mine = [hold for hold in holds if hold.shape == name]
            free = 0 if provider.detached else inventory.capacity - sum(hold.claim is not None for hold in mine)
            free, total = stock.share(state, part, name) if serving.companions(state, name) else (free, inventory.total)
            for key, n in (((name, "free"), free), ((name, "withheld"), total - len(mine) - free)):
                if n > 0:
                    counts[key] = counts.get(key, 0) + n
    present = {status for _, status in counts}
    condition: Condition
    tone: Tone
    if device.missing or "quarantined" in present:
        condition, tone = "missing" if device.missing else "quarantined", "broken"
    elif device.disabled:
        condition, tone = "disabled", "off"
    elif "held" in present:
        condition, tone = "used", "part" if "free" in present else "held"
    elif "cleaning" in present:
        condition, tone = "cleaning", "cleaning"
    elif "free" not in present or offering.hindrance(state, device):
        condition, tone = "unavailable", "off"
    else:
        condition, tone = "free", "free"
    failure, report = health.get_failure(state, device), device.report
    if failure or state.hosts[device.host].silent:  # the last report of a silent host proves nothing
        tone = "broken"
    cause, model = failure.cause if failure else None, f"{report.vendor_id}:{report.product_id}"
    return interned(Card(report.kind, condition, tone, tuple(counts.items()), cause, model))


def cards_of(state: State, host: str) -> list[Device]:
    return sorted(state.devices_of(host), key=lambda device: device.report.address)


class Census:
    """Await `settle` before reading."""

    def __init__(self, state: State) -> None:
        self._state = state
        self.tallies: dict[str, Tally] = {}  # by host
        self.oldest: dict[str, dict[UnitState, float]] = {}  # by host: since when a unit has waited in each state
        self.alike = Counter[Tally]()  # how many hosts have each
        self._names: dict[str, str] = {}
        self._order: list[str] | None = None
        self._counting = asyncio.Lock()
        self._stale: set[str] = set()  # hosts, and providers that stand for their hosts
        state.hosts.watchers.append(self._changed)
        state.providers.watchers.append(self._changed)
        state.devices.watchers.append(self._changed_on_host)
        state.units.watchers.append(self._changed_on_host)
        state.deployables.watchers.append(self._part_changed)

    def _changed(self, old: Host | Provider | None, new: Host | Provider | None) -> None:
        if record := new or old:
            self._stale.add(record.uuid)

    def _changed_on_host(self, old: Device | Unit | None, new: Device | Unit | None) -> None:
        if record := new or old:
            self._stale.add(record.host)

    def _part_changed(self, old: Deployable | None, new: Deployable | None) -> None:
        if old and (device := self._state.devices.get(old.device)):
            self._stale.add(device.host)

    async def settle(self) -> None:
        """Count what had changed when this was called. Other requests are served meanwhile."""
        state, due, self._stale = self._state, self._stale, set()
        try:
            async with self._counting:
                done = set()
                async for uuid in in_turns(iter_except(due.pop, KeyError)):
                    if part := state.deployable_with_provider(uuid):
                        uuid = state.devices[part.device].host
                    if uuid not in done:
                        done.add(uuid)
                        self._count(uuid)
        finally:
            self._stale |= due

    def _count(self, uuid: str) -> None:
        state = self._state
        if old := self.tallies.pop(uuid, None):
            self.alike[old] -= 1
            if not self.alike[old]:
                del self.alike[old]
        self.oldest.pop(uuid, None)
        if (host := state.hosts.get(uuid)) is None or host.retired:
            if self._names.pop(uuid, None):
                self._order = None
            return
        if self._names.get(uuid) != host.name:
            self._names[uuid], self._order = host.name, None
        cards = tuple([card(state, device) for device in cards_of(state, uuid)])
        self.tallies[uuid] = tally = interned(Tally(host_status(host), cards, bool(health.get_host_failure(host))))
        self.alike[tally] += 1
        for unit in state.units_on(uuid):
            if unit.state is not UnitState.BOUND:
                times, since = self.oldest.setdefault(uuid, {}), history.began(unit)
                times[unit.state] = min(since, times.get(unit.state, since))

    def in_order(self) -> list[str]:
        """The hosts by name, with gpu-2 before gpu-10."""
        if self._order is None:
            self._order = sorted(self._names, key=lambda uuid: re.sub(r"\d+", _padded, self._names[uuid]))
        return self._order

    def statuses(self) -> Counter[str]:
        return _total((tally.status, n) for tally, n in self.alike.items())

    def count_failed_hosts(self) -> int:
        return sum(count for tally, count in self.alike.items() if tally.has_failed)

    def cards(self) -> Counter[Card]:
        return _total((each, n) for tally, n in self.alike.items() for each in tally.cards)


def units(cards: Counter[Card]) -> dict[str, Counter[str]]:
    """By class, the most used first, and then by state."""
    classes: dict[str, Counter[str]] = {}
    for each, times in cards.items():
        for (name, status), n in each.units:
            classes.setdefault(name, Counter())[status] += n * times
    return dict(sorted(classes.items(), key=lambda each: (-each[1]["held"], each[0])))


def select_cards(cards: Collection[Card], resource_class: str) -> frozenset[Card]:
    """Return those of `cards` that have `resource_class`, or all of them if that is empty.

    A device that has failed since before its first report has no classes. It is taken to have those of the other
    devices of its model, or else the default class of its kind.
    """
    if not resource_class:
        return frozenset(cards)
    model_classes: dict[str, set[str]] = {}
    for each in cards:
        model_classes.setdefault(each.model, set()).update(name for (name, _), _ in each.units)

    def has_class(card: Card) -> bool:
        if card.units:
            return any(name == resource_class for (name, _), _ in card.units)
        return resource_class in (model_classes[card.model] or [DEFAULT_CLASSES.get(card.kind)]) and bool(card.failure)

    return frozenset(filter(has_class, cards))


def _total[H](amounts: Iterable[tuple[H, int]]) -> Counter[H]:
    total = Counter[H]()
    for key, n in amounts:
        total[key] += n
    return total


def _padded(digits: re.Match[str]) -> str:
    return digits[0].zfill(12)
