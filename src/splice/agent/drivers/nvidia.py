"""NVIDIA vGPUs, cut when they are bound: mdevs on the card, mdevs on its VFs, or the VFs themselves.

Slots are NVML's in mixed-size and MIG mode. In equal-size mode they only number the vGPUs of the one size that exists.
What NVML says of a card is read in `settle` and kept in its note, so that a look at the host never waits for NVML.
"""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cached_property

from splice.agent.config import Selector
from splice.agent.drivers import Driver, mdev, nvml, vfio
from splice.agent.guests import MDEVS
from splice.agent.machine import Fault, Machine, boot_id, number, read_attribute, text, wait
from splice.agent.naming import list_vgpu_traits
from splice.agent.scan import MDEV_PARENTS, PCI, Function, virtual_functions
from splice.agent.state import VgpuType
from splice.model import vgpu
from splice.model.budget import Terms, union
from splice.model.company import Company
from splice.model.provider import AS_MDEV, STANDALONE
from splice.protocol import CleaningReport, DeployableReport, Handle, Obstacle, Shape, Task

SRIOV_MANAGE = "/usr/lib/nvidia/sriov-manage"


def creatable(machine: Machine, parent: str) -> dict[int, str]:
    """By id, the names of the types that a card or VF would create now."""
    listed = re.findall(r"(?m)^(\d+)\s*:\s*(.*\S)", text(machine, f"{PCI}/{parent}/nvidia/creatable_vgpu_types"))
    listed += [(kind.type.rpartition("-")[2], kind.name) for kind in mdev.types_of(machine, parent) if kind.available]
    return {int(number): name for number, name in listed if number.isdecimal()}


def terms_of(types: dict[str, VgpuType], vfs: int | None, closed: tuple[str, ...] = ()) -> Terms:
    modes: dict[str, list[str]] = {}
    alike: dict[tuple[bool, int], list[str]] = {}
    companies: dict[Company, list[str]] = {}
    for name, kind in types.items():
        modes.setdefault(kind.group, []).append(name)
        companies.setdefault(kind.company, []).append(name)
        if kind.most < len(kind.placements):  # MIG counts by instance profile, whichever type is on it
            alike.setdefault((True, kind.profile) if kind.profile is not None else (False, kind.id), []).append(name)
    caps = [(min(types[name].most for name in names), tuple(names)) for names in alike.values()]
    caps += [] if vfs is None else [(vfs, tuple(types))]
    caps += [(0, closed)] if closed else []
    return Terms(
        tuple(map(tuple, modes.values())) if len(modes) > 1 else (),
        tuple(caps),
        tuple((company, tuple(names)) for company, names in companies.items()),
    )


