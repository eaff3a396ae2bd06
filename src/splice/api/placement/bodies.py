"""Every request body, by microversion. A failed one is explained in JSON Schema's words, which clients expect."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from splice.api.limits import MAX_BATCH, check_depth
from splice.api.routing import Call, Refusal
from splice.model.errors import Invalid
from splice.model.provider import MAX_INT, Inventory

UUID_LIKE = re.compile(r"^[0-9a-fA-F]{8}(-?[0-9a-fA-F]{4}){3}-?[0-9a-fA-F]{12}\Z")
NO_PROJECT = "00000000-0000-0000-0000-000000000000"  # of consumers that were written before 1.8
_EXPLAINED = 2**14  # bytes; jsonschema takes 2 ms for each thousand
_SOME = Meta(max_length=MAX_BATCH)
_ONE_OR_MORE = Meta(min_length=1, max_length=MAX_BATCH)

Uuid = Annotated[str, Meta(pattern=UUID_LIKE.pattern, extra_json_schema={"format": "uuid"})]
UuidKey = Annotated[str, Meta(pattern=r"^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}\Z")]
Symbol = Annotated[str, Meta(pattern=r"^[A-Z0-9_]+\Z", max_length=255)]
Custom = Annotated[str, Meta(pattern=r"^CUSTOM_[A-Z0-9_]+\Z", max_length=255)]
Text = Annotated[str, Meta(min_length=1, max_length=255)]
Positive = Annotated[int, Meta(ge=1, le=MAX_INT)]
Resources = Annotated[dict[Symbol, Annotated[int, Meta(ge=1)]], _ONE_OR_MORE]
Mappings = Annotated[dict[str, Annotated[list[Uuid], Meta(min_length=1)]], Meta(min_length=1)]
Uuids = Annotated[list[Uuid], _SOME]


class Body(Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class Named(Body):
    name: Custom


class ProviderUpdate(Body):
    name: Annotated[str, Meta(max_length=200)]


class ProviderUpdate14(ProviderUpdate):
    parent_provider_uuid: Uuid | UnsetType | None = UNSET


class NewProvider(ProviderUpdate):
    uuid: Uuid | UnsetType = UNSET


class NewProvider14(NewProvider):
    parent_provider_uuid: Uuid | None = None


class InventoryRecord(Body, kw_only=True):
    total: Positive
    reserved: Annotated[int, Meta(ge=0, le=MAX_INT)] = 0
    min_unit: Positive = 1
    max_unit: Positive = MAX_INT
    step_size: Positive = 1
    allocation_ratio: Annotated[float, Meta(ge=-3.40282e38, le=3.40282e38)] = 1.0
    resource_provider_generation: int = 0

    def inventory(self) -> Inventory:
        return Inventory(self.total, self.reserved, self.min_unit, self.max_unit, self.step_size, self.allocation_ratio)


class NewInventory(InventoryRecord, kw_only=True):
    resource_class: Symbol


class InventoryUpdate(InventoryRecord, kw_only=True):
    resource_provider_generation: int


class Inventories(Body):
    resource_provider_generation: int
    inventories: Annotated[dict[str, InventoryRecord], _SOME]


class Traits(Body):
    resource_provider_generation: int
    traits: Annotated[list[Text], Meta(max_length=4 * MAX_BATCH)]


class Aggregates(Body):
    resource_provider_generation: int
    aggregates: Uuids


class ProviderId(Body):
    uuid: Uuid


class ListedAllocation(Body):
    resource_provider: ProviderId
    resources: Resources


class Allocation(Body):
    resources: Resources
    generation: int = 0  # clients send back what they read


class Claim0(Body):
    allocations: Annotated[list[ListedAllocation], _ONE_OR_MORE]


class Claim8(Claim0):
    project_id: Text
    user_id: Text


class Claim13(Body):
    allocations: Annotated[dict[UuidKey, Allocation], _SOME]
    project_id: Text
    user_id: Text


class Claim12(Claim13):
    allocations: Annotated[dict[UuidKey, Allocation], _ONE_OR_MORE]


class Claim28(Claim13):
    consumer_generation: int | None


class Claim34(Claim28, kw_only=True):
    mappings: Mappings | UnsetType = UNSET


class Claim38(Claim34, kw_only=True):
    consumer_type: Symbol


class Reshape[T](Body):
    inventories: Annotated[dict[UuidKey, Inventories], _ONE_OR_MORE]
    allocations: Annotated[dict[UuidKey, T], Meta(max_length=4 * MAX_BATCH)]


def newest[T](call: Call, choices: Mapping[int, T]) -> T:
    """Of choices by their first microversion, in falling order, the one for this call."""
    return next(choice for since, choice in choices.items() if call.version >= since)


def read[T](call: Call, kind: type[T]) -> T:
    given = (call.request.content_type or "None").partition(";")[0].strip()
    if given.lower() != "application/json":
        raise Refusal(415, f"The media type {given} is not supported, use application/json")
    return decode(call.body, kind)


def decode[T](content: bytes, kind: type[T]) -> T:
    check_depth(content)
    try:
        try:
            decoded: T = _decoder(kind).decode(content)  # type: ignore[arg-type]
        except msgspec.ValidationError as error:
            explained = len(content) < _EXPLAINED and _explain(msgspec.json.decode(content), kind)
            raise Invalid(f"JSON does not validate: {explained or error}") from None
    except ValueError as error:
        raise Invalid(f"Malformed JSON: {error}") from None
    return decoded


_decoder = cache(msgspec.json.Decoder)


def _explain(document: object, kind: object) -> str | None:
    import jsonschema  # only a refusal pays for it

    def leaves(error: Any) -> Iterator[Any]:
        yield from (leaf for each in error.context[:1] for leaf in leaves(each)) if error.context else [error]

    formats = jsonschema.FormatChecker(())
    formats.checks("uuid")(lambda value: not isinstance(value, str) or bool(UUID_LIKE.match(value)))
    validator = jsonschema.Draft202012Validator(msgspec.json.schema(kind), format_checker=formats)
    for error in (leaf for each in validator.iter_errors(document) for leaf in leaves(each)):
        message = error.message.replace("\\\\Z", "$")
        if error.validator == "pattern" and "format" in error.schema:
            continue
        if error.validator == "pattern" and "propertyNames" in error.absolute_schema_path:
            message = message.replace("does not match", "does not match any of the regexes:")
        where = "".join(f"[{step!r}]" for step in list(error.absolute_schema_path)[:-1])
        return f"{message[-1000:]}. Failed validating {error.validator!r} in schema{where}, at {error.json_path}"
    return None
