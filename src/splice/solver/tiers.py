"""The picks of one search in tiers, from those that meet the most preferences down."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import count, tee
from typing import Any
from weakref import WeakKeyDictionary

from splice.solver import preference
from splice.solver.plan import Part, Pick
from splice.solver.search import Ground, picks

_RECALLED = 2**14  # searches
_firsts: WeakKeyDictionary[Part, dict[Ground, tuple[int, Pick] | None]] = WeakKeyDictionary()
_searches = count(1)


class Tier:
    """The picks of one search that lose equally much of the preferences."""

    def __init__(self, loss: int, first: Pick, picks: Iterator[Pick], later: Iterator[Tier]) -> None:
        self.loss, self.first, self.picks, self._later = loss, first, picks, later

    @cached_property
    def worse(self) -> Tier | None:
        """Ask only when all of this tier has been read: the next reads on from there."""
        return next(self._later, None)


class _Recalled(Tier):
    """One whose first pick an earlier query found. The search is made again only if more is wanted."""

    def __init__(self, loss: int, first: Pick, search: Callable[[], Tier | None]) -> None:
        self.loss, self.first, self._search = loss, first, search

    def __getattr__(self, name: str) -> Any:
        vars(self).update(vars(self._search()))
        return vars(self)[name]


def best_tier(part: Part, ground: Ground, tick: Callable[[], None]) -> Tier | None:
    if ground in (known := _firsts.setdefault(part, {})):
        return _Recalled(*first, partial(_search, part, ground, tick)) if (first := known[ground]) else None
    tier = _search(part, ground, tick)
    known[ground] = (tier.loss, tier.first) if tier else None
    if not next(_searches) % _RECALLED:
        _firsts.clear()
    return tier


def _search(part: Part, ground: Ground, tick: Callable[[], None]) -> Tier | None:
    if not part.wishes:
        replay, trial = tee(picks(part, ground, tick))
        return Tier(0, first, replay, iter(())) if (first := next(trial, None)) else None

    def found() -> Iterator[Tier]:
        for loss, some in preference.tiers(part, ground, tick):
            replay, trial = tee(some)
            if first := next(trial, None):
                yield Tier(loss, first, replay, later)

    later = found()
    return next(later, None)
