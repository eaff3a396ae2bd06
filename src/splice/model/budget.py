"""Budgets: the slots of a deployable, the shapes that may occupy them, and who has which."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from functools import lru_cache, reduce
from operator import or_

from msgspec import Struct
from msgspec.structs import force_setattr, replace

from splice.model.company import Company

Shapes = tuple[tuple[str, tuple[int, ...]], ...]  # each class with its placements; a placement has a bit for each slot


def union(masks: Iterable[int]) -> int:
    return reduce(or_, masks, 0)


@lru_cache(2**15)
def _first_seen(value: Hashable) -> Hashable:
    return value


def interned[H: Hashable](value: H) -> H:
    """An equal value that is in use already. Thousands of cards of one model then share one copy."""
    return _first_seen(value)  # type: ignore[return-value]


class Terms(Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """What binds a budget's shapes besides their slots."""

    modes: tuple[tuple[str, ...], ...] = ()  # the units that exist at one time are all of one of these
    caps: tuple[tuple[int, tuple[str, ...]], ...] = ()  # the most units that some shapes may have together
    companies: tuple[tuple[Company, tuple[str, ...]], ...] = ()

    def allowance(self, shape: str, present: tuple[str, ...]) -> int | None:
        """How many more of a shape may join these units. None if only slots limit it."""
        if present and self.modes and not any(shape in mode and present[0] in mode for mode in self.modes):
            return 0
        left = (most - sum(map(shapes.__contains__, present)) for most, shapes in self.caps if shape in shapes)
        return min((max(0, each) for each in left), default=None)

    def company(self, shape: str) -> Company | None:
        return next((company for company, shapes in self.companies if shape in shapes), None)


NO_TERMS = Terms()


class Space(Struct, frozen=True, cache_hash=True):
    """Shapes, and the slots that they cannot have. Offers and claims both ask this what fits."""

    shapes: Shapes
    taken: int
    terms: Terms = NO_TERMS
    present: tuple[str, ...] = ()  # the shape of each unit that is held, where the terms depend on it

    def room(self, shape: str) -> int:
        """How many more of one shape fit."""
        return _rooms(self).get(shape, 0)

    @property
    def spare(self) -> int:
        """A measure of how much is left, by which to compare spaces."""
        return sum(_rooms(self).values())

    def fits(self, amounts: Mapping[str, int], tidy: bool = True) -> tuple[tuple[str, int], ...] | None:
        """A placement for each unit asked for, or None. If `tidy`, chosen to leave the most room for all shapes."""
        placements, present = dict(self.shapes), self.present
        for shape, amount in amounts.items():
            if amount > len(placements.get(shape, ())):
                return None
            if (allowed := self.terms.allowance(shape, present)) is not None and amount > allowed:
                return None
            present += (shape,) * amount
        largest_first = sorted(present[len(self.present) :], key=lambda s: (-placements[s][0].bit_count(), s))
        shapes = self.shapes if tidy else tuple([(shape, placements[shape]) for shape in dict.fromkeys(largest_first)])
        return _pack(shapes, self.taken, tuple(largest_first), tidy)


@lru_cache(2**14)
def _rooms(space: Space) -> dict[str, int]:
    rooms = {}
    for shape, placements in space.shapes:
        allowed = space.terms.allowance(shape, space.present)
        if room := min(_room(placements, space.taken), len(placements) if allowed is None else allowed):
            rooms[shape] = room
    return rooms


@lru_cache(8192)
def _room(placements: tuple[int, ...], taken: int) -> int:
    count = 0
    for slots in sorted(placements):  # by highest slot, which is the best order for runs of slots
        if not slots & taken:
            count, taken = count + 1, taken | slots
    return count


@lru_cache(8192)
def _pack(shapes: Shapes, taken: int, units: tuple[str, ...], tidy: bool) -> tuple[tuple[str, int], ...] | None:
    if not units:
        return ()
    placements = dict(shapes)
    if any(_room(placements[shape], taken) < count for shape, count in Counter(units).items()):
        return None
    options = [slots for slots in placements[units[0]] if not slots & taken]
    if tidy and (others := {each for shape, each in shapes if shape != units[0]}):
        options.sort(
            key=lambda slots: -sum(_room(each, taken | slots) * each[0].bit_count() for each in others if each)
        )
    for slots in options:
        if (rest := _pack(shapes, taken | slots, units[1:], tidy)) is not None:
            return ((units[0], slots), *rest)
    return None


