"""Providers, with their traits and aggregates."""

from functools import lru_cache
from uuid import UUID

from msgspec import UNSET, Raw

from splice.api.placement import bodies, queries
from splice.api.placement.caching import stamp
from splice.api.routing import Call, encode
from splice.api.urls import build_location
from splice.devices.state import new_uuid
from splice.ledger import providers
from splice.model.errors import Invalid
from splice.model.provider import Provider
from splice.solver import effort

_FILTERS = {"name": 0, "uuid": 0, "member_of": 3, "resources": 4, "in_tree": 14, "required": 18}
_LINKS = {"self": 0, "inventories": 0, "usages": 0, "aggregates": 1, "traits": 6, "allocations": 11}
GENERATION = "resource_provider_generation"


async def list_providers(call: Call) -> object:
    state, query = call.state, queries.parameters(call, _FILTERS)
    group = queries.group(call, query, "")
    queries.check_names(call, group)
    name, among = query.get("name", [""])[-1], None
    if "uuid" in query:
        among = [p for p in [state.visible(queries.uuid(query["uuid"][-1], "uuid"))] if p and name in ("", p.name)]
    elif name:
        among = [p for p in [state.provider_named(name)] if p]
    found = providers.matching(state, group, among)
    effort.expect(len(found) * 2e-6)
    stamp(call, max([provider.updated for provider in found], default=None))
    return {"resource_providers": _shown(call, found)}


async def create_provider(call: Call) -> object:
    body = bodies.read(call, bodies.NewProvider14 if call.version >= 14 else bodies.NewProvider)
    uuid = str(UUID(body.uuid)) if body.uuid else new_uuid()
    provider = await call.write(providers.create, uuid, body.name, getattr(body, "parent_provider_uuid", None))
    call.response.location = build_location(call.request, f"{call.prefix}/resource_providers/{uuid}")
    if call.version >= 20:
        return _one(call, provider)
    call.response.status = 201
    return None


async def get_provider(call: Call, uuid: str) -> object:
    return _one(call, call.state.provider(uuid))


async def update_provider(call: Call, uuid: str) -> object:
    body = bodies.read(call, bodies.ProviderUpdate14 if call.version >= 14 else bodies.ProviderUpdate)
    parent = getattr(body, "parent_provider_uuid", UNSET)
    return _one(call, await call.write(providers.update, uuid, body.name, parent, may_move=call.version >= 37))


async def delete_provider(call: Call, uuid: str) -> None:
    await call.write(providers.delete, uuid)


async def get_traits(call: Call, uuid: str) -> object:
    return _traits(call, call.state.provider(uuid))


async def set_traits(call: Call, uuid: str) -> object:
    body = bodies.read(call, bodies.Traits)
    return _traits(call, await call.write(providers.set_traits, uuid, body.traits, body.resource_provider_generation))


async def delete_traits(call: Call, uuid: str) -> None:
    await call.write(providers.set_traits, uuid, ())


async def get_aggregates(call: Call, uuid: str) -> object:
    return _aggregates(call, call.state.provider(uuid))


async def set_aggregates(call: Call, uuid: str) -> object:
    call.state.provider(uuid)
    if call.version >= 19:
        body = bodies.read(call, bodies.Aggregates)
        aggregates, generation = body.aggregates, body.resource_provider_generation
    else:
        aggregates, generation = bodies.read(call, bodies.Uuids), None
    if len(set(aggregates)) < len(aggregates):
        raise Invalid("JSON does not validate: the list of aggregates has non-unique elements.")
    return _aggregates(call, await call.write(providers.set_aggregates, uuid, aggregates, generation))


def _traits(call: Call, provider: Provider) -> object:
    stamp(call, provider.updated)
    return {"traits": provider.traits, GENERATION: provider.generation}


def _aggregates(call: Call, provider: Provider) -> object:
    stamp(call)
    return {"aggregates": provider.aggregates, **({GENERATION: provider.generation} if call.version >= 19 else {})}


def _one(call: Call, provider: Provider) -> object:
    stamp(call, provider.updated)
    return _shown(call, [provider])[0]


def _shown(call: Call, found: list[Provider]) -> list[dict[str, object]]:
    links = _links(call.prefix, call.version)
    shown = [
        {"uuid": p.uuid, "name": p.name, "generation": p.generation, "links": Raw(p.uuid.encode().join(links))}
        for p in found
    ]
    if call.version >= 14:
        for each, provider in zip(shown, found, strict=True):
            each["parent_provider_uuid"], each["root_provider_uuid"] = provider.parent, provider.root
    return shown


@lru_cache
def _links(prefix: str, version: int) -> list[bytes]:
    """A provider's links, encoded, and split where its uuid goes."""
    links = [
        {"rel": rel, "href": f"{prefix}/resource_providers/*" + f"/{rel}" * (rel != "self")}
        for rel, since in _LINKS.items()
        if version >= since
    ]
    return encode(links).split(b"*")
