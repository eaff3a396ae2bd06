"""Sets of CPUs, as Linux, libvirt and Nova spell them."""

import re
from collections.abc import Iterable
from functools import lru_cache

from more_itertools import consecutive_groups


@lru_cache(64)
def parse(text: str) -> frozenset[int]:
    """Such as "0-7,^2,16". Raises ValueError."""
    included, excluded = set[int](), set[int]()
    for item in dict.fromkeys(filter(None, re.sub(r"\s", "", text).split(","))):
        match = re.fullmatch(r"(\^?)([0-9]{1,4})(?:-([0-9]{1,4}))?", item)
        if not match or not (numbers := range(int(match[2]), int(match[3] or match[2]) + 1)):
            raise ValueError(f"{item!r} is not a CPU or a range of them. Write them as 0-7,^2,16")
        (excluded if match[1] else included).update(numbers)
    return frozenset(included - excluded)


def spell(cpus: Iterable[int]) -> str:
    return _spelt(frozenset(cpus))


@lru_cache(512)
def _spelt(cpus: frozenset[int]) -> str:
    runs = map(list, consecutive_groups(sorted(cpus)))
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
