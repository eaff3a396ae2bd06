"""The ledger's records in memory, and the snapshot that follows them."""

from collections.abc import Callable

import os_resource_classes
import os_traits
from msgspec import Struct

from splice.ledger.disappointments import Disappointments
from splice.ledger.quotas import Quotas
from splice.model import vgpu
from splice.model.errors import NotFound
from splice.model.forest import Forest
from splice.model.provider import Consumer, Provider
from splice.store.store import Store
from splice.store.table import Table

_WIDER = {vgpu.PREFIX: vgpu.PLAIN, "PCPU": "VCPU", "CUSTOM_HUGE_MB_IN_KIB_": "MEMORY_MB"}  # by how a class begins


class CustomName(Struct, frozen=True):
    name: str
    created: float


class Vocabulary:
    """The traits, or the resource classes: the standard ones and those that were created."""

    def __init__(self, standard: list[str], custom: Table[CustomName]) -> None:
        self.standard, self.custom = dict.fromkeys(standard), custom

    def __contains__(self, name: str) -> bool:
        return name in self.standard or name in self.custom.rows

    def names(self) -> list[str]:
        return [*self.standard, *self.custom.rows]


class Ledger:
    def __init__(self, store: Store, clock: Callable[[], float]) -> None:
        self.store, self.clock = store, clock
        self.traits = Vocabulary(sorted(os_traits.get_traits()), store.table("trait", CustomName, "name"))
        self.classes = Vocabulary(os_resource_classes.STANDARDS, store.table("class", CustomName, "name"))
        self.providers = store.table("provider", Provider)
        self.provider_named = self.providers.unique(lambda p: None if p.detached else p.name)
        self.consumers = store.table("consumer", Consumer)
        self.consumers_on = self.consumers.index(lambda consumer: consumer.allocations)
        self.consumers_of = self.consumers.index(lambda consumer: (consumer.project,))
        self.forest = Forest(self.providers.rows)
        self.providers.watchers.append(self.forest.provider_changed)
        self.consumers.watchers.append(self.forest.consumer_changed)
        self.quotas = Quotas(store, self.providers, self.consumers, self.consumers_of, self.list_charged_classes)
        self.disappointments = Disappointments(store, clock)

    def visible(self, uuid: str) -> Provider | None:
        provider = self.providers.get(uuid)
        return None if provider is None or provider.detached else provider

    def provider(self, uuid: str) -> Provider:
        if provider := self.visible(uuid):
            return provider
        raise NotFound(f"No resource provider with uuid {uuid} found.")

    def named_by(self, name: str) -> str | None:
        """What, besides providers, relies on a trait or class."""
        return None

    def list_charged_classes(self, provider_uuid: str, resource_class: str) -> set[str]:
        """Return the classes against whose quotas a provider's unit of `resource_class` counts."""
        return {resource_class, *(wider for prefix, wider in _WIDER.items() if resource_class.startswith(prefix))}

    def tree(self, root: str) -> list[Provider]:
        return [self.providers[uuid] for uuid in self.forest.members.get(root, ())]
