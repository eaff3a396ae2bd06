"""The state of a simulated host's devices, and the rules that Linux applies to changing it."""

import errno
import itertools
import os
import threading
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field

from splice.sim.boards import TYPES
from splice.sim.drive import Drive
from splice.sim.fpga import Region
from splice.sim.spec import KINDS, Card, Parent, Spec
from splice.sim.vgpu import Gpu, would_start


def refuse(code: int) -> OSError:
    return OSError(code, os.strerror(code))


@dataclass(eq=False)
class Function:
    card: Card
    address: str
    serial: str
    group: int
    parent: Function | None = None
    drive: Drive | None = None
    gpu: Gpu | None = None  # of a physical function
    region: Region | None = None  # the same
    driver: str = ""
    override: str = ""
    instance: int = 0  # the number in the names of its device nodes, which changes with each probe
    autoprobe: bool = True
    vfs: list[Function] = field(default_factory=list)
    qat: dict[str, str] = field(default_factory=lambda: {"state": "up", "cfg_services": "sym;asym"})
    memory: str = ""  # what a guest left, until a reset that clears it
    resets: int = 0
    has_reset: bool = False  # whether it had a reset method when it was enumerated
    reset_methods: list[str] = field(default_factory=list)
    # What can be made to go wrong.
    reset_fails: bool = False
    flr_times_out: bool = False
    dies_on_reset: bool = False
    bind_fails: bool = False  # to VFIO
    dead: bool = False
    bind_seconds: float = 0
    reset_seconds: float = 0

    @property
    def on_vfio(self) -> bool:
        return bool(self.driver) and self.driver in ("vfio-pci", self.card.variant_driver)

    @property
    def fit_for_vfio(self) -> bool:
        denied = self.card.id in ("8086:0435", "8086:19e2", "8086:37c8")
        return self.card.iommu and not (self.vfs or self.bind_fails or denied)

    @property
    def allows_bus_reset(self) -> bool:
        """Bus 0 is a root bus, which has no bridge to reset it."""
        return self.card.reset != "none" and self.address.split(":")[1] != "00"

    def is_cleared_by(self, method: str) -> bool:
        """No `pm` reset clears memory, no reset an Intel FPGA's, and no FLR a whole GPU's or an Alveo's."""
        if method == "pm" or (self.card.kind == "dfl" and self.index < 2):
            return False
        return method == "bus" or bool(self.parent) or self.card.kind not in ("gpu", "alveo", "alveo-user")

    @property
    def index(self) -> int:
        """1 for the first VF, and 0 for a physical function."""
        return self.parent.vfs.index(self) + 1 if self.parent else 0


@dataclass
class Mdev:
    parent: str
    type: str
    group: int
    memory: str = ""


@dataclass
class Guest:
    parts: tuple[str, ...]
    running: bool
    defined: bool


