"""What recent claims asked for, and so how much of what is free is likely to be used. The unit is one device."""

from bisect import bisect
from collections import Counter, defaultdict
from functools import lru_cache
from itertools import accumulate

from splice.model.budget import Shapes, Space, Terms, union
from splice.model.forest import Forest
from splice.model.level import Fill, level
from splice.model.provider import OWNER
from splice.model.standing import levels

_CELLS, _SIZES = 1024, 32  # bounds on the work for one kind of device


@lru_cache(1024)
def _size(shapes: Shapes, terms: Terms, name: str) -> float:
    """The share of a device that one unit takes. Each mode numbers the slots in its own way."""
    placements = dict(shapes)
    mode = next((each for each in terms.modes if name in each), placements)
    slots = union(each for shape in mode for each in placements.get(shape, ()))
    return placements[name][0].bit_count() / slots.bit_count()


class Demand:
    def __init__(self, forest: Forest) -> None:
        self._sizes: defaultdict[str, Counter[int]] = defaultdict(Counter)  # by class: amounts taken from one device
        self._sets: defaultdict[str, Counter[int]] = defaultdict(Counter)  # by class: whole devices taken together
        ratios: defaultdict[str, defaultdict[float, float]] = defaultdict(lambda: defaultdict(float))
        everything = 0.0
        for allocations in forest.recent.values():
            others, whole, share = dict[str, int](), dict[str, int](), 0.0
            for uuid, amounts in allocations.items():
                if (provider := forest.providers.get(uuid)) and OWNER in provider.traits:
                    for name, _, total in levels(level(provider).fill or ()):
                        if amount := amounts.get(name):
                            self._sizes[name][amount] += 1
                            whole[name] = whole.get(name, 0) + (amount == total)
                            share += amount / total / len(amounts)
                else:
                    others |= {name: others.get(name, 0) + amount for name, amount in amounts.items()}
            for name, count in whole.items():
                self._sets[name][count] += 1
            for name, amount in others.items() if share else ():
                if amount:
                    ratios[name][amount / share] += share
            everything += share
        # For each other class: the amounts that came with one device, and sums over those from each on.
        self._ratios = {
            name: (
                steps := sorted(weights),
                [*accumulate((weights[each] / everything for each in steps[::-1]), initial=0.0)][::-1],
                [*accumulate((weights[each] / everything / each for each in steps[::-1]), initial=0.0)][::-1],
            )
            for name, weights in ratios.items()
        }
        self.usable = lru_cache(2**14)(self._usable)
        self.leftover = lru_cache(2**10)(self._leftover)
        self._gaps = lru_cache(256)(self._work_out_gaps)

    def knows(self, device: Fill) -> bool:
        return any(name in self._sizes for name, _, _ in levels(device))

    def _usable(self, device: Fill) -> float:
        """The share of a device that requests like the recent ones can still have."""
        if not (shapes := levels(device)):
            return 0.0
        if isinstance(device, Space):  # every shape counts a little, since one may be asked for the first time
            # Its demand counts by its size, and so does each unit that fits.
            weights = [
                (1 + sum(self._sizes.get(name, {}).values())) * _size(device.shapes, device.terms, name) ** 2 * most
                for name, _, most in shapes
            ]
            return sum(w * room / most for w, (_, room, most) in zip(weights, shapes, strict=True)) / sum(weights)
        return sum(self._gap(*each) for each in shapes) / len(shapes)

    def _gap(self, name: str, free: int, total: int) -> float:
        if name not in self._sizes:
            return free / total
        cells = min(total, _CELLS)
        return self._gaps(name, total, cells)[free * cells // total] / cells

    def _work_out_gaps(self, name: str, total: int, cells: int) -> list[float]:
        """For each size of gap, how much of it is filled if it takes each request that fits.

        It waits for one about as long as the recent claims took to come, so rare sizes count for less.
        """
        common = self._sizes[name].most_common(_SIZES)
        sizes = sorted((-(-amount * cells // total), count) for amount, count in common if amount <= total)
        everyone, filled = sum(count for _, count in sizes), [0.0]
        for gap in range(1, cells + 1):
            gained, fitting = 0.0, 0
            for size, count in sizes:
                if size > gap:
                    break
                gained += count * (size + filled[gap - size])
                fitting += count
            filled.append(fitting and gained / (fitting + (everyone - fitting) / everyone))
        return filled

    def _leftover(self, name: str, whole: int) -> float:
        """Of a host's whole devices, how many are left over by requests for several together."""
        if name not in self._sets:
            return 0.0
        return sum(n * (whole % size) for size, n in self._sets[name].items() if size) / self._sizes[name].total()

    def stranded(self, name: str, free: int, devices: float) -> float:
        """How many of a host's free devices will find too little of another class, such as CPUs, beside them."""
        if devices <= 0 or name not in self._ratios:
            return 0.0
        steps, shares, served = self._ratios[name]
        first = bisect(steps, free / devices)
        return devices * shares[first] - free * served[first]
