"""The inventories of a provider."""

from msgspec.structs import asdict

from splice.api.placement import bodies
from splice.api.placement.caching import stamp
from splice.api.placement.providers import GENERATION
from splice.api.routing import Call, Refusal
from splice.api.urls import build_location
from splice.ledger import inventories, providers
from splice.model.errors import Invalid, NotFound
from splice.model.provider import Inventory, Provider


async def get_inventories(call: Call, uuid: str) -> object:
    return _all(call, call.state.provider(uuid))


async def set_inventories(call: Call, uuid: str) -> object:
    call.state.provider(uuid)
    body = bodies.read(call, bodies.Inventories)
    providers.current(call.state, uuid, body.resource_provider_generation)
    wanted = {name: _usable(call, uuid, name, record) for name, record in body.inventories.items()}
    return _all(call, await call.write(inventories.replace_all, uuid, wanted, body.resource_provider_generation))


async def delete_inventories(call: Call, uuid: str) -> None:
    if call.version < 5:
        raise Refusal(405, "The method DELETE is not allowed for this resource before microversion 1.5.")
    await call.write(inventories.replace_all, uuid, {})


async def create_inventory(call: Call, uuid: str) -> object:
    call.state.provider(uuid)
    body = bodies.read(call, bodies.NewInventory)
    name = body.resource_class
    provider = await call.write(inventories.add, uuid, name, _usable(call, uuid, name, body, "create"))
    call.response.location = build_location(call.request, f"{call.prefix}/resource_providers/{uuid}/inventories/{name}")
    return _one(call, provider, name)


async def get_inventory(call: Call, uuid: str, name: str) -> object:
    if name not in (provider := call.state.provider(uuid)).inventories:
        raise NotFound(f"No inventory of class {name} for {uuid}.")
    return _one(call, provider, name)


async def update_inventory(call: Call, uuid: str, name: str) -> object:
    call.state.provider(uuid)
    body = bodies.read(call, bodies.InventoryUpdate)
    providers.current(call.state, uuid, generation := body.resource_provider_generation)
    return _one(
        call, await call.write(inventories.update, uuid, name, _usable(call, uuid, name, body), generation), name
    )


async def delete_inventory(call: Call, uuid: str, name: str) -> None:
    await call.write(inventories.remove, uuid, name)


def _usable(call: Call, uuid: str, name: str, record: bodies.InventoryRecord, verb: str = "update") -> Inventory:
    inventory = record.inventory()
    if inventory.capacity < (0 if call.version >= 26 else 1):
        raise Invalid(
            f"Unable to {verb} inventory for resource provider {uuid}: {name} would have no capacity. "
            f"The reserved value is greater than {'or equal to ' * (call.version < 26)}total."
        )
    return inventory


def _all(call: Call, provider: Provider) -> object:
    stamp(call, provider.updated)
    return {GENERATION: provider.generation, "inventories": {n: asdict(i) for n, i in provider.inventories.items()}}


def _one(call: Call, provider: Provider, name: str) -> object:
    stamp(call, provider.updated)
    return asdict(provider.inventories[name]) | {GENERATION: provider.generation}
