"""Keeping a stock Placement in step. Each step compares with what is really there, so the same step repairs."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable
from functools import cache
from typing import Any

import msgspec
from msgspec.structs import asdict

from splice.devices.records import Published
from splice.devices.state import State, best_named
from splice.ledger import names, providers
from splice.model import profile as specs
from splice.model.errors import Unavailable
from splice.model.provider import AS_MDEV, Amounts, Inventory, Provider, beyond_nova, in_order
from splice.openstack import folding
from splice.openstack.not_found import call_provider
from splice.openstack.service import Refused, Service

log = logging.getLogger(__name__)
_BATCH = 64
_RETRY = 3.0
_IN_TURN = 100  # providers that a repair looks at although nothing shows that they have changed
Listing = Callable[[], Awaitable[Any]]


async def claims_on(placement: Service, uuid: str) -> dict[str, Amounts] | None:
    """By consumer, or None if the provider is not there."""
    found = await call_provider(placement, "GET", uuid, "/allocations")
    return None if found is None else {who: each["resources"] for who, each in found["allocations"].items()}


class Mirror:
    def __init__(self, state: State, placement: Service, repair_interval: float) -> None:
        self._state, self._placement, self._interval = state, placement, repair_interval
        self._due: dict[str, float] = {}  # by provider
        self._agreed: dict[str, int] = {}  # the generation there at which nothing was left to do; the oldest first
        self._changed: dict[str, float] = {}  # when each last changed here
        self._touched: set[str] = set()  # since the last step
        self._failing: set[str] = set()
        self._next_repair, self._new_names = 0.0, True
        state.providers.watchers.append(self._provider_changed)
        state.profiles.watchers.append(lambda *_: setattr(self, "_new_names", True))

    def _provider_changed(self, old: Provider | None, new: Provider | None) -> None:
        if (provider := new or old) and provider.budget:
            self._touched.add(provider.uuid)

    async def step(self) -> None:
        now = time.monotonic()
        for uuid in {each for touched in self._touched for each in (touched, *folding.card(self._state, touched))}:
            self._due[uuid], self._changed[uuid] = 0, now  # ahead of repairs
        self._touched.clear()
        listing: Listing = cache(lambda: asyncio.ensure_future(self._placement.call("GET", "/resource_providers")))
        if now >= self._next_repair:
            self._plan_repair((await listing())["resource_providers"], now)
        if self._new_names:
            await self._publish_profiles()
        batch = sorted((uuid for uuid, when in self._due.items() if when <= now), key=self._due.__getitem__)[:_BATCH]
        await asyncio.gather(*(self._attempt(uuid, listing) for uuid in batch))

    def _plan_repair(self, there: Iterable[Any], now: float) -> None:
        """Deleting an allocation leaves the generation as it is, so every provider is also looked at in its turn."""
        self._agreed = dict(list(self._agreed.items())[_IN_TURN:])
        generations, state = {each["uuid"]: each["generation"] for each in there}, self._state
        for uuid in {each.provider for each in state.deployables.all()} | state.published.rows.keys():
            if uuid not in self._agreed or self._agreed[uuid] != generations.get(uuid):
                self._due.setdefault(uuid, now)
        self._next_repair, self._new_names = now + self._interval, True

    async def _publish_profiles(self) -> None:
        """Placement refuses Nova's query for a name that it does not know, even one that is forbidden."""
        profiles = self._state.profiles.all()
        for path, kind in (("traits", "trait"), ("resource_classes", "resources")):
            there = (await self._placement.call("GET", f"/{path}"))[path]
            known = {each if kind == "trait" else each["name"] for each in there}
            await self._create(path, {n for p in profiles for s in p.groups for n in specs.entries(s, kind)} - known)
        self._new_names = profiles != self._state.profiles.all()

    async def _create(self, path: str, wanted: Iterable[str]) -> None:
        for name in wanted:
            if name.startswith("CUSTOM_"):
                await self._placement.call("PUT", f"/{path}/{name}", none_for=[400])

    async def _attempt(self, uuid: str, listing: Listing) -> None:
        del self._due[uuid]
        self._agreed.pop(uuid, None)
        try:
            await self._publish(uuid, listing)
            self._failing.discard(uuid)
        except Unavailable as error:
            raced = isinstance(error, Refused) and providers.CONCURRENT in str(error)
            self._due[uuid] = time.monotonic() + (0 if raced else _RETRY)
            if not raced and uuid not in self._failing:
                self._failing.add(uuid)
                log.warning("Provider %s is not in step with Placement yet. %s", uuid, error)

    async def _publish(self, uuid: str, listing: Listing) -> None:
        state, call, path = self._state, self._placement.call, f"/resource_providers/{uuid}"
        if not state.published.get(uuid):
            if not folding.members(state, uuid):
                return
            await state.store.write(state.published.put, Published(uuid))  # first, so that a crash leaks no provider
        there, new = await call_provider(self._placement, "GET", uuid, "/inventories"), False
        if there is None and (parts := folding.members(state, uuid)):
            await self._hang(parts[0], listing)
            there, new = await call("GET", f"{path}/inventories"), True
        claims = await claims_on(self._placement, uuid) or {}
        if not folding.members(state, uuid) and not claims:
            await call_provider(self._placement, "DELETE", uuid)
            await state.store.write(state.published.drop, Published(uuid))
            return
        generation = await self._publish_traits(uuid, there["resource_provider_generation"], new)
        beyond = any([await self._beyond_nova(uuid, each) for each in folding.members(state, uuid)])
        parts = folding.members(state, uuid)
        present = msgspec.convert(there["inventories"], dict[str, Inventory])
        # A class that we no longer have cannot be removed under its consumers.
        used = {name for amounts in claims.values() for name in amounts}
        wanted = {name: Inventory(each.total, each.total) for name, each in present.items() if name in used}
        wanted |= folding.inventory(state, parts, claims, offered=not beyond)
        if wanted != present:
            await self._create("resource_classes", wanted.keys() - present.keys())
            body = {"inventories": {name: asdict(each) for name, each in wanted.items()}}
            changed = await call("PUT", f"{path}/inventories", body | {"resource_provider_generation": generation})
            generation = changed["resource_provider_generation"]
        if claims.keys() <= {hold.user for each in parts if each.budget for hold in each.budget.holds}:
            self._agreed[uuid] = generation
        else:  # Nova deletes an ARQ before its claim, and we hear nothing of the latter, so look again: soon at first
            now = time.monotonic()
            self._due.setdefault(uuid, now + min(self._interval, max(0.5, now - self._changed.get(uuid, 0))))

    async def _beyond_nova(self, uuid: str, provider: Provider) -> str | None:
        root_traits = None
        if AS_MDEV in provider.traits:
            root = (await self._placement.call("GET", f"/resource_providers/{uuid}"))["root_provider_uuid"]
            root_traits = (await self._placement.call("GET", f"/resource_providers/{root}/traits"))["traits"]
        return beyond_nova(provider.traits, root_traits)

    async def _hang(self, provider: Provider, listing: Listing) -> None:
        roots = [each for each in (await listing())["resource_providers"] if not each["parent_provider_uuid"]]
        if not (deployable := self._state.deployable_with_provider(provider.uuid)):
            raise Unavailable("Its device has just been removed.")
        host = self._state.hosts[self._state.devices[deployable.device].host]
        found = best_named(host.name, roots, lambda root: root["name"])
        if len(found) != 1:
            raise Unavailable(f"It waits for exactly one root provider named {host.name}, and there are {len(found)}.")
        body = {"uuid": provider.uuid, "name": provider.name, "parent_provider_uuid": found[0]["uuid"]}
        await self._placement.call("POST", "/resource_providers", body)

    async def _publish_traits(self, uuid: str, generation: int, new: bool) -> int:
        """Traits that we did not put there are an operator's. They stay, and are copied here."""
        state, path = self._state, f"/resource_providers/{uuid}/traits"
        present = set((await self._placement.call("GET", path))["traits"])
        if not (parts := folding.members(state, uuid)):
            return generation
        ours = in_order(trait for each in parts for trait in each.reported_traits)
        added, before = set(parts[0].traits).difference(ours), state.published.get(uuid) or Published(uuid)
        wanted = (added if new else present.difference(before.traits)).union(ours)
        if wanted != present:
            await state.store.write(state.published.put, Published(uuid, in_order(before.traits + ours)))
            await self._create("traits", wanted - present)
            body = {"traits": sorted(wanted), "resource_provider_generation": generation}
            generation = (await self._placement.call("PUT", path, body))["resource_provider_generation"]
        if before.traits != ours or wanted.difference(ours) != added:
            await state.store.write(_copy_traits, state, Published(uuid, ours), wanted.difference(ours))
        return generation


def _copy_traits(tx: State, published: Published, operators: set[str]) -> None:
    tx.published.put(published)
    if tx.visible(published.uuid):
        known = [name for name in operators if name.startswith("CUSTOM_") or name in tx.traits]
        for name in known:
            names.ensure(tx, tx.traits, name)
        providers.set_traits(tx, published.uuid, known)