class Nvidia(Driver):
    rank = 5

    @classmethod
    def suits(cls, card: Function, selector: Selector) -> bool:
        return bool(selector.vgpu)

    # Looking.

    @cached_property
    def _vfs(self) -> list[str]:
        return virtual_functions(self.machine, self.card)

    @property
    def _parents(self) -> list[str]:
        """Where vGPUs are made. Empty until the card is set up."""
        own = self.machine.exists(f"{MDEV_PARENTS}/{self.card.address}/mdev_supported_types")
        return [self.card.address] if own else self._vfs

    @property
    def _is_vfio(self) -> bool:
        return bool(self._vfs) and self.machine.exists(f"{PCI}/{self._vfs[0]}/nvidia/current_vgpu_type")

    @property
    def _stamp(self) -> str:
        return f"{boot_id(self.machine)} {text(self.machine, '/sys/module/nvidia/version')} {self.selector.vgpu}"

    def refusal(self) -> str | None:
        machine, card = self.machine, self.card
        if (card.vendor_id, card.kind) != ("10de", "gpu"):
            return f"{card.address} is not an NVIDIA GPU. Remove `vgpu` from its selector."
        vfs = [self.bus.functions.get(vf, Function(vf)) for vf in self._vfs] or self._future_vfs()
        if refusal := super().refusal() or next(filter(None, map(self.usage.nova.claim, vfs)), None):
            return refusal
        if not number(machine, f"{card.path}/sriov_totalvfs"):  # the host's driver confines an mdev on the PF
            return None
        return self.usage.iommu.find_isolation_error(card, self.selector.allow_unsafe_isolation)

    def _future_vfs(self) -> list[Function]:
        """Those that enabling SR-IOV would make. After a reboot Nova's configuration names them before they exist."""
        machine, card = self.machine, self.card
        offset, stride, total = (number(machine, f"{card.path}/sriov_{n}") for n in ("offset", "stride", "totalvfs"))
        if not (offset and total):
            return []
        domain, bus, slot, function = re.split("[:.]", card.address)
        first = (int(bus, 16) << 8 | int(slot, 16) << 3 | int(function)) + offset
        product = (text(machine, f"{card.path}/sriov_vf_device") or card.product_id).zfill(4)
        routes = (first + index * (stride or 0) for index in range(total))
        addresses = (f"{domain}:{route >> 8:02x}:{route >> 3 & 31:02x}.{route & 7}" for route in routes)
        return [Function(address, card.vendor_id, product, parent=card.address) for address in addresses]

    def _types(self) -> dict[str, VgpuType]:
        """The selected types by class: the default first, because a stock Placement is told only of the first."""
        known = {vgpu.class_of(kind.name): kind for kind in self.note.vgpu_types if kind.most and kind.placements}
        if not (known and self.note.vgpu_stamp.endswith(f" {self.selector.vgpu}")):
            raise Fault(f"{self.card.address} has no vGPU types yet. They are read from its driver as it is set up.")
        ranked = sorted(known, key=lambda name: (not name.endswith(("Q", "C")), known[name].size, name))
        chosen: dict[str, VgpuType] = {}
        for typed in filter(None, (self.selector.vgpu_default, *(self.selector.vgpu_types or ["*"]))):
            pattern = vgpu.class_of(typed.replace("*", "0ANY0")).replace("0ANY0", "*")
            if not (found := [name for name in ranked if fnmatchcase(name, pattern)]):
                hint = vgpu.nearest(pattern, known) or f" It has {', '.join(ranked)}."
                raise Fault(f"{self.card.address} has no vGPU type {typed} in {self.selector.vgpu} mode.{hint}")
            chosen |= {name: known[name] for name in found[: 1 if typed is self.selector.vgpu_default else None]}
        return chosen | {vgpu.PLAIN: next(iter(chosen.values()))}

    def _read_vf_type(self, vf: str) -> str:
        """The type id of the vGPU that `vf` is: "0" for none, and empty if the VF has no such interface."""
        return read_attribute(self.machine, f"{PCI}/{vf}/nvidia/current_vgpu_type")

    def _existing(self) -> dict[str, str]:
        """Each vGPU of the card, by UUID or VF, with its parent."""
        machine = self.machine
        if self._is_vfio:
            return {vf: vf for vf in self._vfs if self._read_vf_type(vf) not in ("", "0")}
        found = {uuid: machine.link(f"{MDEVS}/{uuid}").split("/")[-2:][0] for uuid in machine.names(MDEVS)}
        return {uuid: parent for uuid, parent in found.items() if parent in (self.card.address, *self._vfs)}

    def describe(self, tasks: Sequence[Task]) -> tuple[DeployableReport, ...]:
        types, is_vfio = self._types(), self._is_vfio
        guests, closed = self.usage.guests, tuple[str, ...]()
        if self.usage.nova.manages_mdevs:  # it would take an allocation of this class for one of its own
            if any(task.resource_class == vgpu.PLAIN for task in tasks):
                closed = (vgpu.PLAIN,)  # a shape that vanished under its holder would withhold the whole card
            else:
                del types[vgpu.PLAIN]
        before = self._existing()  # with the look after it, this leaves out what a job is creating or removing
        ours = {part for task in tasks for part in self.parts(task)}
        for unit in self.note.vfs.keys() - {str(task.unit) for task in tasks}:
            self.note.vfs.pop(unit, None)
        strays = before.keys() - ours and (before.keys() & self._existing().keys()) - ours
        everything = union(slots for kind in types.values() for slots in kind.placements)
        reasons = [f"The vGPU {name} belongs to no request. Remove it to free the card." for name in sorted(strays)]
        reasons += [] if self._parents else ["Its VFs are not enabled."]
        if guest := guests.holder((self.card.address,)):
            reasons.append(f"{guest} holds {self.card.address} whole.")
        # A Cyborg profile requests the class VGPU with the trait of a type, so only that class's type has the trait.
        type_traits = list_vgpu_traits(self.card, types[vgpu.PLAIN].name) if vgpu.PLAIN in types else []
        usable = sum(vf in ours or not guests.holder((vf,)) for vf in self._vfs)
        return (
            DeployableReport(
                self.card.address,
                tuple(Shape(name, kind.placements) for name, kind in types.items()),
                self.traits(STANDALONE if is_vfio else AS_MDEV, *type_traits),
                tuple(Obstacle(everything, reason) for reason in reasons[:1]),
                terms=terms_of(types, usable if self._vfs and self._parents == self._vfs else None, closed),
            ),
        )

    def _vf(self, task: Task) -> str | None:
        """The VF that is this unit's. One that has since passed to another unit is not."""
        named = task.handle.address if task.handle else None
        return self.note.vfs.get(str(task.unit)) or (named if named not in self.note.vfs.values() else None)

    def parts(self, task: Task) -> tuple[str, ...]:
        known = task.handle or str(task.unit) in self.note.vfs
        return ((known and self._is_vfio and self._vf(task)) or str(task.unit),)

    def _type(self, task: Task) -> VgpuType:
        asked = task.handle and task.handle.mdev_type
        named = next((kind for kind in self.note.vgpu_types if f"nvidia-{kind.id}" == asked), None)
        if kind := named or self._types().get(task.resource_class):
            return kind
        raise Fault(f"{self.card.address} no longer offers {task.resource_class}.")

    def _own_profile(self, task: Task) -> int | None:
        """Of the MIG instance that was made for this unit. Any other on its slots is someone else's."""
        noted = self.note.instances.get(task.slots)
        return self._type(task).profile if noted is None and task.handle else noted

    def _folder(self, task: Task) -> str:
        return f"{PCI if self._is_vfio else MDEVS}/{self.parts(task)[0]}/nvidia"

    def handle(self, task: Task) -> Handle | None:
        kind, parent = self._type(task), self._existing().get(self.parts(task)[0])
        placed = number(self.machine, f"{self._folder(task)}/placement_id") if self.selector.vgpu == "mixed" else None
        if parent is None or placed not in (None, nvml.first_slot(task.slots)):
            return None
        if not self._is_vfio:
            return Handle("MDEV", parent, task.unit, f"nvidia-{kind.id}")
        right = number(self.machine, f"{self._folder(task)}/current_vgpu_type") == kind.id
        return Handle("PCI", parent, managed=False) if right else None

    def settled(self, tasks: Sequence[Task]) -> bool:
        return self.note.vgpu_stamp == self._stamp and bool(self._parents)

    # Changing.

    def settle(self, tasks: Sequence[Task]) -> None:
        """In the order that the driver needs: MIG mode, VFs, and then mixed-size mode, which enabling VFs clears."""
        machine, address, mode = self.machine, self.card.address, self.selector.vgpu or ""
        if guest := self.usage.guests.holder((address,)):
            raise Fault(f"{guest} holds {address} whole.")
        for task in tasks:
            mdev.undefine(machine, task)  # or it would start with the VFs, before the card is ready
            if vf := self._vf(task):
                self.note.vfs[str(task.unit)] = vf
        vfio.release(machine, address)
        with nvml.ONE_AT_A_TIME:
            with nvml.opened(machine, address) as gpu:
                if gpu.is_mig() != (mode == "mig"):
                    self._empty(tasks)
                    gpu.set_mig(mode == "mig")
            if not self._parents and number(machine, f"{self.card.path}/sriov_totalvfs"):
                machine.run(SRIOV_MANAGE, "-e", address, timeout=180)
                del self._vfs
            if not self._parents or not wait(machine, self._has_interface, 10):
                raise Fault(f"{address} offers no vGPUs. Install NVIDIA's vGPU Manager, and start its services.")
            if refusal := self.refusal():
                raise Fault(refusal)
            with nvml.opened(machine, address) as gpu:
                self._set_sizes(gpu, tasks)
                if mode == "mig" and tasks and not self.note.vgpu_types:  # the agent has lost its state
                    self.note.vgpu_types, self.note.vgpu_stamp = tuple(gpu.types(mode)), f"stale {mode}"
                if any(
                    not any(task.slots == slots and self._own_profile(task) == profile for task in tasks)
                    for profile, slots in gpu.instances()
                ):
                    raise Fault(f"{address} has MIG instances of no request. Destroy them with `nvidia-smi mig`.")
                self.note.vgpu_types, self.note.vgpu_stamp = self._creatable(gpu.types(mode)), self._stamp

    def _creatable(self, types: list[VgpuType]) -> tuple[VgpuType, ...]:
        """Only an empty card lists all that it would create, and a MIG-backed type only once it has an instance."""
        if self.selector.vgpu == "mig":
            return tuple(types)
        if self._existing():
            listed = {kind.id for kind in self.note.vgpu_types}
        else:
            listed = set(creatable(self.machine, self._parents[-1]))
        return tuple([kind for kind in types if kind.id in listed] or types)

    def _has_interface(self) -> bool:
        return self._is_vfio or self.machine.exists(f"{MDEV_PARENTS}/{self._parents[-1]}/mdev_supported_types")

    def _empty(self, tasks: Sequence[Task]) -> None:
        """Make way for a change of mode. Idle vGPUs of these tasks are removed, and `prepare` makes them again."""
        existing = self._existing()
        idle = {self.parts(task)[0]: task for task in tasks if task.goal != "quarantine"}
        if fixed := [name for name in existing if name not in idle or self.usage.guests.running((name,))]:
            raise Fault(f"The mode of {self.card.address} cannot change while the vGPU {min(fixed)} exists.")
        for name in existing:
            self._remove(idle[name])

    def _remove(self, task: Task) -> None:
        mdev.remove(self.machine, task)
        if not (vf := self._vf(task)) or vf not in self._vfs:
            return
        if not (type_id := self._read_vf_type(vf)):
            if self._is_vfio or (task.handle and not task.handle.uuid):
                raise Fault(
                    f"The vGPU on {vf} cannot be removed, because that VF has left NVIDIA's driver. "
                    f"When the card has no guests, run `{SRIOV_MANAGE} -d {self.card.address}`."
                )
        elif type_id != "0":
            self.machine.write(f"{PCI}/{vf}/nvidia/current_vgpu_type", "0")
            if self._read_vf_type(vf) != "0":
                raise Fault(f"The driver kept the vGPU of type {type_id} on {vf}. Check the kernel's log.")

    def _set_sizes(self, gpu: nvml.Gpu, tasks: Sequence[Task] = ()) -> None:
        if gpu.is_mixed() != (mixed := self.selector.vgpu == "mixed"):
            self._empty(tasks)
            gpu.set_mixed(mixed)

    def _choose_parent(self, task: Task) -> str:
        if self._parents == [self.card.address]:
            return self.card.address
        existing = self._existing()
        busy = {*existing.values(), *self.note.vfs.values()}
        vacant = (vf for vf in self._vfs if vf not in busy and not self.usage.guests.holder((vf,)))
        if not (vf := self._vf(task) or existing.get(str(task.unit)) or next(vacant, None)):
            raise Fault(f"{self.card.address} has no free VF.")
        self.note.vfs[str(task.unit)] = vf
        return vf

    def _note_instance(self, gpu: nvml.Gpu, task: Task, profile: int) -> None:
        if not gpu.is_mig():
            raise Fault(f"{self.card.address} has left MIG mode, and is being set up again. Repeat the request.")
        if any(
            slots & task.slots and (p, slots) != (self._own_profile(task), task.slots) for p, slots in gpu.instances()
        ):
            raise Fault(
                f"A MIG instance of no request is in the way on {self.card.address}. See `nvidia-smi mig -lgi`."
            )
        self.note.instances[task.slots] = profile

    def prepare(self, task: Task) -> None:
        try:
            self._create(task)
        except Fault, OSError:
            # The card is not as `settle` left it. The mode stays, because the other units still need their types.
            self.note.vgpu_stamp = f"stale {self.note.vgpu_stamp.rpartition(' ')[2]}"
            raise

    def _create(self, task: Task) -> None:
        machine, kind = self.machine, self._type(task)
        with nvml.opened(machine, self.card.address) as gpu:
            self._set_sizes(gpu)  # someone may have run `sriov-manage` since
            parent = self._choose_parent(task)
            if kind.profile is not None:
                self._note_instance(gpu, task, kind.profile)
            self.note.save()  # neither a VF nor an instance shows who made it, and only what is noted is ever removed
            instance = None if kind.profile is None else gpu.cut(kind.profile, task.slots)
            try:
                if self.parts(task)[0] in self._existing():
                    pass
                elif self._is_vfio:
                    machine.write(f"{self._folder(task)}/current_vgpu_type", str(kind.id))
                else:
                    types = f"{MDEV_PARENTS}/{parent}/mdev_supported_types"
                    machine.write(f"{types}/nvidia-{kind.id}/create", str(task.unit))
            except OSError as error:
                others = ", ".join(creatable(machine, parent).values()) or "nothing"
                raise Fault(
                    f"The driver refused {kind.name} on {parent}: {error.strerror}. It offers {others}."
                ) from None
            start = nvml.first_slot(task.slots) if self.selector.vgpu == "mixed" else None
            for name, value in (("gpu_instance_id", instance), ("placement_id", start)):
                if value is not None and number(machine, path := f"{self._folder(task)}/{name}") != value:
                    machine.write(path, str(value))

    def clean(self, task: Task) -> None:
        with nvml.ONE_AT_A_TIME:
            self._remove(task)
            if self.selector.vgpu == "mig" and (profile := self._own_profile(task)) is not None:
                with nvml.opened(self.machine, self.card.address) as gpu:
                    gpu.destroy(profile, task.slots)
                self.note.instances.pop(task.slots, None)
        method = "vGPU and MIG instance removal" if self.selector.vgpu == "mig" else "vGPU removal"
        self.note.last_cleaning = CleaningReport(method, "the vGPU's frame buffer, which NVIDIA's driver scrubs")

    def rest(self, task: Task) -> None:
        self.note.vfs.pop(str(task.unit), None)
