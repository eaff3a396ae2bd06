"""How many units deployables have to give."""

from collections import Counter
from collections.abc import Iterable, Sequence

from more_itertools import map_reduce

from splice.devices import cards, serving
from splice.devices.records import Deployable
from splice.devices.state import State
from splice.model import profile as specs


def counts(state: State, deployables: Sequence[Deployable]) -> tuple[dict[str, int], dict[str, int]]:
    """The free and all units by class. A function of several classes counts only as far as its card has the others."""
    free, total = _stock(state, deployables)
    for name in total:
        if others := specs.amounts(serving.companions(state, name)):
            free[name] = total[name] = 0
            for parts in map_reduce(deployables, lambda each: each.parent or each.uuid).values():
                own, whole = _stock(state, parts), _stock(state, cards.components(state, parts[0]))
                for sums, mine, theirs in zip((free, total), own, whole, strict=True):
                    sums[name] += min(mine[name], *(theirs[other] for other in others))
    return dict(free), dict(total)


def _stock(state: State, deployables: Iterable[Deployable]) -> tuple[Counter[str], Counter[str]]:
    free, total = Counter[str](), Counter[str]()
    for deployable in deployables:
        provider, used = state.providers[deployable.provider], state.forest.used.get(deployable.provider, {})
        for name, inventory in provider.inventories.items():
            free[name] += 0 if provider.detached else inventory.capacity - used.get(name, 0)
            total[name] += inventory.total
    return free, total


def share(state: State, part: Deployable, name: str) -> tuple[int, int]:
    """As `counts`, but what the components of a card compete for goes to the first, so that shares add up."""
    parts = cards.components(state, part)
    before, after = (counts(state, parts[:end]) for end in (parts.index(part), parts.index(part) + 1))
    free, total = (new.get(name, 0) - old.get(name, 0) for old, new in zip(before, after, strict=True))
    return free, total
