"""Every way to place one part of a plan, on providers that are known only by position."""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, combinations, combinations_with_replacement

from msgspec import Struct

from splice.model.budget import Space, union
from splice.solver import kinship
from splice.solver.matching import may_fit, positions
from splice.solver.plan import Masks, Part, Pick


class Ground(Struct, frozen=True):
    """All that a part's search knows of a tree. Trees with equal grounds share one search."""

    masks: tuple[int, ...]
    limits: tuple[tuple[int, ...], ...]  # by contested class, then by position
    covers: tuple[int, ...] = ()
    below: tuple[int, ...] = ()
    cards: tuple[tuple[int, int], ...] = ()
    sharing: tuple[tuple[int, ...], ...] = ()  # by affinity, then by position: those that share such a link with it
    liked: tuple[tuple[int, ...], ...] = ()  # by wish: the positions that meet each of its preferences
    spaces: tuple[tuple[int, Space], ...] = ()
    companies: tuple[int, ...] = ()  # for each of the part's, the positions where it applies
    pooled: int = 0  # how many of the first positions are outside the tree


def picks(part: Part, ground: Ground, tick: Callable[[], None]) -> Iterator[Pick]:
    """Lazily, each pick in which equal needs have ascending positions. `tick` is called at each step."""
    if part.companies:
        return kinship.picks(part, ground.masks, ground.companies, tick, partial(_picks, part, ground, tick))
    return _picks(part, ground, tick, ground.masks)


def _picks(part: Part, ground: Ground, tick: Callable[[], None], masks: Masks) -> Iterator[Pick]:
    if len(part.needs) == 1 and not (part.rivalry or part.affinities):
        return zip(positions(masks[0]))
    return chain.from_iterable(_Search(part, ground, tick).run(masks))


