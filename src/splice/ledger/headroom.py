"""How many more of something fit, found by letting the solver fill a copy of each tree.

Trees that look alike share one count, and a tree is looked at again only when it has changed.
"""

import asyncio
import contextvars
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from splice.ledger.budgets import inventories_of
from splice.ledger.state import Ledger
from splice.ledger.turns import in_turns
from splice.model.budget import interned
from splice.model.forest import Forest
from splice.model.provider import MAX_INT, SHARES, Amounts, Consumer, Provider
from splice.model.request import Request
from splice.solver.candidates import TooBroad, solve


class Room(Struct):
    count: int = 0
    hosts: int = 0  # with room for at least one
    uncounted: int = 0  # hosts; while there are any, more may fit


class _Look:
    """Trees whose providers differ only in their names."""

    def __init__(self, key: tuple[Any, ...]) -> None:
        self.key, self.roots = key, set[str]()


class _Count(Struct):
    fits: int = 0  # with no help
    at_most: int = 0  # if the providers that share with the tree had no other takers
    shared: dict[tuple[str, str], int] = {}  # what one takes of those, by provider and class


class _Subject:
    def __init__(self, ways: Sequence[Request]) -> None:
        self.ways, self.classes = ways, {name for way in ways for group in way.groups for name in group.resources}
        self.counts: dict[_Look, _Count] = {}
        self.known: dict[Hashable, _Count] = {}  # by what matters of a look


