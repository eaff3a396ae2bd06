"""Choosing among the devices of one host, and appraising a choice. Only what is in a `Bay` is known here."""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from splice.model.budget import union
from splice.model.level import Fill
from splice.model.standing import Bay, Resources, levels, spare, taking
from splice.solver.closeness import apart, bonds, closest, reach
from splice.solver.demand import Demand
from splice.solver.matching import positions
from splice.solver.plan import Pick

Want = tuple[Resources, int]  # what one device is to give, and the mask of those that may
_AIMS = 16  # NICs, for each of which the nearest devices are sought
DIGITS = 6  # losses that differ by less are equal


class Offer(Struct, frozen=True):
    pick: Pick  # a position for each want
    distance: tuple[int, int]  # among the devices, and between them and their NICs
    loss: float  # of usable devices
    cut: int  # bonds that are lost among whole devices
    slack: float  # what stays free on the chosen devices
    spare: float  # what is free on all devices of the wanted classes
    demanded: tuple[float, float]  # what is free on devices that recent claims used, before and after


def fitting(bay: Bay, asked: Sequence[Resources], masks: Sequence[int]) -> tuple[int, ...]:
    """Of each mask, the devices that have room for its want."""
    return tuple(
        [
            sum([1 << p for p, each in enumerate(bay.fills) if each and mask >> p & 1 and taking(each, resources)])
            for resources, mask in zip(asked, masks, strict=True)
        ]
    )


class Chooser:
    def __init__(self, bay: Bay, asked: Sequence[Resources], demand: Demand, spread: bool, held: int) -> None:
        self._held = held  # devices that count as chosen, though nothing is taken from them
        self._wiring, self._asked, self._demand, self._spread = bay.wiring, asked, demand, spread
        self._fills = {position: each for position, each in enumerate(bay.fills) if each}
        self._whole = {name: 0 for resources in asked for name, _ in resources}  # by class: devices that are all free
        self._spare = self._demanded = 0.0
        for position, each in self._fills.items():
            share, names = spare(each), [name for name, _, _ in levels(each) if name in self._whole]
            self._spare += share * bool(names or not asked)
            self._demanded += share * demand.knows(each)
            for name in names if share == 1 else ():
                self._whole[name] |= 1 << position
        self._intact = union(self._whole.values()) & ~bay.wiring.nics

    def best(self, masks: Sequence[int]) -> Offer | None:
        """Within masks that `fitting` gave. None if it finds nothing, which does not prove that nothing fits."""
        wants = list(zip(self._asked, masks, strict=True))
        nics = [mask for _, mask in wants if not mask & ~self._wiring.nics]
        held = self._held & self._wiring.nics
        if len(nics) == len(wants):
            aims = [0]
        elif len(nics) == 1:
            aims = [held | 1 << position for position in positions(nics[0])[:_AIMS]]
        else:
            aims = [held | union(nics)]
        return self.among([pick for aim in aims if (pick := self._propose(wants, aim)) is not None])

    def among(self, picks: Sequence[Pick]) -> Offer | None:
        offers = [offer for pick in picks if (offer := self.appraise(pick))]
        if self._spread:
            return min(offers, key=lambda each: (each.distance, -each.slack, each.cut), default=None)
        return min(
            offers, key=lambda each: (each.distance, round(each.loss, DIGITS), each.cut, each.slack), default=None
        )

    def appraise(self, pick: Pick) -> Offer | None:
        after: dict[int, Fill] = {}
        for resources, position in zip(self._asked, pick, strict=True):
            if not (
                (before := after.get(position) or self._fills.get(position)) and (left := taking(before, resources))
            ):
                return None
            after[position] = left
        wiring, demand, chosen = self._wiring, self._demand, union(1 << position for position in after)
        loss, slack, taken = self._broken(chosen), 0.0, 0.0
        for position, left in after.items():
            before = self._fills[position]
            loss += demand.usable(before) - demand.usable(left)
            slack += spare(left)
            taken += (spare(before) - spare(left)) * demand.knows(before)
        together = chosen | self._held
        core = together & ~wiring.nics or together
        distance = apart(wiring, core), self._to_nics(core, together ^ core)
        cut = bonds(wiring, self._intact) - bonds(wiring, self._intact & ~chosen)
        return Offer(pick, distance, loss, cut, slack, self._spare, (self._demanded, self._demanded - taken))

    def _to_nics(self, core: int, nics: int) -> int:
        return reach(self._wiring, core, nics) + reach(self._wiring, nics, core)

    def _broken(self, chosen: int) -> float:
        """How many more devices are of no use to requests for several whole ones."""
        leftover = self._demand.leftover
        return sum(
            leftover(name, (whole & ~chosen).bit_count()) - leftover(name, whole.bit_count())
            for name, whole in self._whole.items()
        )

    def _propose(self, wants: list[Want], nics: int) -> Pick | None:
        """The longest run of equal wants first and NICs last, with `nics` as those that the others should be near."""
        fills, found, chosen = dict(self._fills), dict[Want, list[int]](), self._held
        runs = sorted(Counter(wants).items(), key=lambda run: (not run[0][1] & ~self._wiring.nics, -run[1]))
        for (resources, mask), count in runs:
            if (
                count > 1
                and not chosen & ~self._wiring.nics
                and all(_seats(fills[p], resources, 2) == 1 for p in positions(mask))
            ):
                if count > mask.bit_count():
                    return None
                planned = [1 << each for each in positions(closest(self._wiring, mask, count, nics))]
            else:
                planned = [mask] * count
            for number, options in enumerate(planned):
                if (step := self._step(fills, resources, options, count - number, chosen, nics)) is None:
                    return None
                position, fills[position] = step
                found.setdefault((resources, mask), []).append(position)
                chosen |= 1 << position
        for each in found.values():
            each.sort(reverse=True)
        return tuple([found[want].pop() for want in wants])

    def _step(
        self, fills: dict[int, Fill], resources: Resources, options: int, count: int, chosen: int, nics: int
    ) -> tuple[int, Fill] | None:
        """Where the next of `count` equal wants goes, and what it leaves there."""
        wiring, usable, core = self._wiring, self._demand.usable, chosen & ~self._wiring.nics

        def rank(step: tuple[int, Fill]) -> tuple[float, ...]:
            bit, before, left = 1 << step[0], fills[step[0]], step[1]
            if bit & wiring.nics and core:
                distance = self._to_nics(core, chosen ^ core | bit)
            else:
                distance = apart(wiring, (core or chosen) | bit)
            loss = -spare(left) if self._spread else usable(before) - usable(left) + self._broken(chosen | bit)
            cut = -bonds(wiring, self._intact & ~chosen & ~bit)
            seats = -_seats(before, resources, count)
            return distance, seats, reach(wiring, bit & ~wiring.nics, nics), round(loss, DIGITS), cut, spare(left)

        steps = [(p, left) for p in positions(options) if (left := taking(fills[p], resources))]
        return min(steps, key=rank) if steps[1:] else next(iter(steps), None)


def _seats(device: Fill, resources: Resources, most: int) -> int:
    for count in range(most):
        if (left := taking(device, resources)) is None:
            return count
        device = left
    return most
