"""Inventories that callers set. Those of our own devices are derived in `budgets`."""

from splice.ledger import names, providers
from splice.ledger.state import Ledger
from splice.model.errors import Conflict, Invalid, NotFound
from splice.model.provider import Inventory, Provider

IN_USE = "placement.inventory.inuse"


def replace_all(
    tx: Ledger, uuid: str, inventories: dict[str, Inventory], generation: int | None = None, in_use: str = IN_USE
) -> Provider:
    """An echo of a device's derived inventory succeeds and changes nothing."""
    provider = providers.current(tx, uuid, generation)
    names.check_classes(tx, inventories, context=f"Unknown resource class in inventory for resource provider {uuid}: ")
    if provider.budget:
        if inventories != provider.inventories:
            raise Conflict(
                f"The inventory of {provider.name} follows its hardware and cannot be set. "
                "To stop offering it, use `splice device disable`."
            )
        return provider
    used = tx.forest.used.get(uuid, {})
    if lost := [name for name in tx.classes.names() if used.get(name) and name not in inventories] if used else []:
        # Nova parses this sentence.
        raise Conflict(f"Inventory for '{', '.join(lost)}' on resource provider '{uuid}' in use.", in_use)
    return providers.revise(tx, provider, inventories=inventories)


def add(tx: Ledger, uuid: str, name: str, inventory: Inventory) -> Provider:
    present = tx.provider(uuid).inventories
    if name in present:
        raise Conflict(f"Update conflict: resource provider {uuid} already has {name}.", providers.CONCURRENT)
    return replace_all(tx, uuid, present | {name: inventory})


def update(tx: Ledger, uuid: str, name: str, inventory: Inventory, generation: int) -> Provider:
    present = providers.current(tx, uuid, generation).inventories
    names.check_classes(tx, [name], NotFound)
    if name not in present:
        raise Invalid(f"No inventory record with resource class {name} for resource provider {uuid}. Create it first.")
    return replace_all(tx, uuid, present | {name: inventory})


def remove(tx: Ledger, uuid: str, name: str) -> None:
    present = tx.provider(uuid).inventories
    if name not in present:
        raise NotFound(f"No inventory of class {name} found for delete.")
    replace_all(tx, uuid, {n: each for n, each in present.items() if n != name}, in_use=providers.CONCURRENT)
