"""Allocations, usages and the reshaper."""

import re
from collections.abc import Mapping
from typing import Annotated, Any
from uuid import UUID

from msgspec import UNSET, Meta

from splice.api.limits import MAX_BATCH
from splice.api.placement import bodies, queries
from splice.api.placement.bodies import Claim0, Claim8, Claim12, Claim13, Claim28, Claim34, Claim38, Reshape
from splice.api.placement.caching import stamp
from splice.api.placement.providers import GENERATION
from splice.api.routing import Call
from splice.ledger import allocations, usage
from splice.ledger.allocations import Claim
from splice.model.errors import Invalid
from splice.model.provider import Consumer

_NEWER: dict[int, Any] = {38: Claim38, 34: Claim34, 28: Claim28}
_ONE: dict[int, Any] = _NEWER | {12: Claim12, 8: Claim8, 0: Claim0}
_MANY: dict[int, Any] = {
    since: Annotated[dict[bodies.UuidKey, kind], Meta(min_length=1, max_length=MAX_BATCH)]  # type: ignore[valid-type]
    for since, kind in (_NEWER | {13: Claim13}).items()
}
_RESHAPES: dict[int, Any] = {38: Reshape[Claim38], 34: Reshape[Claim34], 30: Reshape[Claim28]}
_UNTYPED = "unknown"


async def get_allocations(call: Call, uuid: str) -> object:
    consumer = call.state.consumers.get(uuid.lower())
    stamp(call, consumer.updated if consumer else None)
    if consumer is None:
        return {"allocations": {}}
    held = {
        provider: {"resources": amounts, "generation": call.state.providers[provider].generation}
        for provider, amounts in consumer.allocations.items()
    }
    fields = (
        ("allocations", 0, held),
        ("project_id", 12, consumer.project),
        ("user_id", 12, consumer.user),
        ("consumer_generation", 28, consumer.generation),
        ("consumer_type", 38, consumer.type or _UNTYPED),
    )
    return {name: value for name, since, value in fields if call.version >= since}


async def set_allocations(call: Call, uuid: str) -> None:
    body = bodies.read(call, bodies.newest(call, _ONE))
    if not bodies.UUID_LIKE.match(uuid):
        raise Invalid(f"Malformed consumer_uuid: {uuid}")
    await call.write(allocations.allocate, _claims({str(UUID(uuid)): body}))


async def set_many_allocations(call: Call) -> None:
    await call.write(allocations.allocate, _claims(bodies.read(call, bodies.newest(call, _MANY))))


async def delete_allocations(call: Call, uuid: str) -> None:
    await call.write(allocations.deallocate, uuid.lower())


async def reshape(call: Call) -> None:
    body = bodies.read(call, bodies.newest(call, _RESHAPES))
    wanted = {
        uuid: (each.resource_provider_generation, {n: record.inventory() for n, record in each.inventories.items()})
        for uuid, each in body.inventories.items()
    }
    await call.write(allocations.reshape, wanted, _claims(body.allocations))


async def get_provider_allocations(call: Call, uuid: str) -> object:
    provider, consumers = call.state.provider(uuid), call.state.consumers_on(uuid)
    held: dict[str, dict[str, object]] = {each.uuid: {"resources": each.allocations[uuid]} for each in consumers}
    for each in consumers if call.version >= 28 else ():
        held[each.uuid]["consumer_generation"] = each.generation
    stamp(call, max([each.updated for each in consumers], default=None))
    return {"allocations": held, GENERATION: provider.generation}


async def get_provider_usages(call: Call, uuid: str) -> object:
    provider, used = call.state.provider(uuid), call.state.forest.used.get(uuid, {})
    stamp(call)
    return {GENERATION: provider.generation, "usages": {name: used.get(name, 0) for name in provider.inventories}}


async def get_project_usages(call: Call) -> object:
    query = queries.parameters(call, {"project_id": 0, "user_id": 0, "consumer_type": 38})
    given = {key: values[-1] for key, values in query.items()}
    if "project_id" not in given:
        queries.refuse("'project_id' is a required property")
    for key, value in given.items():
        if not 1 <= len(value) <= 255:
            rule = "maxLength" if value else "minLength"
            queries.refuse(f"{key} must have 1 to 255 characters. Failed validating {rule!r}")
    wanted = given.get("consumer_type")
    if wanted and not re.fullmatch(f"[A-Z0-9_]+|all|{_UNTYPED}", wanted):
        queries.refuse(f"consumer_type {wanted!r} does not match '^[A-Z0-9_]+$', 'all' or '{_UNTYPED}'")
    consumers = usage.consumers(call.state, given["project_id"], given.get("user_id"))
    stamp(call)
    if call.version < 38:
        return {"usages": dict(usage.total(consumers))}
    kinds: dict[str, list[Consumer]] = {}
    for consumer in consumers:
        kinds.setdefault("all" if wanted == "all" else consumer.type or _UNTYPED, []).append(consumer)
    shown = {kind: each for kind, each in kinds.items() if wanted in (None, kind)}
    return {"usages": {kind: {**usage.total(each), "consumer_count": len(each)} for kind, each in shown.items()}}


def _claims(given: Mapping[str, Any]) -> list[Claim]:
    """From bodies of any microversion, by consumer."""
    claims = {}
    for uuid, body in given.items():
        if isinstance(body, Claim0):
            held = {each.resource_provider.uuid: each.resources for each in body.allocations}
        else:
            held = {provider: each.resources for provider, each in body.allocations.items()}
        claims[uuid.lower()] = Claim(
            uuid.lower(),
            getattr(body, "project_id", bodies.NO_PROJECT),
            getattr(body, "user_id", bodies.NO_PROJECT),
            held,
            getattr(body, "consumer_generation", UNSET),
            getattr(body, "consumer_type", None),
        )
    if len(claims) < len(given):
        raise Invalid("One consumer is given twice, in upper and in lower case.")
    return list(claims.values())