class Kernel:
    """Callers hold `changed`, which is notified when a guest lets go."""

    def __init__(self, name: str, spec: Spec) -> None:
        self.hostname, self.machine_id = name, uuid.uuid5(uuid.NAMESPACE_DNS, name).hex
        self.changed = threading.Condition()
        self.functions: dict[str, Function] = {}
        self.parents: dict[str, Card | Parent] = {parent.name: parent for parent in spec.parents}
        self.mdevs: dict[str, Mdev] = {}
        self.guests: dict[str, Guest] = {}
        self.files: dict[str, str] = {}  # outside /sys and /proc
        self.modules: set[str] = set()
        self.nvml_clients = 0
        self.nodes = spec.nodes
        self.boot_id = uuid.uuid4().hex
        self._numbers, self._groups = itertools.count(1), dict[str, int]()
        for card in spec.cards:
            self.plug(card)

    def plug(self, card: Card) -> None:
        group = self._groups.setdefault(card.group or card.address[:-2], next(self._numbers))
        serial = card.serial or uuid.uuid5(uuid.NAMESPACE_DNS, self.machine_id + card.address).hex[:16]
        function = Function(card, card.address, serial, group, drive=Drive(card) if card.kind == "nvme" else None)
        function.region = Region(card.interface) if card.kind in ("dfl", "alveo") else None
        self.functions[card.address] = function
        self._enumerate(function)

    def _enumerate(self, function: Function) -> None:
        # Linux probes reset methods before it has found the later functions of the bus.
        is_first = not function.parent and min(f.address for f in self._bus_of(function)) == function.address
        function.reset_methods = self._list_reset_methods(function, is_alone=is_first)
        function.has_reset = bool(function.reset_methods)
        self.probe(function)

    def unplug(self, address: str) -> None:
        function = self.functions.pop(address)
        self._drop_children(function)

    def reboot(self) -> None:
        self.boot_id, self.modules = uuid.uuid4().hex, set()
        self.guests = {name: Guest(guest.parts, False, True) for name, guest in self.guests.items() if guest.defined}
        self.mdevs.clear()
        for function in [function for function in self.functions.values() if not function.parent]:
            self._drop_children(function)
            function.driver, function.override, function.memory, function.autoprobe = "", "", "", True
            if function.region:
                function.region.wipe()
            self._enumerate(function)

    def _drop_children(self, function: Function) -> None:
        self._drop_vfs(function)
        self.parents.pop(function.address, None)
        self.mdevs = {name: mdev for name, mdev in self.mdevs.items() if mdev.parent != function.address}

    def _drop_vfs(self, function: Function) -> None:
        for vf in function.vfs:
            del self.functions[vf.address]
        if function.card.board and not function.parent:
            for parent in (function, *function.vfs):
                self.parents.pop(parent.address, None)
                self.mdevs = {name: mdev for name, mdev in self.mdevs.items() if mdev.parent != parent.address}
            function.gpu = Gpu(function.card.board, bool(function.card.max_vfs))
        function.vfs = []
        if function.drive and not function.parent:
            function.drive.take_vfs_offline()

    def _await_release(self, *parts: str) -> None:
        """The kernel asks a running guest to let go, and blocks until it does."""
        self.changed.wait_for(lambda: not any(g.running and set(parts) & set(g.parts) for g in self.guests.values()))

    def probe(self, function: Function) -> None:
        """A driver that will not take the function leaves it unbound, and says nothing."""
        own = KINDS[function.card.kind][1]
        automatic = not function.parent or function.parent.autoprobe
        driver = function.override or (own if automatic else "")
        if function.driver or not driver or function.dead:
            return
        if driver == own:
            if function.parent and function.drive and function.index not in function.drive.online:
                return
            card = function.card
            if function.region:
                function.region.port_released = False
            if card.board and not function.parent:
                function.gpu = Gpu(card.board, bool(card.max_vfs))
            on_vfs = bool(card.board and card.max_vfs)
            if (card.mdev_types or card.board) and not card.vendor_vfio and bool(function.parent) == on_vfs:
                self.parents[function.address] = card
        elif driver.replace("-", "_") not in self.modules or not function.fit_for_vfio:
            return
        function.driver, function.instance = driver, next(self._numbers)

    def unbind(self, driver: str, address: str) -> None:
        function = self.functions.get(address)
        if not function or function.driver != driver:
            raise refuse(errno.ENODEV)
        mdevs = [name for name, mdev in self.mdevs.items() if mdev.parent == address]
        self._await_release(address, *mdevs, *(vf.address for vf in function.vfs))
        self._drop_children(function)
        function.driver = ""

    def _list_reset_methods(self, function: Function, *, is_alone: bool) -> list[str]:
        if function.parent:
            return ["flr"]
        methods = {"function": ["flr"], "pm": ["pm"]}.get(function.card.reset, [])
        return methods + ["bus"] * (is_alone and function.allows_bus_reset)

    def set_reset_methods(self, function: Function, value: str) -> None:
        supported = self._list_reset_methods(function, is_alone=self._bus_of(function) == [function])
        methods = supported if value == "default" else value.split()
        if not set(methods) <= set(supported):
            raise refuse(errno.EINVAL)
        function.reset_methods = methods

    def reset(self, function: Function) -> None:
        """Use the first method that succeeds. ENOTTY means that none applies, or that the function timed out."""
        for method in function.reset_methods:
            if method == "flr" and function.flr_times_out:
                continue
            if method != "bus" or self._bus_of(function) == [function]:
                return self._apply_reset([function], method)
        raise refuse(errno.ENOTTY)

    def reset_bus(self, groups: Sequence[int], address: str) -> None:
        """VFIO's hot reset, which needs every function of the bus, in any number of groups."""
        members = self._bus_of(self.functions[address])
        if any(self.group_of(part) in groups for g in self.guests.values() if g.running for part in g.parts):
            raise refuse(errno.EBUSY)
        if self.functions[address].parent or not all(member.allows_bus_reset for member in members):
            raise refuse(errno.ENODEV)
        if any(member.group not in groups or not member.on_vfio for member in members):
            raise refuse(errno.EINVAL)
        self._apply_reset(members, "bus")

    def _bus_of(self, function: Function) -> list[Function]:
        return [f for f in self.functions.values() if f.address[:-5] == function.address[:-5] and not f.parent]

    def _apply_reset(self, functions: list[Function], method: str) -> None:
        if any(function.reset_fails for function in functions):
            raise refuse(errno.EIO)
        for function in functions:
            function.resets += 1
            function.dead |= function.dies_on_reset
            if function.is_cleared_by(method):
                function.memory = ""
        if functions[0].dead:  # after a bus reset, Linux waits only for the first function
            raise refuse(errno.ENOTTY)

    def clear_fpga_memory(self, function: Function) -> None:
        if function.region and function.region.clear_fails:
            raise refuse(errno.ETIMEDOUT)
        for member in (function, *function.vfs[:1]):
            member.memory = ""

    def set_vfs(self, function: Function, count: int, by_vendor: bool = False) -> None:
        if function.gpu and not by_vendor:
            raise refuse(errno.ENOENT)
        if count > function.card.max_vfs:
            raise refuse(errno.ERANGE)
        if count == len(function.vfs):
            return None
        if not function.driver or function.on_vfio:
            raise refuse(errno.ENOENT)
        if not count:
            self._await_release(*(vf.address for vf in function.vfs))
            return self._drop_vfs(function)
        if function.vfs:
            raise refuse(errno.EBUSY)
        ofs = function.card.id == "8086:bcce"  # only Intel's own driver makes more VFs than ports were released
        if function.region and not (function.region.port_released and (count == 1 or ofs)):
            raise refuse(errno.EINVAL)
        domain, bus, _ = function.address.split(":")
        for index in range(function.card.max_vfs if function.card.kind == "qat" else count):
            # Neither next to the PF nor next to each other, as on real cards.
            route = int(bus, 16) * 256 + 128 + 2 * index + int(function.address[-1])
            address = f"{domain}:{route >> 8:02x}:{route >> 3 & 31:02x}.{route & 7}"
            vf = Function(function.card, address, function.serial, next(self._numbers), function, function.drive)
            self.functions[address] = vf
            function.vfs.append(vf)
            self._enumerate(vf)
        return None

    def move_port(self, function: Function, release: bool) -> None:
        if not function.region or function.region.port_released == release:
            raise refuse(errno.EBUSY)
        function.region.port_released = release

    def reset_alveo(self, manager: Function) -> None:
        """XRT resets the bus of each FPGA of the board, even if a guest uses it."""
        serial = manager.card.vpd_serial or manager.serial
        managers = [f for f in self.functions.values() if f.region and (f.card.vpd_serial or f.serial) == serial]
        for members in map(self._bus_of, managers):
            self._apply_reset(members, "bus")
            for member in members:
                if member.region:
                    member.region.wipe()

    def set_qat(self, function: Function, name: str, value: str) -> None:
        if name == "cfg_services" and function.qat["state"] == "up":
            raise refuse(errno.EINVAL)
        if value not in (
            ("up", "down")
            if name == "state"
            else ("sym;asym", "asym;sym", "dc", "sym", "asym", "dcc", "asym;dc", "dc;asym", "sym;dc", "dc;sym")
        ):
            raise refuse(errno.EINVAL)
        if value == "down":
            self.set_vfs(function, 0)
        function.qat[name] = value

    def gpu_of(self, address: str) -> Gpu | None:
        function = self.functions.get(address)
        return (function.parent or function).gpu if function else None

    def set_vgpu_type(self, gpu: Gpu, vf: Function, number: int) -> None:
        if any(guest.running and vf.address in guest.parts for guest in self.guests.values()):
            raise refuse(errno.EPERM)
        if not number:
            gpu.vgpus.pop(vf.address, None)
            vf.memory = ""
        elif number not in TYPES or not gpu.create(vf.address, vf.address, TYPES[number]):
            raise refuse(errno.EIO)

    def mdev_types(self, parent: str) -> dict[str, str]:
        """Each with its name."""
        if gpu := self.gpu_of(parent):
            return {f"nvidia-{kind.id}": kind.name for kind in gpu.types}
        return {kind: kind for kind in self.parents[parent].mdev_types}

    def available(self, parent: str, kind: str) -> int:
        if gpu := self.gpu_of(parent):
            return gpu.available(parent, TYPES[int(kind.removeprefix("nvidia-"))])
        sizes = self.parents[parent].mdev_types
        used = sum(sizes[mdev.type] for mdev in self.mdevs.values() if mdev.parent == parent)
        return (self.parents[parent].mdev_pool - used) // sizes[kind]

    def create_mdev(self, parent: str, kind: str, name: str) -> None:
        try:
            name = str(uuid.UUID(name))
        except ValueError:
            raise refuse(errno.EINVAL) from None
        if name in self.mdevs:
            raise refuse(errno.EEXIST)
        if not self.available(parent, kind):
            raise refuse(errno.ENOSPC)
        if gpu := self.gpu_of(parent):
            gpu.create(name, parent, TYPES[int(kind.removeprefix("nvidia-"))])
        self.mdevs[name] = Mdev(parent, kind, next(self._numbers))

    def remove_mdev(self, name: str) -> None:
        self._await_release(name)
        if gpu := self.gpu_of(self.mdevs.pop(name).parent):
            del gpu.vgpus[name]

    def start_guest(self, name: str, parts: tuple[str, ...], defined: bool) -> None:
        """Open the parts as QEMU would. Each must be with VFIO, in a group that no host driver or guest has."""
        groups = set()
        vgpus = {name: each.type for f in self.functions.values() if f.gpu for name, each in f.gpu.vgpus.items()}
        if not would_start([vgpus[part] for part in parts if part in vgpus]):
            raise refuse(errno.EINVAL)
        for part in parts:
            if (
                part not in self.mdevs
                and part not in vgpus
                and not (part in self.functions and self.functions[part].on_vfio)
            ):
                raise refuse(errno.ENODEV)
            groups.add(self.group_of(part))
        if any(f.group in groups and f.driver and not (f.on_vfio or a in vgpus) for a, f in self.functions.items()):
            raise refuse(errno.EPERM)
        others = (guest for other, guest in self.guests.items() if guest.running and other != name)
        if any(self.group_of(part) in groups for guest in others for part in guest.parts):
            raise refuse(errno.EBUSY)
        self.guests[name] = Guest(parts, True, defined)

    def group_of(self, part: str) -> int | None:
        found = self.mdevs.get(part) or self.functions.get(part)
        return found.group if found else None
