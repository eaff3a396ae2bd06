"""NVIDIA's host driver for one simulated GPU. It keeps the vendor's limits by code of its own."""

from dataclasses import dataclass, field

from splice.sim.boards import BOARDS, TYPES, Profile, Type, mixed_starts


@dataclass
class Vgpu:
    type: Type
    parent: str
    place: int | None  # its first gigabyte in mixed-size mode, or the id of its MIG instance


@dataclass
class Instance:
    profile: Profile
    start: int
    engines: list[int] = field(default_factory=list)


@dataclass
class Gpu:
    board: str
    has_vfs: bool
    mig: bool = False
    mixed: bool = False
    vgpus: dict[str, Vgpu] = field(default_factory=dict)  # by UUID, or by VF
    instances: dict[int, Instance] = field(default_factory=dict)
    barred: frozenset[str] = frozenset()  # names of types that NVML lists and the driver will not create

    @property
    def types(self) -> list[Type]:
        return [kind for kind in TYPES.values() if kind.board == self.board]

    def places(self, kind: Type, without: str = "") -> list[int | None]:
        """Where one more of a type could go now."""
        others = [each for name, each in self.vgpus.items() if name != without]
        if kind.board != self.board or bool(kind.profile) != self.mig or kind.name in self.barred:
            return []
        if self.mig:
            served = {each.place for each in others}
            return [n for n, each in self.instances.items() if each.profile == kind.profile and n not in served]
        if self.mixed:
            used = {(each.place or 0) + n for each in others for n in range(each.type.gigabytes)}
            return [start for start in mixed_starts(kind) if used.isdisjoint(range(start, start + kind.gigabytes))]
        one_type = BOARDS[self.board].architecture < 5
        alike = all(each.type == kind if one_type else each.type.gigabytes == kind.gigabytes for each in others)
        return [None] * (kind.most - len(others)) if alike else []

    def available(self, parent: str, kind: Type) -> int:
        if self.has_vfs:
            return int(bool(self.places(kind)) and all(each.parent != parent for each in self.vgpus.values()))
        return len(self.places(kind))

    def create(self, name: str, parent: str, kind: Type) -> bool:
        if possible := bool(self.available(parent, kind)):
            self.vgpus[name] = Vgpu(kind, parent, self.places(kind)[0])
        return possible

    def move(self, name: str, place: int) -> bool:
        if possible := place in self.places(self.vgpus[name].type, name):
            self.vgpus[name].place = place
        return possible

    def can_cut(self, profile: Profile, start: int) -> bool:
        used = {each.start + n for each in self.instances.values() for n in range(each.profile.size)}
        count = sum(each.profile == profile for each in self.instances.values())
        return start in profile.starts and count < profile.most and used.isdisjoint(range(start, start + profile.size))


def per_guest(kind: Type) -> int:
    board = BOARDS[kind.board]
    if kind.series not in ("Q" if board.architecture == 3 else "QC"):
        return 1
    return 16 if board.architecture >= 5 or kind.gigabytes == board.gigabytes else 1


def would_start(kinds: list[Type]) -> bool:
    """Whether the driver lets a guest with these vGPUs start."""
    return len({(kind.board, kind.series) for kind in kinds}) < 2 and all(len(kinds) <= per_guest(k) for k in kinds)
