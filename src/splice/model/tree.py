"""Providers laid out for the solver: each has a position, and a set of them is a bit mask."""

from collections.abc import Container, Mapping, Sequence
from functools import lru_cache

from splice.model.budget import Space, Terms, interned
from splice.model.company import Company
from splice.model.level import Level, level
from splice.model.provider import COMPOSITE, OWNER, Amounts, Inventory, Provider, beyond_nova
from splice.model.wiring import wiring

# A mark is a trait, an aggregate, or one of these. None can be mistaken for another.
OURS = "ours"
GUARDED = "guarded"
BEYOND_NOVA = "beyond Nova"
OF_ROOT = "^"  # + aggregate: the provider's root is a member
IN_TREE = "@"  # + root
OF_TOP = "%"  # + trait: the provider is a component, and its top has this trait though no component does
HAS_FREE = "+"  # + class; only in the forest's index
ON_CARD = "/"  # + class; only after HAS_FREE: it is free on a composite or one of its components
ON_DEVICE = "*"  # + class; only after HAS_FREE: it is free on a provider with the trait OWNER


def company_mark(shape: str, company: Company) -> str:
    return f"~{shape} {company!r}"


@lru_cache(1024)
def _company_marks(terms: Terms) -> list[str]:
    return [company_mark(shape, company) for company, shapes in terms.companies for shape in shapes]


class Stock:
    """What the providers of a table can still give of one class."""

    __slots__ = ("least", "limits", "open", "stepped", "total")

    def __init__(self, limits: Sequence[int], stepped: Mapping[int, Inventory]) -> None:
        self.limits = tuple(limits)  # by position: the most that one consumer can get
        self.total = sum(limits)
        self.stepped = tuple(stepped.items())  # positions whose inventory refuses some smaller amounts
        self.open = sum([1 << position for position, limit in enumerate(limits) if limit])
        # Any amount up to this fits every provider in `open`, which spares most queries a look at each.
        self.least = 0 if stepped else min(filter(None, limits), default=0)

    def fitting(self, amount: int) -> int:
        mask = 0
        for position, limit in enumerate(self.limits):
            if limit >= amount:
                mask |= 1 << position
        for position, inventory in self.stepped:
            if not inventory.allows(amount):
                mask &= ~(1 << position)
        return mask


@lru_cache(4096)
def _stock(limits: tuple[int, ...]) -> Stock:
    """Hosts of one build share these."""
    return Stock(limits, {})


@lru_cache(1024)
def _stocks(levels: tuple[Level, ...]) -> tuple[dict[str, Stock], tuple[tuple[int, Space], ...]]:
    limits: dict[str, list[int]] = {}
    stepped: dict[str, dict[int, Inventory]] = {}
    for position, each in enumerate(levels):
        for name, limit, inventory in each.limits:
            if name not in limits:
                limits[name] = [0] * len(levels)
            limits[name][position] = limit
            if inventory:
                stepped.setdefault(name, {})[position] = inventory
    stock = {n: Stock(each, stepped[n]) if n in stepped else _stock(tuple(each)) for n, each in limits.items()}
    return stock, tuple([(position, each.space) for position, each in enumerate(levels) if each.space])


