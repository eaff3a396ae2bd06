"""Quick proofs that needs cannot all be met, so that the search need not try."""

from collections.abc import Sequence
from functools import lru_cache


@lru_cache(4096)
def positions(mask: int) -> tuple[int, ...]:
    return tuple([position for position in range(mask.bit_length()) if mask >> position & 1])


def may_fit(wants: Sequence[tuple[int, int]], room: Sequence[int]) -> bool:
    """False only if the (mask, amount) pairs cannot be packed into `room`. Exact when the amounts are equal."""
    options = [([p for p in positions(mask) if room[p] >= amount], amount) for mask, amount in wants]
    if sum(amount for _, amount in options) > sum(room[p] for p in {p for each, _ in options for p in each}):
        return False
    return all(
        _match([each for each, amount in options if amount >= size], [left // size for left in room])
        for size in {amount for _, amount in options}
    )


def _match(options: Sequence[Sequence[int]], seats: Sequence[int]) -> bool:
    """Whether everyone gets a seat at one of their options, by augmenting paths."""
    seated: dict[int, list[int]] = {}

    def seat(who: int, tried: set[int]) -> bool:
        for position in options[who]:
            if len(there := seated.setdefault(position, [])) < seats[position]:
                there.append(who)
                return True
        for position in options[who]:
            if position not in tried:
                tried.add(position)
                for chair, other in enumerate(seated[position]):
                    if seat(other, tried):
                        seated[position][chair] = who
                        return True
        return False

    return all(seat(who, set()) for who in range(len(options)))