class Headroom:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._stale = ledger, set[str]()
        self._looks: dict[Hashable, _Look] = {}
        self._look_of: dict[str, _Look] = {}  # by root
        self._subjects: dict[Any, _Subject] = {}
        self._counting: asyncio.Task[None] | None = None

    async def rooms[H](self, wanted: Mapping[H, Sequence[Request]], patience: float) -> dict[H, Room]:
        """Each is a list of requests to try in turn. After `patience` seconds, counting goes on for a later call."""
        if not self._counting:
            self._stale.update(self._ledger.forest.members)
            self._ledger.providers.watchers.append(self._provider_changed)
            self._ledger.consumers.watchers.append(self._consumer_changed)
        old = self._subjects
        self._subjects = subjects = {
            name: old[name] if name in old and old[name].ways == ways else _Subject(ways)
            for name, ways in wanted.items()
        }
        # One that was under way when this was called may have passed a tree that has changed since.
        begun = not self._counting or self._counting.done()
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                if self._counting and not begun:
                    await asyncio.shield(self._counting)
                if not self._counting or self._counting.done():
                    self._counting = asyncio.create_task(self._count(), context=contextvars.Context())
                await asyncio.shield(self._counting)
                return {name: self._room(each) for name, each in subjects.items()}
        unseen = len(self._stale - self._look_of.keys())
        return {name: self._room(each, unseen) for name, each in subjects.items()}

    def _provider_changed(self, old: Provider | None, new: Provider | None) -> None:
        self._stale.update(each.root for each in (old, new) if each)
        if old and new and SHARES in new.traits and (old.inventories, old.traits) != (new.inventories, new.traits):
            self._subjects = {}  # no tree's look shows what others share with it

    def _consumer_changed(self, old: Consumer | None, new: Consumer | None) -> None:
        providers = (self._ledger.providers.get(uuid) for each in (old, new) if each for uuid in each.allocations)
        self._stale.update(each.root for each in providers if each)

    def _room(self, subject: _Subject, unseen: int = 0) -> Room:
        room, left = Room(uncounted=unseen), dict[tuple[str, str], int]()
        for look in self._looks.values():
            if (count := subject.counts.get(look)) is None:
                room.uncounted += len(look.roots)
                continue
            more = max(0, count.at_most - count.fits) * len(look.roots)
            for (uuid, name), amount in count.shared.items():
                more = min(more, left.setdefault((uuid, name), max(0, self._free(uuid).get(name, 0))) // amount)
            for key, amount in count.shared.items():
                left[key] -= more * amount
            fits = count.fits * len(look.roots) + more
            room.count += fits
            room.hosts += len(look.roots) if fits else 0
        return room

    async def _count(self) -> None:
        async for _ in in_turns(self._steps()):
            pass

    def _steps(self) -> Iterator[None]:
        for root in list(self._stale):
            self._look_again(root)
            yield
        subjects = list(self._subjects.values())
        for subject in subjects:
            if len(subject.counts) > 2 * len(self._looks) + 1000:
                subject.counts = {look: count for look, count in subject.counts.items() if look.roots}
                subject.known.clear()
        due = [look for look in self._looks.values() if any(look not in each.counts for each in subjects)]
        for look in sorted(due, key=lambda look: -len(look.roots)):
            for subject in subjects:
                self._count_look(subject, look)
                yield

    def _count_look(self, subject: _Subject, look: _Look) -> None:
        if look in subject.counts:
            return
        place, providers = look.key
        relevant = [
            (arrangement, space if free else None, free)
            for arrangement, space, amounts in providers
            for free in [tuple([each for each in amounts if each[0] in subject.classes])]
        ]
        if (count := subject.known.get(key := (place, *relevant))) is None:
            while (root := next(iter(look.roots), None)) in self._stale:
                self._look_again(root or "")
            if root is None:
                return
            count = subject.known[key] = self._fill(root, subject.ways)
        subject.counts[look] = count

    def _look_again(self, root: str) -> None:
        self._stale.discard(root)
        if before := self._look_of.pop(root, None):
            before.roots.remove(root)
        forest = self._ledger.forest
        forest.settle()
        if tree := forest.by_root.get(root):
            number = {each.uuid: n for n, each in enumerate(tree.providers)}
            providers = [
                (
                    interned((number.get(p.parent or ""), p.traits, p.hints, p.aggregates, p.guarded)),
                    p.budget and p.budget.space,
                    tuple([each for each in self._free(p.uuid).items() if each[1] > 0]),
                )
                for p in tree.providers
            ]
            key = tree.pool.sharers, tuple(providers)
            look = self._look_of[root] = self._looks.get(key) or self._looks.setdefault(key, _Look(key))
            look.roots.add(root)
        if before and not before.roots:
            del self._looks[before.key]

    def _free(self, uuid: str) -> Amounts:
        provider, used = self._ledger.providers.get(uuid), self._ledger.forest.used.get(uuid, {})
        return (
            {name: each.capacity - used.get(name, 0) for name, each in provider.inventories.items()} if provider else {}
        )

    def _fill(self, root: str, ways: Sequence[Request]) -> _Count:
        """`_room` divides what other trees share among the hosts."""
        real, own = self._ledger.forest, self._ledger.tree(root)
        real.settle()
        count = _Count(_Copy(own, root, real.used).fill(ways))
        if roots := {real.providers[uuid].root for uuid in real.by_root[root].pool.sharers}:
            helped = _Copy([*own, *(each for top in roots for each in self._ledger.tree(top))], root, real.used)
            count.at_most, count.shared = helped.fill(ways), helped.shared
        return count


class _Copy:
    """One tree, with those that share with it."""

    def __init__(self, providers: list[Provider], root: str, used: Mapping[str, Amounts]) -> None:
        self.providers, self._root = {each.uuid: each for each in providers}, root
        self._forest, self._made = Forest(self.providers), 0
        self.shared: dict[tuple[str, str], int] = {}
        for each in providers:
            self._forest.provider_changed(None, each)
        self._use({each.uuid: used[each.uuid] for each in providers if each.root == root and each.uuid in used})

    def fill(self, ways: Sequence[Request]) -> int:
        """How many fit, if what is shared never runs out."""
        count = 0
        for way in ways:
            with suppress(TooBroad):
                while taken := self._choose(way):
                    own = {uuid: amounts for uuid, amounts in taken.items() if self.providers[uuid].root == self._root}
                    self.shared |= {(u, name): n for u in taken.keys() - own for name, n in taken[u].items()}
                    if not (times := self._take_all(own)):
                        break
                    count += times
        return count

    def _choose(self, way: Request) -> dict[str, Amounts]:
        answer = solve(self._forest, way, len(self._forest.members))
        found = next((each for each in answer.candidates if each[0].providers[0].uuid == self._root), None)
        return answer.claim(found) if found else {}

    def _take_all(self, taken: dict[str, Amounts]) -> int:
        """Claim the same as often as it fits, and return how often."""
        used, times = self._forest.used, 0
        room = [
            (self.providers[uuid].inventories[name].capacity - used.get(uuid, {}).get(name, 0)) // amount
            for uuid, amounts in taken.items()
            if not self.providers[uuid].budget
            for name, amount in amounts.items()
        ]
        budgets = {uuid: budget for uuid in taken if (budget := self.providers[uuid].budget)}
        if not budgets:
            times = min(room, default=0)
        while budgets and times < min(room, default=MAX_INT):
            self._made += 1
            grown = {u: b for u, each in budgets.items() if (b := each.claimed({str(self._made): taken[u]}))}
            if len(grown) < len(budgets):
                break
            budgets, times = grown, times + 1
        for uuid, budget in budgets.items():
            old = self.providers[uuid]
            self.providers[uuid] = replace(old, budget=budget, inventories=inventories_of(budget))
            self._forest.provider_changed(old, self.providers[uuid])
        self._use({uuid: {name: n * times for name, n in amounts.items()} for uuid, amounts in taken.items() if times})
        return times

    def _use(self, allocations: dict[str, Amounts]) -> None:
        taken = {uuid: dict(+Counter(amounts)) for uuid, amounts in allocations.items()}  # usage may hold zeros
        self._forest.consumer_changed(None, Consumer("", "", "", taken))
