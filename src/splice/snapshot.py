"""The state of a Placement and a Cyborg, as `splice import` reads it. Records are keyed by uuid."""

from typing import Annotated

from msgspec import Meta, Struct

from splice.model.provider import MAX_INT, Inventory
from splice.protocol import Handle, Kind, Symbol

Id = Annotated[str, Meta(pattern=r"^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\Z")]


class OldProvider(Struct):
    name: str
    root: str
    parent: str | None
    generation: int
    inventories: dict[str, Inventory] = {}
    traits: set[str] = set()
    aggregates: set[Id] = set()

    def __post_init__(self) -> None:
        for name, each in self.inventories.items():
            counts = each.total, each.reserved, each.min_unit - 1, each.max_unit - 1, each.step_size - 1
            if not (all(0 <= count <= MAX_INT for count in counts) and abs(each.allocation_ratio) < 3.5e38):
                raise ValueError(f"The inventory of {name} is not one that Placement can hold")


class OldConsumer(Struct):
    project: str
    user: str
    type: str | None
    generation: int
    allocations: dict[str, dict[str, Annotated[int, Meta(ge=1, le=MAX_INT)]]] = {}


class OldProfile(Struct):
    name: str
    description: str | None
    groups: tuple[dict[str, str], ...]
    created: float


class OldDevice(Struct):
    number: int
    host: str
    address: str  # or a name, where Cyborg does not tell
    kind: Kind
    vendor_id: str
    product_id: str
    model: str | None
    disabled: bool
    created: float


class OldDeployable(Struct):
    number: int
    device: str
    name: str
    key: Annotated[str, Meta(min_length=1, max_length=39)]  # the name without the host's
    provider: Id
    units: int
    created: float


class OldAttribute(Struct):
    deployable: str
    key: str
    value: str
    created: float


class OldArq(Struct):
    profile: str
    group: int
    project: str
    state: str
    host: str | None
    provider: str | None
    instance: Id | None
    handle: Handle | None
    handle_uuid: str | None
    created: float


class Snapshot(Struct):
    traits: set[Symbol] = set()  # the custom ones
    classes: set[Symbol] = set()
    providers: dict[Id, OldProvider] = {}
    consumers: dict[Id, OldConsumer] = {}
    profiles: dict[Id, OldProfile] = {}
    devices: dict[Id, OldDevice] = {}
    deployables: dict[Id, OldDeployable] = {}
    attributes: dict[Id, OldAttribute] = {}
    arqs: dict[Id, OldArq] = {}

    def counts(self) -> dict[str, int]:
        return {name: len(getattr(self, name)) for name in self.__struct_fields__}
