"""The order of hosts, and the first pick on each. The policy only orders: it adds and removes no candidate."""

import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, groupby, islice, repeat
from operator import itemgetter
from typing import Any
from weakref import WeakKeyDictionary

from more_itertools import chunked
from pyroaring import BitMap

from splice.model.forest import RECENT, Forest
from splice.model.standing import Bay, Resources, Standing
from splice.model.tree import GUARDED, HAS_FREE, ON_DEVICE, Tree
from splice.solver.choice import DIGITS, Chooser, Offer, fitting
from splice.solver.demand import Demand
from splice.solver.effort import Costly
from splice.solver.plan import Masks, Pick, Plan

Rank = tuple[Any, ...]  # less is better
_FRESH = 2000  # standings that one query appraises for the first time; the rest come last until a later query has
PATIENCE = 0.3  # CPU seconds for the order, and as many for the picks. Beyond that they are worse, but not refused
_ALIKE = 4  # trees for each standing, from which it is quicker to sort the standings
_KEPT = 200_000  # appraisals
_UNSEEN: Rank = (1,)
_UNFIT: Rank = (2,)


class _Memory:
    """Appraisals are pure, so they stay true until the demand is counted again."""

    def __init__(self, forest: Forest) -> None:
        self.demand, self.policy = Demand(forest), forest.policy
        self.until = forest.arrivals + min(max(forest.arrivals, 1), RECENT)
        self.ranks: dict[Hashable, dict[Standing, Rank]] = {}
        self.size = 0
        self.offer = lru_cache(2**15)(self._offer)
        self._best = lru_cache(2**14)(lambda bay, asked, masks, held: self.chooser(bay, asked, held).best(masks))
        self.appraisal = lru_cache(2**12)(lambda bay, asked, pick, held: self.chooser(bay, asked, held).appraise(pick))

    def chooser(self, bay: Bay, asked: Sequence[Resources], held: int = 0) -> Chooser:
        return Chooser(bay, asked, self.demand, self.policy == "spread", held)

    def _offer(self, bay: Bay, asked: tuple[Resources, ...], masks: tuple[int, ...], held: int = 0) -> Offer | None:
        masks = fitting(bay, asked, masks)  # the order and the pick ask with different masks, which mostly come to this
        return self._best(bay, asked, masks, held) if all(masks) else None


_memories: WeakKeyDictionary[Forest, _Memory] = WeakKeyDictionary()


def on_devices(plan: Plan, forest: Forest) -> list[int]:
    """The needs that devices may serve."""
    return [
        number
        for number, need in enumerate(plan.needs)
        if need.resources and GUARDED not in need.barred and forest.has(HAS_FREE + ON_DEVICE + need.resources[0][0])
    ]


