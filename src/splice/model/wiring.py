"""How the devices of a host are connected. Two devices share a link if both have its hint."""

import re
from collections.abc import Iterable
from functools import lru_cache

from msgspec import Struct

from splice.model.budget import interned, union
from splice.model.errors import Invalid

AFFINITIES = ("nvlink", "switch", "numa")  # the links that a request may require
_NEAREST = "nearest switch"  # with `switch` there may be several switches between them, but no CPU
_NIC = "nic:"
LEVELS = 8  # of distance: four of PCIe with NVLink, then the same four without


def link_hints(
    kind: str, node: int | None, root_port: str | None, switch: str | None, nvlinks: Iterable[str]
) -> tuple[str, ...]:
    hints = [f"nvlink:{name}" for name in nvlinks] + [_NIC] * (kind == "nic")
    if switch:  # a root port has one link, so all switches below it are below one switch
        hints += f"switch:{root_port}", f"{_NEAREST}:{switch}"
    return interned(tuple(hints if node is None else [*hints, f"numa:{node}"]))


def clean_affinity(typed: str) -> str:
    """A kind of link, and perhaps a label that tells several sets of groups apart."""
    value = re.sub(r"\s*:\s*", ":", typed.strip().lower())
    if not re.fullmatch(rf"({'|'.join(AFFINITIES)})(:[a-z0-9_-]{{1,64}})?", value):
        raise Invalid(f"the value is {typed[:80]!r}. Use nvlink, switch or numa, or one with a label, as in switch:a.")
    return value


class Wiring(Struct, frozen=True, cache_hash=True):
    """By position, the mask of those that share a kind of link with it. That is 0 if it has no such link."""

    nvlink: tuple[int, ...] = ()
    switch: tuple[int, ...] = ()
    numa: tuple[int, ...] = ()
    nearest: tuple[int, ...] = ()
    nics: int = 0

    def sharing(self, affinity: str) -> tuple[int, ...]:
        return (self.nvlink, self.switch, self.numa)[AFFINITIES.index(affinity.partition(":")[0])]

    def level(self, one: int, other: int) -> int:
        """How far apart two devices are."""
        pcie = next((n for n, near in enumerate((self.nearest, self.switch, self.numa)) if near[one] >> other & 1), 3)
        return pcie if self.nvlink[one] >> other & 1 else LEVELS // 2 + pcie


@lru_cache(1024)
def wiring(hints: tuple[tuple[str, ...], ...]) -> Wiring:
    """From the hints of each position. Hosts of one build share the result, whatever their addresses."""
    having: dict[str, int] = {}
    for position, own in enumerate(hints):
        for hint in own:
            having[hint] = having.get(hint, 0) | 1 << position
    nvlink, switch, numa, nearest = (
        tuple([union(having[hint] for hint in own if hint.startswith(f"{kind}:")) for own in hints])
        for kind in (*AFFINITIES, _NEAREST)
    )
    return interned(Wiring(nvlink, switch, numa, nearest, having.get(_NIC, 0)))
