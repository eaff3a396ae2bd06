"""Providers, inventories and consumers, as Placement defines them."""

from collections.abc import Collection, Iterable

from msgspec import Struct

from splice.model.budget import Budget

MAX_INT = 2**31 - 1
SHARES = "MISC_SHARES_VIA_AGGREGATE"
DISABLED = "COMPUTE_STATUS_DISABLED"
OWNER = "OWNER_CYBORG"
# Traits by which a host says how a device's units are attached.
AS_MDEV = "CUSTOM_ATTACHED_AS_MDEV"
STANDALONE = "CUSTOM_STANDALONE_ONLY"
# A provider with this trait serves a group of several classes from its children, which are the parts of one card.
COMPOSITE = "CUSTOM_COMPOSITE_DEVICE"

Amounts = dict[str, int]  # by resource class


def summed(one: Amounts, other: Amounts) -> Amounts:
    """Without the classes of which that leaves none."""
    return {name: total for name in one | other if (total := one.get(name, 0) + other.get(name, 0)) > 0}


def in_order(traits: Iterable[str]) -> tuple[str, ...]:
    """Without repeats, and standard traits first, as Placement lists them."""
    return tuple(sorted(set(traits), key=lambda trait: (trait.startswith("CUSTOM_"), trait)))


def beyond_nova(traits: Collection[str], root_traits: Collection[str] | None) -> str | None:
    """Why Nova would not attach a provider's units rightly. With no `root_traits`, Nova is taken to be current."""
    if STANDALONE in traits:
        return "Nova cannot attach a VF that must keep its driver, or an mdev that has no PCI parent"
    # nova-compute began to put this trait on its root in the release in which it learnt to attach mdevs.
    if AS_MDEV in traits and root_traits is not None and "OWNER_NOVA" not in root_traits:
        return "its host runs a Nova older than 34, which would start the guest without the mdev"
    return None


class Inventory(Struct, frozen=True, omit_defaults=True, gc=False):
    total: int
    reserved: int = 0
    min_unit: int = 1
    max_unit: int = MAX_INT
    step_size: int = 1
    allocation_ratio: float = 1.0

    @property
    def capacity(self) -> int:
        return int((self.total - self.reserved) * self.allocation_ratio)

    def allows(self, amount: int) -> bool:
        """Whether one consumer may have this amount, however much is free."""
        return self.min_unit <= amount <= self.max_unit and amount % self.step_size == 0


class Provider(Struct, frozen=True, omit_defaults=True, gc=False):
    uuid: str
    name: str
    root: str
    updated: float
    parent: str | None = None
    generation: int = 0
    inventories: dict[str, Inventory] = {}
    traits: tuple[str, ...] = ()  # as `in_order` gives them
    aggregates: tuple[str, ...] = ()
    # The rest is for the providers of our own devices.
    budget: Budget | None = None  # the inventories are derived from it
    reported_traits: tuple[str, ...] = ()  # the part of `traits` that only the host can change
    hints: tuple[str, ...] = ()  # the solver takes them for traits, but no API shows them; none is in upper case
    guarded: bool = False  # under a root of Nova's, which attaches it only for a group that asks for OWNER
    detached: bool = False  # in no tree and no answer, until its root is there


class Consumer(Struct, frozen=True, omit_defaults=True, gc=False):
    uuid: str
    project: str
    user: str
    allocations: dict[str, Amounts]  # by provider
    type: str | None = None
    generation: int = 0
    updated: float = 0.0
