"""Claims: what consumers hold of providers."""

from collections.abc import Mapping, Sequence

from msgspec import UNSET, Struct, UnsetType

from splice.ledger import budgets, inventories, names, providers
from splice.ledger.state import Ledger
from splice.model.errors import Conflict, Invalid, NotFound
from splice.model.provider import Amounts, Consumer, Inventory


class Claim(Struct, frozen=True):
    """All that a consumer is to hold from now on."""

    consumer: str
    project: str
    user: str
    allocations: dict[str, Amounts]
    generation: int | UnsetType | None = UNSET  # as the caller last saw it; None for a new consumer; UNSET: any
    type: str | None = None  # None keeps the type that it has


def allocate(tx: Ledger, claims: Sequence[Claim]) -> None:
    """Replace the allocations of some consumers, all or none. A claim is checked only where it grows."""
    before = {claim.consumer: _consumer(tx, claim) for claim in claims}
    for claim in claims:
        for uuid, amounts in claim.allocations.items():
            if not tx.visible(uuid):
                raise Invalid(f"Allocation for resource provider '{uuid}' that does not exist.")
            names.check_classes(tx, amounts, context=f"Unable to allocate inventory for consumer {claim.consumer}: ")
    growth: dict[tuple[str, str], int] = {}
    touched: dict[str, bool] = {}  # by provider: whether the call raises its generation
    grown: dict[tuple[str, str], None] = {}  # consumer and provider
    for claim in claims:
        old = before[claim.consumer]
        held = old.allocations if old else {}
        for uuid, amounts in held.items():
            touched[uuid] = touched.get(uuid, False) or not claim.allocations
            for name, amount in amounts.items():
                growth[uuid, name] = growth.get((uuid, name), 0) - amount
        for uuid, amounts in claim.allocations.items():
            touched[uuid] = True
            for name, amount in amounts.items():
                growth[uuid, name] = growth.get((uuid, name), 0) + amount
                if amount != (had := held.get(uuid, {}).get(name, 0)):
                    _check_units(tx, uuid, name, amount)
                if amount > had:
                    grown[claim.consumer, uuid] = None
        budgets.record(tx, claim.consumer, claim.project, claim.user, claim.allocations, claim.type)
    for (uuid, name), more in growth.items():
        provider = tx.providers[uuid]
        if more > 0 and not provider.budget and tx.forest.used[uuid][name] > provider.inventories[name].capacity:
            raise _exceeded(uuid, name)
    for uuid, raises in touched.items():
        _follow(tx, uuid, {claim.consumer: claim.allocations.get(uuid, {}) for claim in claims}, raises)
    for consumer, uuid in grown:
        budgets.check_company(tx, consumer, uuid)


def deallocate(tx: Ledger, uuid: str) -> None:
    if (consumer := tx.consumers.get(uuid)) is None:
        raise NotFound(f"No allocations for consumer '{uuid}'")
    tx.consumers.drop(consumer)
    for provider in consumer.allocations:
        _follow(tx, provider, {uuid: {}}, raises=False)


def reshape(tx: Ledger, wanted: Mapping[str, tuple[int, dict[str, Inventory]]], claims: Sequence[Claim]) -> None:
    """Replace inventories (given with each provider's generation) and the allocations on them in one step."""
    for uuid, (generation, _) in wanted.items():
        if not tx.visible(uuid):
            raise Invalid(
                f"Resource provider {uuid} in inventories not found.", "placement.resource_provider.not_found"
            )
        providers.current(tx, uuid, generation)
    for uuid, (_, new) in wanted.items():  # old and new classes side by side, while the allocations move
        provider = tx.providers[uuid]
        if new or provider.budget:
            inventories.replace_all(tx, uuid, new if provider.budget else provider.inventories | new)
    allocate(tx, claims)
    tx.quotas.waive(claim.consumer for claim in claims)  # the guests are there already
    for claim in claims:  # even an amount that stays must suit a new inventory
        for uuid in claim.allocations.keys() & wanted.keys():
            for name, amount in claim.allocations[uuid].items():
                _check_units(tx, uuid, name, amount)
    for uuid, (_, new) in wanted.items():
        if not tx.providers[uuid].budget:
            inventories.replace_all(tx, uuid, new)


def _consumer(tx: Ledger, claim: Claim) -> Consumer | None:
    consumer = tx.consumers.get(claim.consumer)
    expected = consumer.generation if consumer else None
    if claim.generation is not UNSET and claim.generation != expected:
        message = f"consumer generation conflict - expected {expected} but got {claim.generation}"
        raise Conflict(message.replace("None", "null"), providers.CONCURRENT)  # Nova looks for the first three words
    return consumer


def _check_units(tx: Ledger, uuid: str, name: str, amount: int) -> None:
    provider = tx.providers[uuid]
    if provider.budget:
        return
    if (inventory := provider.inventories.get(name)) is None:
        raise Conflict(
            f"Unable to allocate inventory: Inventory for '{name}' on resource provider '{uuid}' is missing."
        )
    if not inventory.allows(amount):
        raise Conflict(
            f"Unable to allocate inventory: {amount} of '{name}' on resource provider '{uuid}' would violate inventory "
            f"constraints: from {inventory.min_unit} to {inventory.max_unit}, in steps of {inventory.step_size}."
        )


def _follow(tx: Ledger, uuid: str, claims: Mapping[str, Amounts], raises: bool) -> None:
    """Bring a provider's generation and budget into line with the claims on it."""
    provider = tx.providers[uuid]
    if provider.budget:
        if (budget := provider.budget.claimed(claims)) is None:
            raise _exceeded(uuid, ", ".join({name: None for amounts in claims.values() for name in amounts}))
        budgets.store(tx, provider, budget, raises)
    elif raises:
        providers.revise(tx, provider)


def _exceeded(uuid: str, name: str) -> Conflict:
    return Conflict(
        f"Unable to allocate inventory: '{name}' on resource provider '{uuid}'. "
        "The requested amount would exceed the capacity."
    )