class _Search:
    """Depth first. The first dead end makes it wary: from then on it proves each step possible before taking it."""

    def __init__(self, part: Part, ground: Ground, tick: Callable[[], None]) -> None:
        self.part, self.ground, self.tick = part, ground, tick
        self.room = [list(limits) for limits in ground.limits]
        self.spaces = dict(ground.spaces)
        self.wary = False

    def run(self, masks: Masks) -> Iterator[Iterator[Pick]]:
        if len(self.part.subtrees) > 1:  # drop what no top allows, so that counting sees a shortage of tops
            for members in self.part.subtrees:
                masks = [union(each) for each in zip(*self._under_each_top(masks, members), strict=True)]
                if not masks:
                    return
        for case in self._on_one_provider(masks) if self.part.lone else [masks]:
            for narrowed in self._narrow(case, 0):
                yield from self._place(narrowed, ())

    def _on_one_provider(self, masks: Masks) -> Iterator[Masks]:
        """A case for each provider of the tree, as the only one of it that is used, and one for none."""
        pool = (1 << self.ground.pooled) - 1
        for own in (*(1 << position for position in positions(union(masks) & ~pool)), 0):
            if all(case := [mask & (pool | own) for mask in masks]):
                yield from first_to_have(case, list(range(len(case))), own) if own else [case]

    def _narrow(self, masks: Masks, rule: int) -> Iterator[Masks]:
        """Split into cases that do not overlap, in each of which any pick obeys the rules of the part."""
        part = self.part
        if rule < len(part.subtrees):
            cases = self._under_each_top(masks, part.subtrees[rule])
        elif (number := rule - len(part.subtrees)) < len(part.cards):
            cases = self._on_each_card(masks, *part.cards[number])
        elif (number := number - len(part.cards)) < len(part.covers):
            cases = first_to_have(masks, part.covers[number][0], self.ground.covers[number])
        elif (number := number - len(part.covers)) < len(part.affinities):
            cases = self._linked(masks, part.affinities[number][1], self.ground.sharing[number])
        else:
            yield masks
            return
        for case in cases:
            self.tick()
            if not self.wary or possible(part, self.room, case):
                yield from self._narrow(case, rule + 1)

    def _under_each_top(self, masks: Masks, members: list[int]) -> Iterator[Masks]:
        # An ancestor has a lower position, so among equal needs only the first can be on the top.
        heads = [i for i in members if not self.part.repeats[i]]
        for top in positions(union([masks[i] for i in heads])):
            case = list(masks)
            for i in members:
                case[i] &= self.ground.below[top]
            if all(case):
                yield from first_to_have(case, heads, 1 << top)

    def _on_each_card(self, masks: Masks, top: int, members: list[int]) -> Iterator[Masks]:
        cards = dict(self.ground.cards)
        for position in positions(masks[top]):
            case = list(masks)
            case[top] = 1 << position
            for i in members:
                case[i] &= cards.get(position, case[top])
            if all(case):
                yield case

    def _linked(self, masks: Masks, members: list[int], sharing: Sequence[int]) -> Iterator[Masks]:
        """Every two must share a link. NVLink may join A to B and B to C, but not A to C."""
        reach = union([masks[i] for i in members])
        if not any(reach & ~sharing[position] for position in positions(reach)):
            yield masks
            return
        for position in positions(masks[members[0]]):
            self.tick()
            case = list(masks)
            case[members[0]] = 1 << position
            for i in members:
                case[i] &= sharing[position]
            for i in range(members[0] + 1, len(masks)):
                if not self.part.repeats[i]:
                    break
                case[i] = case[i] >> position << position
            if all(case) and possible(self.part, self.room, case):
                yield from self._linked(case, members[1:], sharing)

    def _place(self, masks: Masks, pick: Pick) -> Generator[Iterator[Pick], None, bool]:
        """Yield the picks that start with `pick`, in batches; return whether there were any."""
        self.tick()
        part, i = self.part, len(pick)
        left = len(masks) - i
        mask = masks[i] >> pick[-1] << pick[-1] if part.repeats[i] else masks[i]
        seats = {p: n for p in positions(mask) if (n := self._seats(pick, p, left))}
        if masks[i:].count(masks[i]) == left and part.needs[i] == part.needs[-1]:  # only equals are left
            if sum(seats.values()) < left:
                self.wary = True
                return False
            if (plenty := min(seats.values()) == left) or max(seats.values()) == 1:
                yield map(pick.__add__, (combinations_with_replacement if plenty else combinations)(seats, left))
                return True
        found, failed = False, set[tuple[object, ...]]()
        for position in seats:
            if failed and self._likeness(masks, pick, position) in failed:
                continue
            longer = (*pick, position)
            self._draw(i, position, -1)
            hopeful = not self.wary or possible(part, self.room, masks, longer)
            worked = hopeful and (yield from self._place(masks, longer))
            self._draw(i, position, 1)
            if worked:
                found = True
            else:
                failed.add(self._likeness(masks, pick, position))
        self.wary |= not found
        return found

    def _draw(self, need: int, position: int, sign: int) -> None:
        for resource, amount in self.part.draws[need]:
            self.room[resource][position] += sign * amount

    def _seats(self, pick: Pick, position: int, most: int) -> int:
        """How many needs like the next one a provider still has room for, up to `most`."""
        for resource, amount in self.part.draws[len(pick)]:
            most = min(most, self.room[resource][position] // amount)
        # One class alone on a provider is bounded by its own limit.
        if (space := self.spaces.get(position)) and (position in pick or len(self.part.needs[len(pick)].resources) > 1):
            amounts = self._amounts(pick, position)
            for count in range(most):
                amounts.update(dict(self.part.needs[len(pick)].resources))
                if space.fits(amounts, tidy=False) is None:
                    return count
        return most

    def _amounts(self, pick: Pick, position: int) -> Counter[str]:
        amounts = Counter[str]()
        for need, chosen in zip(self.part.needs, pick, strict=False):
            if chosen == position:
                amounts.update(dict(need.resources))
        return amounts

    def _likeness(self, masks: Masks, pick: Pick, position: int) -> tuple[object, ...]:
        """Equal for providers that the rest of the search cannot tell apart."""
        space = self.spaces.get(position)
        budget = space and (space, frozenset(self._amounts(pick, position).items()))
        return budget, *[room[position] for room in self.room], *[mask >> position & 1 for mask in masks[len(pick) :]]


def possible(part: Part, room: Sequence[Sequence[int]], masks: Masks, pick: Pick = ()) -> bool:
    """False only if the needs after `pick` cannot all be met."""
    wants: list[list[tuple[int, int]]] = [[] for _ in room]
    floor = pick[-1] if pick else 0
    for i in range(len(pick), len(masks)):
        floor = floor if part.repeats[i] else 0
        for resource, amount in part.draws[i]:
            wants[resource].append((masks[i] >> floor << floor, amount))
    return all(map(may_fit, wants, room, strict=False))


def first_to_have(masks: Masks, needs: Iterable[int], wanted: int) -> Iterator[Masks]:
    """One case for each of `needs`: that it is the first of them whose provider is in `wanted`."""
    rest = list(masks)
    for i in needs:
        if rest[i] & wanted:
            yield [*rest[:i], rest[i] & wanted, *rest[i + 1 :]]
            rest[i] &= ~wanted
            if not rest[i]:
                return