class Hold(Struct, frozen=True, omit_defaults=True, gc=False):
    """A unit that is not free. It is free again only when all three reasons have ended."""

    shape: str
    slots: int
    claim: str | None = None  # the consumer whose allocation covers it
    user: str | None = None  # the consumer that it is bound to
    dirty: bool = False


class Budget(Struct, frozen=True, omit_defaults=True):
    shapes: Shapes
    holds: tuple[Hold, ...] = ()
    offline: int = 0  # slots that exist but are not offered
    terms: Terms = NO_TERMS

    def __post_init__(self) -> None:
        if len(self.shapes) > 1:
            force_setattr(self, "shapes", interned(self.shapes))
            force_setattr(self, "terms", interned(self.terms))

    def _without(self, taken: int) -> Space:
        present = sorted(hold.shape for hold in self.holds) if self.terms.modes or self.terms.caps else ()
        return interned(Space(self.shapes, taken, self.terms, tuple(present)))

    @property
    def space(self) -> Space:
        """What can be had now."""
        placements = dict(self.shapes)
        if any(hold.slots not in placements.get(hold.shape, ()) for hold in self.holds):
            return Space(self.shapes, -1)  # the slots were recut under a holder, so any of them may be its hardware
        return self._without(self.offline | union(hold.slots for hold in self.holds))

    def counts(self) -> dict[str, tuple[int, int]]:
        """For each class that has any units: its total (held, and how many more fit) and its reserved."""
        unheld, offered = self._without(union(hold.slots for hold in self.holds)), self.space
        counts = {}
        for shape in dict.fromkeys([*dict(self.shapes), *(hold.shape for hold in self.holds)]):
            claims = [hold.claim for hold in self.holds if hold.shape == shape]
            if total := len(claims) + (more := unheld.room(shape)):
                counts[shape] = total, claims.count(None) + more - offered.room(shape)
        return counts

    def hold(self, slots: int) -> Hold:
        return next(hold for hold in self.holds if hold.slots == slots)

    def amended(self, *changed: Hold) -> Budget:
        """With these holds added, or in place of those on the same slots. A hold without a reason ends."""
        holds = {hold.slots: hold for hold in (*self.holds, *changed)}.values()
        return replace(self, holds=tuple(hold for hold in holds if hold.claim or hold.user or hold.dirty))

    def claimed(self, claims: Mapping[str, Mapping[str, int]]) -> Budget | None:
        """With exactly these amounts for these consumers, or None if they do not fit."""
        wanted = Counter({(who, shape): n for who, amounts in claims.items() for shape, n in amounts.items()})

        def give(hold: Hold, consumers: Iterable[str | None]) -> Hold:
            for consumer in consumers:
                if consumer and wanted[consumer, hold.shape] > 0:
                    wanted[consumer, hold.shape] -= 1
                    return replace(hold, claim=consumer)
            return replace(hold, claim=None)

        # A claim covers what is bound to its consumer first, then what it covered before. What is left over may
        # pass to another consumer of the same call, as when Nova moves an allocation to a migration.
        holds = [h for h in self.holds if h.claim in claims or (h.claim is None and h.user in claims)]
        holds.sort(key=lambda hold: (hold.user not in claims, hold.dirty))
        kept = [give(hold, (hold.user, hold.claim)) for hold in holds]
        passed = [
            give(new, claims) if old.claim and not new.claim else new for old, new in zip(holds, kept, strict=True)
        ]
        budget = self.amended(*passed)
        growth = Counter[str]()
        for (_, shape), amount in wanted.items():
            growth[shape] += amount
        if (placed := budget.space.fits(growth)) is None:
            return None
        return budget.amended(*(give(Hold(shape, slots), claims) for shape, slots in placed))