class Table:
    """Some providers, each after its ancestors. Our devices are in the order of their names."""

    __slots__ = ("below", "cards", "ids", "levels", "marks", "providers", "spaces", "stock", "wiring")

    def __init__(self) -> None:
        self.providers: list[Provider] = []
        self.levels: tuple[Level, ...] = ()
        self.ids: tuple[bytes, ...] = ()
        self.below: tuple[int, ...] = ()  # by position: the provider and its descendants
        self.cards: tuple[tuple[int, int], ...] = ()  # of each composite in a tree: it and its components
        self.marks: dict[str, int] = {}
        self.stock: dict[str, Stock] = {}
        self.spaces: tuple[tuple[int, Space], ...] = ()  # of the positions where shapes compete
        self.wiring = wiring(())

    def arrange(self, members: Sequence[Provider], everyone: Mapping[str, Provider]) -> None:
        """Take in all but the stock."""
        lineages = {member.uuid: lineage(member, everyone) for member in members}
        self.providers = sorted(members, key=lambda each: (len(lineages[each.uuid]), each.name if each.budget else ""))
        self.ids, self.levels = tuple([provider.uuid.encode() for provider in self.providers]), ()
        below = dict.fromkeys([provider.uuid for provider in self.providers], 0)
        marks: dict[str, int] = {}
        for position, provider in enumerate(self.providers):
            bit = 1 << position
            for uuid in lineages[provider.uuid]:
                if uuid in below:
                    below[uuid] |= bit
            own = [IN_TREE + provider.root, *provider.traits, *provider.hints, *provider.aggregates]
            own += [OF_ROOT + name for name in everyone[provider.root].aggregates]
            if provider.budget:
                own += (OURS, GUARDED) if provider.guarded else (OURS,)
                own += _company_marks(provider.budget.terms)
                if provider.guarded and beyond_nova(provider.traits, everyone[provider.root].traits):
                    own.append(BEYOND_NOVA)
            for mark in own:
                marks[mark] = marks.get(mark, 0) | bit
        self.wiring = wiring(tuple([provider.hints for provider in self.providers]))
        self.below, self.marks = interned(tuple(below.values())), {mark: interned(at) for mark, at in marks.items()}

    def restock(self, everyone: Mapping[str, Provider], used: Mapping[str, Amounts], changed: Container[str]) -> None:
        """Take in the inventories and usage of the providers that have changed. After `arrange`, all have."""
        if self.levels:
            levels = list(self.levels)
            for position in [n for n, provider in enumerate(self.providers) if provider.uuid in changed]:
                provider = self.providers[position] = everyone[self.providers[position].uuid]
                levels[position] = level(provider, used.get(provider.uuid))
        else:
            levels = [level(provider, used.get(provider.uuid)) for provider in self.providers]
        self.levels = tuple(levels)
        self.stock, self.spaces = _stocks(self.levels)


class Pool(Table):
    """The providers of other trees that share with a tree. It is empty or stale until `Forest.fill`."""

    __slots__ = ("__weakref__", "arranged", "sharers", "stocked")

    def __init__(self, sharers: frozenset[str]) -> None:
        super().__init__()
        self.sharers = sharers
        self.arranged = self.stocked = -1


class Tree(Table):
    """A root, at position 0, and its descendants."""

    __slots__ = ("number", "pool", "summary")

    def __init__(self, number: int, pool: Pool) -> None:
        super().__init__()
        self.number = number
        self.pool = pool
        self.summary = b""  # its providers as a candidates answer shows them; emptied by every change

    def arrange(self, members: Sequence[Provider], everyone: Mapping[str, Provider]) -> None:
        super().arrange(members, everyone)
        cards = []
        for position, top in enumerate(self.providers) if COMPOSITE in self.marks else ():
            if COMPOSITE in top.traits:
                parts = sum([1 << at for at, each in enumerate(self.providers) if each.parent == top.uuid])
                cards.append((position, parts | 1 << position))
                for trait in top.traits:
                    if parts and not self.marks[trait] & parts:
                        self.marks[OF_TOP + trait] = self.marks.get(OF_TOP + trait, 0) | parts
        self.cards = tuple(cards)

    def free(self) -> set[str]:
        """The classes that it has free, as the forest's index marks them."""
        found = {HAS_FREE + name for name in self.stock}
        for kind, mask in ((ON_DEVICE, self.marks.get(OWNER)), *((ON_CARD, card) for _, card in self.cards)):
            if mask:
                found.update([HAS_FREE + kind + name for name, stock in self.stock.items() if stock.open & mask])
        return found


def lineage(provider: Provider, everyone: Mapping[str, Provider]) -> list[str]:
    """The provider and its ancestors, upwards."""
    uuids = [provider.uuid]
    while provider.parent:
        provider = everyone[provider.parent]
        uuids.append(provider.uuid)
    return uuids
