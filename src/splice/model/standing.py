"""All that the scheduling policy knows of a host. Hosts with equal standings are appraised once."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

from msgspec import Struct

from splice.model.budget import Space, interned
from splice.model.level import Fill, Levels
from splice.model.tree import Tree
from splice.model.wiring import Wiring

_WIDEST = 256  # providers of a host whose devices the policy still compares pair by pair
Policy = Literal["pack", "spread"]
Resources = tuple[tuple[str, int], ...]


class Bay(Struct, frozen=True, cache_hash=True):
    """The devices of a host, by position."""

    wiring: Wiring
    marks: tuple[frozenset[str], ...]
    fills: tuple[Fill | None, ...]


class Standing(Struct, frozen=True, cache_hash=True):
    bay: Bay
    others: Levels  # what is not on a device, such as CPUs and memory


def standing(tree: Tree) -> Standing:
    others: dict[str, tuple[int, int]] = {}
    for each in tree.levels:
        for name, free, total in each.others:
            before = others.get(name, (0, 0))
            others[name] = before[0] + free, before[1] + total
    fills = tuple([each.fill for each in tree.levels]) if len(tree.ids) <= _WIDEST else (None,) * len(tree.ids)
    bay = _bay(tree.wiring, tuple([(each.traits, each.hints) for each in tree.providers]), fills)
    return _standing(bay, tuple([(name, *each) for name, each in others.items() if each[1] > 0]))


_standing = lru_cache(4096)(Standing)


@lru_cache(4096)
def _bay(wiring: Wiring, marks: tuple[tuple[Sequence[str], Sequence[str]], ...], fills: tuple[Fill | None, ...]) -> Bay:
    own = [frozenset([*traits, *hints] if each else ()) for (traits, hints), each in zip(marks, fills, strict=True)]
    return Bay(wiring, interned(tuple(own)), fills)


@lru_cache(2**14)
def levels(device: Fill) -> Levels:
    """Of a space: how many of each shape fit now, and how many fit when it is empty."""
    if not isinstance(device, Space):
        return device
    empty = Space(device.shapes, 0, device.terms)
    return tuple([(name, device.room(name), most) for name, _ in device.shapes if (most := empty.room(name))])


@lru_cache(2**14)
def spare(device: Fill) -> float:
    """The share of it that is free. Exactly 1 if nothing is taken."""
    shares = [free / total for _, free, total in levels(device)] or [0.0]
    return sum(shares) / len(shares)


@lru_cache(2**15)
def taking(device: Fill, resources: Resources) -> Fill | None:
    """As it would be without these, or None if they do not fit."""
    amounts = dict(resources)
    if not isinstance(device, Space):
        after = tuple([(name, free - amounts.pop(name, 0), total) for name, free, total in device])
        return None if amounts or any(free < 0 for _, free, _ in after) else after
    if (placed := device.fits(amounts)) is None:
        return None
    present = (
        sorted([*device.present, *(shape for shape, _ in placed)]) if device.terms.modes or device.terms.caps else ()
    )
    return Space(device.shapes, device.taken | sum(slots for _, slots in placed), device.terms, tuple(present))
