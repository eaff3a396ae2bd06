"""Reducing trees to the few facts that a plan depends on, so that trees which look alike are solved once."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import Any

from msgspec import Struct
from pyroaring import BitMap

from splice.model.budget import Space, union
from splice.model.forest import Forest
from splice.model.memo import Memo
from splice.model.request import Request
from splice.model.tree import HAS_FREE, Stock, Table, Tree, company_mark
from splice.solver.plan import ISOLATION, Part, Plan
from splice.solver.search import Ground

Look = tuple[Any, ...]  # of one table: a value for each of the survey's columns
_EMPTY = Stock((), {})


class _Reading(Struct):
    """The columns from which a need's mask is worked out."""

    fits: list[int]
    marks: list[list[int]]
    barred: list[int]


@lru_cache(2**15)
def _bearing(space: Space, demand: tuple[tuple[str, int], ...]) -> Hashable:
    """Equal for spaces that fit the same parts of a demand. None if the limit of each class says it all."""
    most = {name: count for name, amount in demand if (count := min(amount, space.room(name)))}
    if len(most) < 2 or space.fits(most, tidy=False) is not None:
        return None
    if prod(most.values()) > 16:
        return space
    shares = (dict(zip(most, each, strict=True)) for each in product(*(range(n + 1) for n in most.values())))
    return *most.items(), *[space.fits(share, tidy=False) is None for share in shares]


class _Alike(dict[Space, Space | None]):
    """For each space, the one that stands for all with its bearing."""

    def __init__(self, demand: tuple[tuple[str, int], ...]) -> None:
        self._demand, self._first = demand, dict[Hashable, Space | None]({None: None})

    def __missing__(self, space: Space) -> Space | None:
        self[space] = found = self._first.setdefault(_bearing(space, self._demand), space)
        return found


@lru_cache(2**14)
def _at_most(limits: tuple[int, ...], total: int) -> tuple[int, ...]:
    return tuple([min(limit, total) for limit in limits])


