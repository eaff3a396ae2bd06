"""Providers: their place in a tree, their traits and their aggregates."""

from collections.abc import Iterable
from typing import Any

from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from splice.ledger import names
from splice.ledger.state import Ledger
from splice.model.errors import Conflict, Invalid, NotFound
from splice.model.provider import Provider, in_order
from splice.model.request import Group
from splice.model.tree import HAS_FREE, lineage

CONCURRENT = "placement.concurrent_update"
DUPLICATE = "placement.duplicate_name"
MAX_DEPTH = 64  # a write to a tree costs its size times its depth


def revise(tx: Ledger, provider: Provider, **changes: Any) -> Provider:
    """Store a change that raises the generation."""
    return tx.providers.put(replace(provider, generation=provider.generation + 1, updated=tx.clock(), **changes))


def current(tx: Ledger, uuid: str, generation: int | None) -> Provider:
    """The provider, provided that the caller has seen its last change. None asks for no check."""
    provider = tx.provider(uuid)
    if generation not in (None, provider.generation):
        raise Conflict(
            f"resource provider generation conflict for provider {uuid}: actual: {provider.generation}, given: "
            f"{generation}. Resource provider's generation already changed. "
            "Please update the generation and try again.",
            CONCURRENT,
        )
    return provider


def create(tx: Ledger, uuid: str, name: str, parent: str | None = None) -> Provider:
    context = f'Unable to create resource provider "{name}", {uuid}:'
    if not name:
        raise Invalid(f"{context} name is required.")
    if parent == uuid:
        raise Invalid(f"{context} parent provider UUID cannot be same as UUID. Leave it out for a root.")
    root = _parent(tx, parent, context).root if parent else uuid
    _check_name(tx, name, None)
    if tx.providers.get(uuid):
        raise Conflict(f"Conflicting resource provider uuid: {uuid} already exists.", DUPLICATE)
    made = tx.providers.put(Provider(uuid, name, root, tx.clock(), parent))
    _check_depth(tx, [made], context)
    return made


def update(tx: Ledger, uuid: str, name: str, parent: str | UnsetType | None = UNSET, may_move: bool = True) -> Provider:
    """Rename a provider, and move it with its descendants if `parent` is given."""
    provider, context = tx.provider(uuid), f"Unable to save resource provider {uuid}:"
    if parent is not UNSET and parent != provider.parent:
        root = _parent(tx, parent, context).root if parent else uuid
        if provider.parent and not may_move:
            raise Invalid(f"{context} {'re' if parent else 'un'}-parenting a provider is not currently allowed.")
        moved = [each for each in tx.tree(provider.root) if uuid in lineage(each, tx.providers.rows)]
        if any(each.uuid == parent for each in moved):
            raise Invalid(f"{context} creating loop in the provider tree is not allowed.")
        if root != provider.root and (device := next((each for each in moved if each.budget), None)):
            raise Conflict(f"{context} {device.name} is a device of its host, and cannot move to another tree.")
        for each in moved:
            tx.providers.put(replace(each, root=root, parent=parent if each.uuid == uuid else each.parent))
        _check_depth(tx, moved, context)
    _check_name(tx, name, uuid)
    return tx.providers.put(replace(tx.providers[uuid], name=name, updated=tx.clock()))


def delete(tx: Ledger, uuid: str) -> None:
    """A device's provider is only detached, because its units may still be bound or dirty."""
    if (provider := tx.visible(uuid)) is None:
        raise NotFound(f"No resource provider with uuid {uuid} found for delete.")
    if any(each.parent == uuid for each in tx.tree(provider.root)):
        raise Conflict(
            f"Unable to delete parent resource provider {uuid}: It has child resource providers.",
            "placement.resource_provider.cannot_delete_parent",
        )
    if uuid in tx.forest.used:
        raise Conflict(
            f"Unable to delete resource provider {uuid}: Resource provider has allocations.",
            "placement.resource_provider.inuse",
        )
    if provider.budget:
        revise(tx, provider, detached=True, parent=None)
    else:
        tx.providers.drop(provider)


def set_traits(tx: Ledger, uuid: str, traits: Iterable[str], generation: int | None = None) -> Provider:
    """Replace the traits, but for those that a device's host reports."""
    provider = current(tx, uuid, generation)
    wanted = in_order([*traits, *provider.reported_traits])
    names.check_traits(tx, wanted)
    return provider if wanted == provider.traits else revise(tx, provider, traits=wanted)


def set_aggregates(tx: Ledger, uuid: str, aggregates: Iterable[str], generation: int | None) -> Provider:
    """Without a generation to check, the generation stays as it is."""
    provider = replace(current(tx, uuid, generation), aggregates=tuple(aggregates))
    return tx.providers.put(provider) if generation is None else revise(tx, provider)


def matching(ledger: Ledger, group: Group, among: Iterable[Provider] | None = None) -> list[Provider]:
    """The providers that each meet a whole group by themselves."""
    forest = ledger.forest
    if group.in_tree:
        member = ledger.visible(group.in_tree)
        tree = ledger.tree(member.root) if member else []
        among = tree if among is None else [provider for provider in among if provider in tree]
    marks = [*group.required, *group.member_of, *([HAS_FREE + name] for name in group.resources)]
    if among is None and marks:
        forest.settle()
        trees = forest.having(marks[0]).intersection(*map(forest.having, marks))
        among = [provider for number in trees for provider in forest.trees[number].providers]
    found = [p for p in ledger.providers.rows.values() if not p.detached] if among is None else list(among)
    for field, required, barred in (
        ("traits", group.required, group.forbidden),
        ("aggregates", group.member_of, group.not_member_of),
    ):
        for each in required:
            found = [provider for provider in found if not each.isdisjoint(getattr(provider, field))]
        if barred:
            found = [provider for provider in found if barred.isdisjoint(getattr(provider, field))]
    for name, amount in group.resources.items():
        found = [
            provider
            for provider in found
            if (inventory := provider.inventories.get(name))
            and inventory.allows(amount)
            and forest.used.get(provider.uuid, {}).get(name, 0) + amount <= inventory.capacity
        ]
    return found


def _parent(tx: Ledger, uuid: str, context: str) -> Provider:
    if parent := tx.visible(uuid):
        return parent
    raise Invalid(f"{context} parent provider UUID does not exist.")


def _check_depth(tx: Ledger, moved: Iterable[Provider], context: str) -> None:
    if any(len(lineage(tx.providers[each.uuid], tx.providers.rows)) > MAX_DEPTH for each in moved):
        raise Invalid(f"{context} a tree may be at most {MAX_DEPTH} providers deep.")


def _check_name(tx: Ledger, name: str, uuid: str | None) -> None:
    if (other := tx.provider_named(name)) and other.uuid != uuid:
        raise Conflict(f"Conflicting resource provider name: {name} already exists.", DUPLICATE)
