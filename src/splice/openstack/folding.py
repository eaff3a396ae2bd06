"""What a stock Placement is shown of our providers. It knows neither budgets nor composite cards.

A card of several components is folded: each NIC is one provider, with the classes and traits of the accelerators too.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from splice.devices import cards, serving
from splice.devices.state import State
from splice.model import profile as specs
from splice.model.budget import Budget, union
from splice.model.provider import Amounts, Inventory, Provider


def card(state: State, uuid: str) -> list[str]:
    """The providers that have resources on the card that this provider is part of."""
    deployable = state.deployable_with_provider(uuid)
    return [each.provider for each in cards.components(state, deployable)] if deployable else [uuid]


def members(state: State, uuid: str) -> list[Provider]:
    """Those that are published under this uuid, its own provider first. None for a part that is folded into others."""
    if not (deployable := state.deployable_with_provider(uuid)):
        return []
    parts = cards.components(state, deployable)
    others = [each for each in parts if not cards.nic_classes(state, each)]
    if deployable not in parts or (deployable in others and others != parts):
        return []
    return [state.providers[each.provider] for each in (deployable, *(() if deployable in others else others))]


def inventory(
    state: State, parts: Sequence[Provider], claims: dict[str, Amounts], offered: bool
) -> dict[str, Inventory]:
    """Whatever is neither free here nor allocated there is reserved."""
    totals, free, bound = Counter[str](), Counter[str](), Counter[tuple[str | None, str]]()
    for provider in parts:
        budget = provider.budget or Budget(())
        for shape in _published(state, budget):
            totals[shape] += replace(budget, holds=(), offline=0).space.room(shape)
            free[shape] += budget.space.room(shape) if offered else 0
        bound.update((hold.user, hold.shape) for hold in budget.holds)
    found = {}
    for shape in totals:
        needed = [shape, *specs.amounts(serving.companions(state, shape))]
        if total := min(totals[name] for name in needed):
            claimed = Counter[tuple[str | None, str]](
                {(who, shape): amounts.get(shape, 0) for who, amounts in claims.items()}
            )
            usable = min(free[name] for name in needed) + (claimed & bound).total()
            found[shape] = Inventory(total, max(0, total - max(claimed.total(), usable)), 1, total)
    return found


def _published(state: State, budget: Budget) -> Iterator[str]:
    """Of shapes that compete for slots only the first, and the functions that stand for it."""
    chosen: list[tuple[int, ...]] = []
    for shape, placements in budget.shapes:
        if placements in chosen if state.function_for(shape) else not union(placements) & union(map(union, chosen)):
            chosen.append(placements)
            yield shape