class _Columns:
    """The facts that a plan depends on, and what follows from a tree's."""

    def __init__(self, request: Request, forest: Forest) -> None:
        self.plan = plan = Plan(request, forest)
        needs = dict.fromkeys(plan.needs)
        marks = {mark for need in needs for each in (need.barred, *need.marks) for mark in each}
        marks.update(request.root_required, request.root_forbidden, *(c for p in plan.parts for _, c in p.covers))
        marks.update(*(each for need in needs for each, _ in need.likes))
        self._companies = {part: [company_mark(*each) for each in part.companies] for part in plan.parts}
        self._marks = list(marks.union(*self._companies.values()))
        self._fits = list(dict.fromkeys(resource for need in needs for resource in need.resources))
        self.totals = Counter[str]()
        for need in plan.needs:
            self.totals.update(dict(need.resources))
        self._contested = [name for part in plan.parts for name in part.contested if name != ISOLATION]
        self._layout = ["below"] * any(p.subtrees for p in plan.parts) + ["spaces"] * any(p.rivalry for p in plan.parts)
        self._layout += ["cards"] * any(part.cards for part in plan.parts)
        self._layout += ["wiring"] * any(part.affinities for part in plan.parts)
        keys = [*self._marks, *self._fits, *((name,) for name in self._contested), *self._layout]
        self._column = column = {key: number for number, key in enumerate(keys, 1)}
        self._readings = {
            need: _Reading(
                [column[resource] for resource in need.resources],
                [[column[mark] for mark in each] for each in need.marks],
                [column[mark] for mark in need.barred],
            )
            for need in needs
        }
        self.sets = {each for need in needs for each in need.marks}  # a tree or its pool has one mark of each
        self.sets.update(cover for part in plan.parts for _, cover in part.covers)
        self.sets.update(frozenset([HAS_FREE + name]) for name in self.totals)

    def looks(self, tables: Sequence[Table], alike: _Alike) -> Iterator[Look]:
        columns: list[Any] = [[len(table.ids) for table in tables]]
        columns += [[table.marks.get(mark, 0) for table in tables] for mark in self._marks]
        stocks = {name: [table.stock.get(name, _EMPTY) for table in tables] for name in self.totals}
        for name, amount in self._fits:
            columns.append([s.open if amount <= s.least else s.fitting(amount) for s in stocks[name]])
        for name in self._contested:  # what a provider could give beyond all that is asked does not matter
            total = self.totals[name]
            columns.append(
                [None if total <= s.least or not s.open else _at_most(s.limits, total) for s in stocks[name]]
            )
        if "below" in self._layout:
            columns.append([table.below for table in tables])
        if "spaces" in self._layout:
            columns.append([tuple([(p, one) for p, space in t.spaces if (one := alike[space])]) for t in tables])
        if "cards" in self._layout:
            columns.append([table.cards for table in tables])
        if "wiring" in self._layout:
            columns.append([table.wiring for table in tables])
        return zip(*columns, strict=True)

    def grounds(self, own: Look, pool: Look | None) -> list[Ground] | None:
        """One for each part, with the pool's providers before the tree's own. None if some need has no provider."""
        request, column = self.plan.request, self._column
        for trait in request.root_required:
            if not own[column[trait]] & 1:
                return None
        for trait in request.root_forbidden:
            if own[column[trait]] & 1:
                return None
        look = self._joined(pool, own) if pool else own
        masks: dict[int, int] = {}
        for need, reading in self._readings.items():
            mask = (1 << look[0]) - 1
            for number in reading.fits:
                mask &= look[number]
            for numbers in reading.marks:
                mask &= union([look[number] for number in numbers])
            for number in reading.barred:
                mask &= ~look[number]
            if not mask:
                return None
            masks[id(need)] = mask
        return [self._ground(part, look, masks, look[0] - own[0]) for part in self.plan.parts]

    def _ground(self, part: Part, look: Look, masks: dict[int, int], pooled: int) -> Ground:
        column = self._column
        own = tuple([masks[id(need)] for need in part.needs])
        limits = tuple([self._limits(look, name) for name in part.contested]) if part.contested else ()
        if part.plain:
            return Ground(own, limits)
        links = [look[column["wiring"]].sharing(affinity) for affinity, _ in part.affinities]
        return Ground(
            own,
            limits,
            covers=tuple([union([look[column[trait]] for trait in cover]) for _, cover in part.covers]),
            below=look[column["below"]] if part.subtrees else (),
            cards=look[column["cards"]] if part.cards else (),
            sharing=tuple([(0,) * pooled + tuple([mask << pooled for mask in each]) for each in links]),
            liked=tuple(
                [tuple([union([look[column[m]] for m in each]) for each, _ in wish.likes]) for wish in part.wishes]
            ),
            spaces=look[column["spaces"]] if part.rivalry else (),
            companies=tuple([look[column[mark]] for mark in self._companies[part]]),
            pooled=pooled if part.lone else 0,
        )

    def _limits(self, look: Look, name: str) -> tuple[int, ...]:
        size: int = look[0]
        return (1,) * size if name == ISOLATION else look[self._column[name,]] or (self.totals[name],) * size

    def _joined(self, pool: Look, own: Look) -> Look:
        shift, end = pool[0], 1 + len(self._marks) + len(self._fits)
        look = [shift + own[0], *[low | high << shift for low, high in zip(pool[1:end], own[1:end], strict=True)]]
        look += [self._limits(pool, name) + self._limits(own, name) for name in self._contested]
        if number := self._column.get("below"):
            look.append(pool[number] + tuple([mask << shift for mask in own[number]]))
        if number := self._column.get("spaces"):
            look.append(pool[number] + tuple([(position + shift, space) for position, space in own[number]]))
        if number := self._column.get("cards"):
            look.append(tuple([(position + shift, card << shift) for position, card in own[number]]))
        if number := self._column.get("wiring"):  # no device is in a pool
            look.append(own[number])
        return tuple(look)


_columns = Memo(_Columns)


class Survey:
    """Works a column at a time, which costs a tree some tens of nanoseconds for each."""

    def __init__(self, request: Request, forest: Forest) -> None:
        self._forest, self._columns = forest, _columns(request, forest)
        self.plan, self.grounds = self._columns.plan, self._columns.grounds
        self._pools: dict[Table, Look] = {}
        self._alike = _Alike(tuple(self._columns.totals.items()))

    def shortlist(self) -> BitMap:
        """The trees that the indexes do not rule out."""
        forest, sets = self._forest, self._columns.sets
        roots = [forest.having([trait]) for trait in self.plan.request.root_required]
        return BitMap.intersection(*map(forest.reaching, sets), *roots) if sets else BitMap(forest.trees)

    def looks(self, trees: Sequence[Tree]) -> Iterator[tuple[Look, Look | None]]:
        """Of each tree and its pool."""
        pools = [tree.pool for tree in trees]
        if new := [self._forest.fill(pool) for pool in set(pools).difference(self._pools) if pool.sharers]:
            self._pools.update(zip(new, self._columns.looks(new, self._alike), strict=True))
        return zip(self._columns.looks(trees, self._alike), map(self._pools.get, pools), strict=True)
