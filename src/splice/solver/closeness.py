"""How close the devices of a set are, and which set is the closest. Sets are masks of positions."""

from functools import lru_cache
from itertools import combinations
from math import comb

from splice.model.wiring import LEVELS, Wiring
from splice.solver.matching import positions

_BITS = 16  # for the count of pairs at each level, so that one pair at a level outweighs all at those before it
_ALL_AT_MOST = 70  # subsets are tried one by one, which covers any host of eight devices


@lru_cache(256)
def _rows(wiring: Wiring) -> list[list[tuple[int, int]]]:
    every = range(len(wiring.numa))
    levels = [[wiring.level(one, other) for other in every] for one in every]
    return [[(1 << _BITS * n, (1 << _BITS * (LEVELS - 1 - n)) - 1) for n in row] for row in levels]


@lru_cache(2**15)
def _pairs(wiring: Wiring, devices: int) -> tuple[int, int]:
    if not devices & (devices - 1):
        return 0, 0
    first, *rest = positions(devices)
    row, (far, near) = _rows(wiring)[first], _pairs(wiring, devices ^ 1 << first)
    return far + sum([row[each][0] for each in rest]), near + sum([row[each][1] for each in rest])


def apart(wiring: Wiring, devices: int) -> int:
    """Less for the set with fewer pairs at the worst distance, then at the next."""
    return _pairs(wiring, devices)[0]


def bonds(wiring: Wiring, devices: int) -> int:
    """More for the set with more pairs at the best distance, then at the next."""
    return _pairs(wiring, devices)[1]


def reach(wiring: Wiring, devices: int, others: int) -> int:
    """How far it is from each of `devices` to the nearest of `others`."""
    if not (devices and others):
        return 0
    rows, ends = _rows(wiring), positions(others)
    return sum([min([rows[each][end][0] for end in ends]) for each in positions(devices)])


@lru_cache(2**15)
def closest(wiring: Wiring, free: int, count: int, nics: int) -> int:
    """The `count` of `free` that are least apart, then nearest to `nics`, then leave the most bonds among the rest.

    A large set is split along its worst distance and each side is solved alone. That is exact where links nest.
    """
    if comb(size := free.bit_count(), count) <= _ALL_AT_MOST:
        options = list(map(sum, combinations([1 << each for each in positions(free)], count)))
    else:
        left = _side(wiring, free)
        shares = range(min(count, left.bit_count()), max(0, count - size + left.bit_count()) - 1, -1)
        options = [closest(wiring, left, n, nics) | closest(wiring, free ^ left, count - n, nics) for n in shares]
    least = min(distances := [apart(wiring, each) for each in options])
    tied = [each for each, distance in zip(options, distances, strict=True) if distance == least]
    return min(tied, key=lambda each: (reach(wiring, each, nics), -bonds(wiring, free ^ each)))


def _side(wiring: Wiring, devices: int) -> int:
    """About half of the devices, such that none of them is closer to one of the rest than it must be."""
    members, rows = positions(devices), _rows(wiring)
    worst, left = max(rows[members[0]][each][0] for each in members[1:]), 0
    for one in members:
        grown = left | sum([1 << each for each in members if each == one or rows[one][each][0] < worst])
        if grown == devices or (left and 2 * grown.bit_count() > len(members)):
            break
        left = grown
    return left or 1 << members[0]
