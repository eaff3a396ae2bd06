"""How full one provider is. Equal ones are mostly one object, so what follows from them is worked out once."""

from functools import lru_cache

from splice.model.budget import Space, interned
from splice.model.provider import OWNER, Amounts, Inventory, Provider

Levels = tuple[tuple[str, int, int], ...]  # each class, how much of it is free, and how much there is
Fill = Space | Levels  # how full one device is


class Level:
    __slots__ = ("device", "fill", "limits", "others", "space")

    def __init__(
        self,
        inventories: tuple[tuple[str, Inventory], ...],
        usage: tuple[tuple[str, int], ...],
        space: Space | None,
        device: bool,
    ) -> None:
        used = dict(usage)
        free = [(name, each, max(0, each.capacity - used.get(name, 0))) for name, each in inventories]
        self.device, self.space = device, space  # a space only where shapes compete for it
        # Of each free class: the most that one consumer can get, and its inventory if that refuses smaller amounts.
        self.limits = tuple(
            [
                (name, min(left, each.max_unit), each if each.min_unit > 1 or each.step_size > 1 else None)
                for name, each, left in free
                if left
            ]
        )
        self.fill: Fill | None = None
        self.others: Levels = ()
        if not device:
            self.others = tuple([(name, left, each.capacity) for name, each, left in free])
        elif space or free:
            self.fill = interned(space or tuple([(name, left, max(i.capacity, i.total)) for name, i, left in free]))


_level = lru_cache(2048)(Level)


def level(provider: Provider, usage: Amounts | None = None) -> Level:
    space = budget.space if (budget := provider.budget) and len(budget.shapes) > 1 else None
    used = tuple(usage.items()) if usage else ()
    return _level(tuple(provider.inventories.items()), used, space, OWNER in provider.traits)
