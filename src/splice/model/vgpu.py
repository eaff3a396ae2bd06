"""NVIDIA's names for vGPU types, and its rule for several in one guest."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from splice.model.company import Company, clash
from splice.model.errors import suggestion

PLAIN, PREFIX = "VGPU", "CUSTOM_VGPU_"
MAXWELL, PASCAL, VOLTA = 3, 4, 5  # as NVML numbers them
MOST = 16
_NAME = re.compile(rf"{PREFIX}(\w+?)(?:_([1-9]))?_([0-9]{{1,4}})([ABCQ])(?:ME|NOME|MEALL|GFX|4)?", re.ASCII)
# The gigabytes of one GPU of each board before Volta. A host's report overrules this.
_EARLY = {"M6": 8, "M10": 8, "M60": 8, "P4": 8, "P6": 16, "P40": 24, "P100": 16, "P100X": 16, "P100C": 12}


class Name(NamedTuple):
    board: str
    slices: int  # of MIG; 0 for a time-sliced type
    gigabytes: int
    series: str


def class_of(name: str) -> str:
    """The resource class of a type, from any spelling: A40-16C, NVIDIA A40-16C, or the class itself."""
    words = re.sub(r"[^A-Z0-9]+", "_", name.strip().upper())
    return PREFIX + re.sub(rf"^({PREFIX}|GRID_|NVIDIA_)", "", words)


def parse(resource_class: str) -> Name | None:
    """None for other classes, and for the few types whose names have no series."""
    parts = _NAME.fullmatch(resource_class)
    return Name(parts[1], int(parts[2] or 0), int(parts[3]), parts[4]) if parts else None


def spelling_hint(typed: str) -> str:
    """For what is not a class but looks like a vGPU type, a MIG profile or an mdev type. Empty for anything else."""
    if re.fullmatch(r"(?i)(mig[ _-])?\d+g\.\d+gb.*", typed):
        return " Name the vGPU type that a MIG profile backs, such as H100XM-1-10C for 1g.10gb."
    if re.fullmatch(r"(?i)nvidia-\d+", typed):
        return " Name a vGPU type as NVIDIA does, such as A40-16C, not by its mdev type."
    if (name := parse(class_of(typed))) and not name.board.startswith("CUSTOM"):
        return f" For the vGPU type, write {class_of(typed)}."
    if re.fullmatch(r"(?i)((nvidia|grid) )?[a-z]+\d\w*(-\d+){1,2}", typed):
        return f" The name of a vGPU type ends in its series, such as {typed.upper()}C or {typed.upper()}Q."
    return ""


def company(
    resource_class: str,
    architecture: int,
    whole: bool,
    fractions: bool | None = None,
    most: int | None = None,
    mixes: bool = True,
) -> Company:
    """What a type may share a guest with. The last three are the driver's answers, which overrule the architecture."""
    name = parse(resource_class)
    kin = f"board {name.board}, series {name.series}" if name and mixes else f"only {resource_class}"
    series = "Q" if architecture <= MAXWELL else "Q and C"
    if most in (None, 1) and not (name and name.series in series.split()):
        return Company(kin, 1, f"only the {series} series combine")
    if not whole and not (architecture >= VOLTA if fractions is None else fractions):
        return Company(kin, 1, "on this board only whole GPUs combine")
    return Company(kin, min(most or MOST, MOST))


def never_legal(amounts: Mapping[str, int], reported: Mapping[str, Collection[Company]]) -> str | None:
    """The rule that a guest with these classes would break on any host. `reported` is what hosts say of them."""
    options = {
        each: reported.get(each) or [_presumed(each, name)] for each in amounts if (name := parse(each)) is not None
    }
    if (total := sum(amounts[each] for each in options) + amounts.get(PLAIN, 0)) > MOST:
        return f"a guest may have at most {MOST} vGPUs, not {total}"
    reason = None
    for kin in {each.kin: None for companies in options.values() for each in companies}:
        # Of each type's companies, the most generous of this kin.
        best = {(n, max(each, key=lambda c: (c.kin == kin, c.most))): amounts[n] for n, each in options.items()}
        if PLAIN in amounts:  # some GPU's default type may suit
            best[PLAIN, Company(kin, MOST)] = amounts[PLAIN]
        if not (broken := clash(best)):
            return None
        reason = reason or broken
    return reason


def _presumed(resource_class: str, name: Name) -> Company:
    architecture = VOLTA if name.board not in _EARLY else MAXWELL if name.board[0] == "M" else PASCAL
    return company(resource_class, architecture, name.gigabytes == _EARLY.get(name.board))


def nearest(resource_class: str, known: Iterable[str]) -> str:
    """As `suggestion`, but for a type of a known board, those of the nearest sizes."""
    wanted, names = parse(resource_class), {each: parse(each) for each in known}
    ranked = sorted(
        (name.series != wanted.series, abs(name.gigabytes - wanted.gigabytes), name.slices != wanted.slices, each)
        for each, name in names.items()
        if wanted and name and name.board == wanted.board
    )
    return f" Did you mean {' or '.join(r[-1] for r in ranked[:3])}?" if ranked else suggestion(resource_class, names)
