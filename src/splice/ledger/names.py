"""Creating, checking and removing traits and resource classes."""

from collections.abc import Iterable

from msgspec.structs import replace

from splice.ledger.state import CustomName, Ledger, Vocabulary
from splice.model.errors import Conflict, Invalid, NotFound, SpliceError


def ensure(tx: Ledger, vocabulary: Vocabulary, name: str) -> bool:
    """Create a name unless it exists. Return whether it is new."""
    if name in vocabulary:
        return False
    if not name.startswith("CUSTOM_"):
        raise Invalid(f"{name} is not a standard trait or resource class. A name of your own starts with CUSTOM_.")
    vocabulary.custom.put(CustomName(name, tx.clock()))
    return True


def check_traits(tx: Ledger, names: Iterable[str], error: type[SpliceError] = Invalid) -> None:
    if unknown := sorted({name for name in names if name not in tx.traits}):
        raise error(f"No such trait(s): {', '.join(unknown)}.")


def check_classes(tx: Ledger, names: Iterable[str], error: type[SpliceError] = Invalid, context: str = "") -> None:
    for name in names:
        if name not in tx.classes:
            raise error(f"{context}No such resource class {name}.")


def traits_in_use(tx: Ledger) -> set[str]:
    return {trait for provider in tx.providers.rows.values() for trait in provider.traits}


def delete_trait(tx: Ledger, name: str) -> None:
    check_traits(tx, [name], NotFound)
    if name in tx.traits.standard:
        raise Invalid(f"Cannot delete standard trait {name}.")
    if name in traits_in_use(tx):
        raise Conflict(f"The trait {name} is in use by a resource provider.")
    _drop(tx, tx.traits, name)


def create_class(tx: Ledger, name: str) -> None:
    if not ensure(tx, tx.classes, name):
        raise Conflict(f"Conflicting resource class already exists: {name}")


def delete_class(tx: Ledger, name: str) -> None:
    check_classes(tx, [name], NotFound)
    if name in tx.classes.standard:
        raise Invalid(f"Cannot delete standard resource class {name}.")
    if _is_shape(tx, name) or any(name in provider.inventories for provider in tx.providers.rows.values()):
        raise Conflict(f"Error in delete resource class {name}: Class is in use in inventory.")
    _drop(tx, tx.classes, name)


def rename_class(tx: Ledger, old: str, new: str) -> None:
    check_classes(tx, [old], NotFound)
    if old in tx.classes.standard:
        raise Invalid(f"Cannot update standard resource class {old}.")
    if old == new:
        return
    if _is_shape(tx, old):
        raise Conflict(f"{old} is reported by a host. Rename it in the configuration of that host's agent.")
    if not ensure(tx, tx.classes, new):
        raise Conflict(f"Resource class already exists: {new}")
    _drop(tx, tx.classes, old)
    for provider in tx.providers.all():
        if old in provider.inventories:
            inventories = {new if name == old else name: each for name, each in provider.inventories.items()}
            tx.providers.put(replace(provider, inventories=inventories))
            for consumer in tx.consumers_on(provider.uuid):
                amounts = {new if name == old else name: n for name, n in consumer.allocations[provider.uuid].items()}
                tx.consumers.put(replace(consumer, allocations=consumer.allocations | {provider.uuid: amounts}))


def _drop(tx: Ledger, vocabulary: Vocabulary, name: str) -> None:
    if user := tx.named_by(name):
        raise Conflict(f"{name} is in use by {user}. Delete that first.")
    vocabulary.custom.drop(vocabulary.custom[name])


def _is_shape(tx: Ledger, name: str) -> bool:
    budgets = (provider for provider in tx.providers.rows.values() if provider.budget)
    return any(name in p.inventories or (p.budget and name in dict(p.budget.shapes)) for p in budgets)
