"""Splitting a part's picks into tiers by what they lose of the preferences, the best first."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain, count, groupby
from operator import itemgetter

from msgspec.structs import replace
from pyroaring import BitMap

from splice.model.forest import Forest
from splice.solver.plan import Masks, Part, Pick, Plan
from splice.solver.search import Ground, first_to_have, picks, possible

_Option = tuple[int, Masks]  # a loss, and the masks of a wish's needs with which every pick has that loss


def floors(plan: Plan, forest: Forest, trees: BitMap) -> dict[int, BitMap]:
    """The trees, by the least loss that the indexes leave possible for them."""
    found, weights = {0: trees}, dict[frozenset[str], int]()
    for wish in plan.parts[0].wishes:
        for marks, weight in wish.likes:
            weights[marks] = weights.get(marks, 0) + weight
    for marks, weight in weights.items():
        having, split = forest.reaching(marks), dict[int, BitMap]()
        for floor, some in found.items():
            for loss, these in ((floor, some & having), (floor + weight, some - having)):
                if these:
                    split[loss] = split[loss] | these if loss in split else these
        found = split
    return found


def tiers(part: Part, ground: Ground, tick: Callable[[], None]) -> Iterator[tuple[int, Iterator[Pick]]]:
    """Each loss, ascending, with the picks that have it. There may be none."""
    for loss, cases in groupby(_cases(part, ground, tick), itemgetter(0)):
        yield loss, chain.from_iterable(_picks(part, ground, tick, masks) for _, masks in cases)


def _picks(part: Part, ground: Ground, tick: Callable[[], None], masks: Masks) -> Iterator[Pick]:
    """Equal needs that were given different options are searched as unequal, and then put back in order."""
    repeats = [repeat and masks[i] == masks[i - 1] for i, repeat in enumerate(part.repeats)]
    ground = replace(ground, masks=tuple(masks))
    if repeats == part.repeats:
        return picks(part, ground, tick)
    return (in_order(part, pick) for pick in picks(replace(part, repeats=repeats), ground, tick))


def in_order(part: Part, pick: Sequence[int]) -> Pick:
    """With the positions of equal needs ascending."""
    runs = accumulate([not repeat for repeat in part.repeats])
    return tuple([position for _, position in sorted(zip(runs, pick, strict=True))])


def _cases(part: Part, ground: Ground, tick: Callable[[], None]) -> Iterator[_Option]:
    """An option for every wish, best first. Equal wishes take theirs in order, so no two cases share a pick."""
    options = [
        _options([ground.masks[i] for i in wish.needs], places, [weight for _, weight in wish.likes])
        for wish, places in zip(part.wishes, ground.liked, strict=True)
    ]
    alike = [part.repeats[wish.needs[0]] for wish in part.wishes]
    order = count(0, -1)  # of equal bounds the deepest comes first
    # The bound on the loss, how many wishes are settled, the last one's option, and the masks.
    heap: list[tuple[int, int, int, int, Masks]] = [(sum(each[0][0] for each in options), 0, 0, 0, ground.masks)]
    while heap:
        tick()
        bound, _, settled, last, masks = heapq.heappop(heap)
        if settled == len(options):
            yield bound, masks
            continue
        least = last if alike[settled] else 0
        run = next((n for n in range(settled + 1, len(options)) if not alike[n]), len(options)) - settled
        for number in range(least, len(options[settled])):
            loss, own = options[settled][number]
            case = list(masks)
            for i, mask in zip(part.wishes[settled].needs, own, strict=True):
                case[i] = mask
            for later in range(1, run):  # the rest of the run cannot go back to an earlier option
                case[part.wishes[settled + later].needs[0]] = sum(each[0] for _, each in options[settled][number:])
            if possible(part, ground.limits, case):
                raised = bound + run * (loss - options[settled][least][0])
                heapq.heappush(heap, (raised, next(order), settled + 1, number, case))


def _options(masks: Masks, places: Sequence[int], weights: Sequence[int]) -> list[_Option]:
    """Cases that do not overlap. A preference is met if any of the needs is on one of its places."""
    options: list[_Option] = [(0, masks)]
    for place, weight in zip(places, weights, strict=True):
        met = [(loss, case) for loss, each in options for case in first_to_have(each, range(len(masks)), place)]
        missed = [(loss + weight, [mask & ~place for mask in each]) for loss, each in options]
        options = met + [option for option in missed if all(option[1])]
    return sorted(options, key=itemgetter(0))
