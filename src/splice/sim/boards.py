"""The NVIDIA boards that can be simulated, with their vGPU types."""

from typing import NamedTuple


class Profile(NamedTuple):
    """Of MIG."""

    id: int
    number: int  # by which NVML is asked for it
    slices: int
    size: int
    starts: tuple[int, ...]
    most: int
    gigabytes: int
    suffix: str = ""


class Board(NamedTuple):
    architecture: int
    gigabytes: int
    sizes: dict[str, tuple[int, ...]]  # of the time-sliced types, by series
    profiles: tuple[Profile, ...] = ()


class Type(NamedTuple):
    id: int
    name: str
    board: str
    series: str
    gigabytes: int
    most: int
    profile: Profile | None = None


_H100 = (
    Profile(19, 0, 1, 1, (0, 1, 2, 3, 4, 5, 6), 7, 10),
    Profile(20, 7, 1, 1, (0, 1, 2, 3, 4, 5, 6), 1, 10, "ME"),
    Profile(15, 9, 1, 2, (0, 2, 4, 6), 4, 20),
    Profile(14, 1, 2, 2, (0, 2, 4), 3, 20),
    Profile(9, 2, 3, 4, (0, 4), 2, 40),
    Profile(5, 3, 4, 4, (0,), 1, 40),
    Profile(0, 4, 7, 8, (0,), 1, 80),
)
_A40 = (4, 6, 8, 12, 16, 24, 48)
BOARDS = {
    "M60": Board(3, 8, {"Q": (1, 2, 4, 8), "B": (1, 2), "A": (4, 8)}),
    "P40": Board(4, 24, {"Q": (1, 2, 4, 8, 12, 24), "C": (4, 8, 12, 24), "B": (1, 2), "A": (12, 24)}),
    "V100": Board(5, 16, {"Q": (1, 2, 4, 8, 16), "C": (4, 8, 16), "B": (1, 2), "A": (8, 16)}),
    "A16": Board(7, 16, {"Q": (1, 2, 4, 8, 16), "C": (4, 8, 16)}),
    "A30": Board(7, 24, {"C": (4, 6, 8, 12, 24)}),
    "A40": Board(7, 48, {"Q": (1, 2, 3, *_A40), "C": _A40, "B": (1, 2), "A": (4,)}),
    "H100XM": Board(9, 80, {"C": (4, 5, 8, 10, 16, 20, 40, 80)}, _H100),
}


def _types() -> dict[int, Type]:
    rows: list[tuple[str, str, str, int, int, Profile | None]] = []
    for name, board in BOARDS.items():
        label = f"{'GRID' if board.architecture < 7 else 'NVIDIA'} {name}"
        for series, sizes in board.sizes.items():
            rows += [(f"{label}-{n}{series}", name, series, n, min(32, board.gigabytes // n), None) for n in sizes]
        for each in board.profiles:
            rows.append(
                (f"{label}-{each.slices}-{each.gigabytes}C{each.suffix}", name, "C", each.gigabytes, each.most, each)
            )
    return {number: Type(number, *row) for number, row in enumerate(rows, 500)}


TYPES = _types()


def mixed_starts(kind: Type) -> list[int]:
    """The region is halved for as long as the type fits, and the type keeps to the outer end of each piece."""

    def starts(low: int, high: int, upper: bool) -> list[int]:
        if (half := (high - low) // 2) < kind.gigabytes:
            return [high - kind.gigabytes if upper else low]
        return starts(low, low + half, False) + starts(high - half, high, True)

    barred = (8, 32) if (kind.board, kind.gigabytes) == ("A40", 1) else ()
    return [start for start in starts(0, BOARDS[kind.board].gigabytes, False) if start not in barred]
