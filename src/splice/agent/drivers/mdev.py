"""Mediated devices of any parent, with types that share one pool.

If the empty parent holds N of a type, each takes 1/N of the pool. The pool is cut wherever one of these shares ends,
and the pieces are the slots.
"""

from collections.abc import Sequence
from fractions import Fraction

from msgspec import Struct

from splice.agent.config import Selector
from splice.agent.drivers import Driver
from splice.agent.guests import MDEVS
from splice.agent.machine import Fault, Machine, number, text
from splice.agent.naming import custom, list_vgpu_traits
from splice.agent.scan import ADDRESS, MDEV_PARENTS, Function
from splice.model.errors import suggestion
from splice.model.provider import AS_MDEV, STANDALONE
from splice.protocol import CleaningReport, DeployableReport, Handle, Obstacle, Shape, Task


class MdevType(Struct, frozen=True):
    type: str
    name: str
    device_api: str
    available: int
    devices: tuple[str, ...]


def types_of(machine: Machine, parent: str) -> list[MdevType]:
    folder = f"{MDEV_PARENTS}/{parent}/mdev_supported_types"
    return [
        MdevType(
            name,
            text(machine, f"{folder}/{name}/name"),
            text(machine, f"{folder}/{name}/device_api"),
            number(machine, f"{folder}/{name}/available_instances") or 0,
            tuple(machine.names(f"{folder}/{name}/devices")),
        )
        for name in machine.names(folder)
    ]


def undefine(machine: Machine, task: Task) -> None:
    """Nova defines an mdev that it finds missing, and libvirt has mdevctl create that again at every boot."""
    if task.handle and machine.exists(f"/etc/mdevctl.d/{task.handle.address}/{task.unit}"):
        machine.run("mdevctl", "undefine", "--uuid", str(task.unit))


def remove(machine: Machine, task: Task) -> None:
    undefine(machine, task)
    if machine.exists(path := f"{MDEVS}/{task.unit}"):
        machine.write(f"{path}/remove", "1")
    if machine.exists(path):
        raise Fault(f"The mdev {task.unit} still exists after its removal. Stop whatever creates it, such as mdevctl.")


class Mdev(Driver):
    @classmethod
    def suits(cls, card: Function, selector: Selector) -> bool:
        return bool(selector.mdev_types)

    @classmethod
    def find(cls, machine: Machine, selector: Selector) -> list[Function]:
        name = selector.parent or ""
        return [Function(name)] if name in machine.names(MDEV_PARENTS) and not ADDRESS.fullmatch(name) else []

    def _types(self) -> dict[str, MdevType]:
        """The selected types, by resource class."""
        supported = types_of(self.machine, self.card.address)
        known = {name: kind for kind in supported for name in (kind.name, kind.type)}
        for name in self.selector.mdev_types:
            if name not in known:
                hint = suggestion(name, known) or " Load its driver, and see `splice discover`."
                raise Fault(f"{self.card.address} has no mdev type {name}.{hint}")
            if known[name].device_api != "vfio-pci":
                raise Fault(f"The mdev type {name} is {known[name].device_api}, and only vfio-pci can be attached.")
        chosen = [known[name] for name in self.selector.mdev_types]
        return {self.selector.resource_class or custom("MDEV", kind.type): kind for kind in chosen}

    def _capacities(self, types: list[MdevType], present: list[str]) -> list[int]:
        """`available_instances` says how many more fit, so it shows a type's share only while no other type exists."""
        for kind in types:
            if not self.note.capacities.get(kind.type):
                if len(kind.devices) != len(present):
                    raise Fault(f"The room for {kind.type} cannot be measured while mdev {present[0]} exists.")
                self.note.capacities |= {kind.type: kind.available + len(kind.devices)}
        return [self.note.capacities[kind.type] for kind in types]

    def describe(self, tasks: Sequence[Task]) -> tuple[DeployableReport, ...]:
        present = [uuid for kind in types_of(self.machine, self.card.address) for uuid in kind.devices]
        types = self._types()
        capacities = self._capacities(list(types.values()), present)
        cuts = sorted({Fraction(index, count) for count in capacities if count for index in range(count + 1)})
        bit = {cut: 1 << index for index, cut in enumerate(cuts)}
        ours = {str(task.unit) for task in tasks}
        shapes = []
        for (resource_class, kind), count in zip(types.items(), capacities, strict=True):
            placements = [bit[Fraction(index + 1, count)] - bit[Fraction(index, count)] for index in range(count)]
            # Where types do not mix freely, the parent has less room than the shares say. It is right.
            free = [slots for slots in placements if not any(task.slots & slots for task in tasks)]
            # An mdev without a task withholds the parent below. As a fault, it would stop its own cleaning.
            excess = free[kind.available :] if ours.issuperset(present) else []
            if placements := [slots for slots in placements if slots not in excess]:
                shapes.append(Shape(resource_class, tuple(placements)))
        if not shapes:
            raise Fault(f"{self.card.address} has no room for an mdev of the selected types.")
        obstacles = tuple(
            Obstacle(bit[Fraction(1)] - 1, f"The mdev {uuid} belongs to no request. Remove it to free the parent.")
            for uuid in present
            if uuid not in ours
        )
        type_traits = [trait for kind in types.values() for trait in list_vgpu_traits(self.card, kind.name)]
        traits = self.traits(AS_MDEV if self.card.vendor_id else STANDALONE, *type_traits)
        return (DeployableReport(self.card.address, tuple(shapes), traits, obstacles[:1]),)

    def parts(self, task: Task) -> tuple[str, ...]:
        return (str(task.unit),)

    def _type(self, task: Task) -> str:
        if task.handle and task.handle.mdev_type:
            return task.handle.mdev_type
        if kind := self._types().get(task.resource_class):
            return kind.type
        raise Fault(f"{self.card.address} no longer offers {task.resource_class}.")

    def _folder(self, task: Task) -> str:
        return f"{MDEV_PARENTS}/{self.card.address}/mdev_supported_types/{self._type(task)}"

    def handle(self, task: Task) -> Handle | None:
        if not self.machine.exists(f"{self._folder(task)}/devices/{task.unit}"):
            return None
        parent = self.card.address if self.card.vendor_id else None
        return Handle("MDEV", parent, task.unit, self._type(task), physical_network=self.selector.physnet)

    def prepare(self, task: Task) -> None:
        if not self.handle(task):
            self.machine.write(f"{self._folder(task)}/create", str(task.unit))

    def clean(self, task: Task) -> None:
        remove(self.machine, task)
        clears = "the mdev's state; its memory only if the parent's driver clears that"
        self.note.last_cleaning = CleaningReport("mdev removal", clears)
