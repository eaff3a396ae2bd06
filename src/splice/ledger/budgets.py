"""The ledger's side of our own devices: binding, withholding and freeing units, with the inventory that follows."""

from collections import Counter
from collections.abc import Iterable

from msgspec.structs import replace

from splice.ledger import names, providers
from splice.ledger.state import Ledger
from splice.model.budget import NO_TERMS, Budget, Hold, Shapes, Terms
from splice.model.company import clash
from splice.model.errors import Conflict
from splice.model.provider import OWNER, Amounts, Consumer, Inventory, Provider, in_order, summed


def budget_of(ledger: Ledger, uuid: str) -> Budget:
    budget = ledger.providers[uuid].budget
    assert budget, "only the providers of devices have budgets"
    return budget


def inventories_of(budget: Budget) -> dict[str, Inventory]:
    return {name: Inventory(total, reserved, 1, total) for name, (total, reserved) in budget.counts().items()}


def store(tx: Ledger, provider: Provider, budget: Budget, raises: bool = False) -> None:
    """Store a budget with the inventory that it implies. The generation rises if asked, or if that changed."""
    inventories = inventories_of(budget)
    if raises or inventories != provider.inventories:
        providers.revise(tx, provider, budget=budget, inventories=inventories)
    else:
        tx.providers.put(replace(provider, budget=budget))


def record(
    tx: Ledger, uuid: str, project: str, user: str, allocations: dict[str, Amounts], kind: str | None = None
) -> None:
    """Store a consumer's next generation, unchecked. One that holds nothing ceases to exist."""
    old = tx.consumers.get(uuid)
    if allocations:
        kind, generation = (kind or old.type, old.generation + 1) if old else (kind, 1)
        tx.consumers.put(Consumer(uuid, project, user, allocations, kind, generation, tx.clock()))
    elif old:
        tx.consumers.drop(old)


def describe(
    tx: Ledger,
    uuid: str,
    shapes: Shapes,
    traits: Iterable[str],
    offline: int,
    terms: Terms = NO_TERMS,
    hints: Iterable[str] = (),
) -> None:
    """Take in what a host reports. Holds stay as they are, and so do the traits that an operator added."""
    provider, reported = tx.providers[uuid], in_order([OWNER, *traits])
    for name, _ in shapes:
        names.ensure(tx, tx.classes, name)
    if reported != provider.reported_traits:
        for name in reported:
            names.ensure(tx, tx.traits, name)
        merged = in_order(set(provider.traits).difference(provider.reported_traits).union(reported))
        provider = providers.revise(tx, provider, traits=merged, reported_traits=reported)
    provider = replace(provider, hints=tuple(hints))
    store(tx, provider, replace(budget_of(tx, uuid), shapes=shapes, offline=offline, terms=terms))


def check_company(tx: Ledger, consumer: str, uuid: str) -> None:
    """Refuse if what a consumer now has on the host of a provider may not be in one guest."""
    if not ((own := tx.providers[uuid].budget) and own.terms.companies):
        return
    units = Counter(
        (hold.shape, company)
        for provider in tx.tree(tx.providers[uuid].root)
        if provider.budget
        for hold in provider.budget.holds
        if consumer in (hold.claim, hold.user) and (company := provider.budget.terms.company(hold.shape))
    )
    if reason := clash(units):
        raise Conflict(f"Consumer {consumer} cannot have these devices together: {reason}.", "incompatible")


def occupy(tx: Ledger, uuid: str, shape: str, consumer: str, project: str, user: str) -> tuple[Hold, bool] | None:
    """Bind a unit under the consumer's claim, or under a new one. Return it and whether the claim is new.

    A clean unit is taken if there is one, else one that is being cleaned. None if there is neither.
    """
    budget = budget_of(tx, uuid)
    holds = [hold for hold in budget.holds if hold.shape == shape]
    spare = [hold for hold in holds if hold.claim == consumer and hold.user != consumer]
    idle = [h for h in holds if not h.user and h.claim in (None, consumer) and not h.slots & budget.offline]
    hold = next((hold for hold in idle if not hold.dirty), None)
    if hold is None and (placed := budget.space.fits({shape: 1})):
        hold = Hold(*placed[0])
    if (hold := hold or max(idle, key=lambda hold: hold.claim == consumer, default=None)) is None:
        return None
    if not spare:
        _adjust(tx, consumer, uuid, shape, 1, project, user)
    elif hold not in spare:  # the claim moves to the better unit
        budget = budget.amended(replace(spare[0], claim=None))
    hold = replace(hold, claim=consumer, user=consumer)
    store(tx, tx.providers[uuid], budget.amended(hold), raises=not spare)
    check_company(tx, consumer, uuid)
    return hold, not spare


def vacate(tx: Ledger, uuid: str, slots: int, with_claim: bool) -> None:
    """End a binding, and the claim if the binding made it. The unit stays withheld until `mark` finds it clean."""
    budget = budget_of(tx, uuid)
    hold = budget.hold(slots)
    if with_claim and hold.claim and hold.claim == hold.user:
        consumer = tx.consumers[hold.claim]
        _adjust(tx, consumer.uuid, uuid, hold.shape, -1, consumer.project, consumer.user)
        hold = replace(hold, claim=None)
    store(tx, tx.providers[uuid], budget.amended(replace(hold, user=None, dirty=True)))


def mark(tx: Ledger, uuid: str, shape: str, slots: int, dirty: bool) -> Hold:
    """Withhold a unit as dirty, or stop doing so. Its claim and binding stay as they are."""
    budget = budget_of(tx, uuid)
    hold = replace(next((hold for hold in budget.holds if hold.slots == slots), Hold(shape, slots)), dirty=dirty)
    store(tx, tx.providers[uuid], budget.amended(hold))
    return hold


def transfer(tx: Ledger, giver: str, taker: str, kind: str) -> None:
    """Add all that one consumer has claimed and bound to what another has. No usage changes."""
    if (old := tx.consumers.get(giver)) is None:
        return
    merged = dict(present.allocations) if (present := tx.consumers.get(taker)) else {}
    for uuid, amounts in old.allocations.items():
        merged[uuid] = summed(merged.get(uuid, {}), amounts)
        if budget := tx.providers[uuid].budget:
            holds = [
                replace(hold, claim=taker, user=hold.user and taker) for hold in budget.holds if hold.claim == giver
            ]
            store(tx, tx.providers[uuid], budget.amended(*holds))
    tx.consumers.drop(old)
    record(tx, taker, old.project, old.user, merged, kind)


def _adjust(tx: Ledger, consumer: str, uuid: str, shape: str, change: int, project: str, user: str) -> None:
    allocations = {}
    if old := tx.consumers.get(consumer):
        allocations, project, user = old.allocations, old.project, old.user
    changed = allocations | {uuid: summed(allocations.get(uuid, {}), {shape: change})}
    record(tx, consumer, project, user, {provider: each for provider, each in changed.items() if each})