class Ranker:
    def __init__(self, plan: Plan, forest: Forest, numbers: list[int]) -> None:
        memory = _memories.get(forest)
        if not memory or forest.arrivals >= memory.until or memory.policy != forest.policy:
            memory = _memories[forest] = _Memory(forest)
        self._memory, self._standings, self._numbers = memory, forest.standings, numbers
        self._asked = tuple([plan.needs[number].resources for number in numbers])
        own = {each for group in plan.request.groups for each in group.required}  # unlike aggregates, in a `Bay`
        self._filters = tuple([(plan.needs[number].marks & own, plan.needs[number].barred) for number in numbers])
        self._others: dict[str, int] = {}
        self._beside = plan.request.beside
        self._started = time.thread_time()
        for number, need in enumerate(plan.needs):
            for name, amount in need.resources if number not in numbers else ():
                self._others[name] = self._others.get(name, 0) + amount

    @property
    def spent(self) -> float:
        return time.thread_time() - self._started

    def order(self, trees: BitMap, tick: Callable[[], None]) -> Iterable[int]:
        """The best first, as far as their standings tell, and equal ones by number."""
        if len(trees) < 2:
            return trees
        standings = self._standings
        for number in trees - standings.known:
            standings.__missing__(number)
        if _ALIKE * len(standings.trees_with) > len(trees):
            numbers = list(trees)
            ranks = self._ranks(list(map(standings.__getitem__, numbers)), tick)
            return map(numbers.__getitem__, sorted(range(len(numbers)), key=ranks.__getitem__))
        present = {each: some for each, some in standings.trees_with.items() if some.intersect(trees)}
        ranked = sorted(zip(self._ranks(list(present), tick), present.values(), strict=True), key=itemgetter(0))
        equals = (BitMap.union(*[some for _, some in run]) for _, run in groupby(ranked, itemgetter(0)))
        return chain.from_iterable(some & trees for some in equals)

    def _ranks(self, standings: list[Standing], tick: Callable[[], None]) -> list[Rank]:
        memory = self._memory
        if memory.size > _KEPT:
            memory.ranks, memory.size = {}, 0
        known = memory.ranks.setdefault((self._asked, self._filters, *self._others.items()), {})
        ranks = list(map(known.get, standings, repeat(_UNSEEN)))
        if unseen := [index for index, rank in enumerate(ranks) if rank is _UNSEEN]:
            steps = self._appraise(known, [standings[index] for index in unseen], PATIENCE - self.spent)
            try:
                for _ in steps:
                    tick()
            except Costly as costly:  # a copy of the process would do the rest, and forget it
                costly.groundwork = steps
                raise
            for index in unseen:
                ranks[index] = known.get(standings[index], _UNSEEN)
        return ranks

    def _appraise(self, known: dict[Standing, Rank], standings: list[Standing], seconds: float) -> Iterator[None]:
        """In steps, between which the forest may change."""
        memory = self._memory
        for some in chunked(islice((each for each in standings if each not in known), _FRESH), 8):
            began = time.thread_time()
            for each in some:
                masks = _masks(each.bay.marks, self._filters)
                known[each] = self._rank(each, memory.offer(each.bay, self._asked, masks))
            memory.size += len(some)
            if (seconds := seconds - (time.thread_time() - began)) < 0:
                return
            yield

    def _rank(self, standing: Standing, offer: Offer | None) -> Rank:
        if offer is None:
            return _UNFIT
        stranded, (before, after) = self._memory.demand.stranded, offer.demanded
        strain = room = 0.0
        for name, free, total in standing.others:
            left = max(0, free - self._others.get(name, 0))
            strain += stranded(name, left, after) - stranded(name, free, before)
            room += free / total * (name in self._others)
        if self._memory.policy == "spread":
            return 0, *offer.distance, -offer.spare * bool(self._asked), -room, -offer.slack
        loss = round(offer.loss + strain, DIGITS)
        return 0, *offer.distance, loss, offer.cut, offer.slack, offer.spare, room

    def rank(self, tree: Tree, pick: Pick) -> Rank:
        standing = self._standings[tree.number]
        return self._rank(
            standing, self._memory.appraisal(standing.bay, self._asked, self._own(tree, pick), self._held(tree))
        )

    def _held(self, tree: Tree) -> int:
        if not self._beside:
            return 0
        return sum([1 << position for position, each in enumerate(tree.providers) if each.uuid in self._beside])

    def _own(self, tree: Tree, pick: Pick) -> Pick:
        return tuple([pick[number] - len(tree.pool.ids) for number in self._numbers])

    def ideal(self, tree: Tree, masks: Masks) -> dict[int, int] | None:
        """By need on a device, its best position within these masks. The plan's rules may yet forbid it."""
        pooled, bay = len(tree.pool.ids), self._standings[tree.number].bay
        offer = self._memory.offer(
            bay, self._asked, tuple([masks[number] >> pooled for number in self._numbers]), self._held(tree)
        )
        return {n: p + pooled for n, p in zip(self._numbers, offer.pick, strict=True)} if offer else None

    def best(self, tree: Tree, picks: Iterable[Pick]) -> Pick | None:
        whole = {self._own(tree, pick): pick for pick in reversed(list(picks))}
        offer = self._memory.chooser(self._standings[tree.number].bay, self._asked, self._held(tree)).among(
            list(whole)[::-1]
        )
        return whole[offer.pick] if offer else None


@lru_cache(1024)
def _masks(
    marks: tuple[frozenset[str], ...], filters: tuple[tuple[frozenset[frozenset[str]], frozenset[str]], ...]
) -> tuple[int, ...]:
    return tuple(
        [
            sum(
                [1 << p for p, own in enumerate(marks) if own.isdisjoint(barred) and all(own & each for each in needed)]
            )
            for needed, barred in filters
        ]
    )
