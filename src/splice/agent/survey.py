"""One look at the host: which cards are selected, who drives each, and what is to be reported of it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from uuid import UUID

from msgspec.structs import asdict, replace

from splice.agent import naming
from splice.agent.config import Config, Selector
from splice.agent.drivers import Driver, installed, nvml
from splice.agent.machine import Machine, boot_id
from splice.agent.readdressing import move_notes
from splice.agent.safety import Usage
from splice.agent.scan import Bus, Function
from splice.agent.selection import merge_selectors
from splice.agent.state import Layout, Note, Stain
from splice.model.errors import Invalid, SpliceError, suggestion
from splice.protocol import DeployableReport, DeviceReport, Obstacle, Task

CHORE = UUID(int=0)  # the unit of a cleaning that the server did not ask for


@dataclass
class Device:
    driver: Driver
    name: str  # of the driver
    wanted: Layout  # as configured; the driver has the one in the note
    conflict: str | None = None  # why its card, as configured, is refused

    def owns(self, task: Task) -> bool:
        card, serial = self.driver.card, self.driver.note.serial
        same = (task.address, task.vendor_id, task.product_id) == (card.address, card.vendor_id, card.product_id)
        return same and (None in (serial, task.serial) or serial == task.serial)

    def task(self, stain: Stain) -> Task:
        """A task to clean a unit for which the server has none."""
        card = self.driver.card
        ids = (card.address, card.vendor_id, card.product_id, self.driver.note.serial)
        unit = stain.unit or CHORE
        return Task(unit, "clean", 0, *ids, stain.deployable, stain.resource_class, stain.slots, stain.handle)

    def report(self, tasks: Sequence[Task], problem: str | None) -> DeviceReport:
        driver, card = self.driver, self.driver.card
        deployables: tuple[DeployableReport, ...] = ()
        try:
            if tasks or not problem:  # or a refused card's units would fail their first cleaning
                deployables = tuple(self._guarded(deployable, tasks) for deployable in driver.describe(tasks))
            driver.note.strayed &= bool(problem) or (driver.holds_data and any(t.goal == "clean" for t in tasks))
        except Exception as error:  # one card's driver must not stop the others
            problem = problem or explain(error)
        vendor, model = naming.names(card.vendor_id, card.product_id)
        return DeviceReport(
            card.address,
            driver.kind,
            self.name,
            card.vendor_id,
            card.product_id,
            driver.note.serial,
            vendor,
            model,
            card.numa_node,
            card.root_port,
            card.switch,
            problem,
            deployables,
            tuple(driver.machine.names(f"{card.path}/net")),
            (driver.selector.nvlink,) if driver.selector.nvlink else driver.note.nvlinks,
            driver.note.last_cleaning,
            driver.holds_data,
        )

    def _guarded(self, deployable: DeployableReport, tasks: Sequence[Task]) -> DeployableReport:
        """Withhold the units that a guest holds, or held, without a task."""
        note, guests = self.driver.note, self.driver.usage.guests
        taken = [task.slots for task in tasks if task.deployable == deployable.key]
        obstacles: dict[int, Obstacle] = {}
        for shape in deployable.shapes if guests.may_hold_devices else ():
            for slots in shape.placements:
                if not any(slots & other for other in (*taken, *obstacles)):
                    stain = Stain(deployable.key, shape.resource_class, slots)
                    if guest := guests.holder(parts := self.driver.parts(self.task(stain))):
                        reason = f"{guest}, which Splice does not know, holds it."
                        obstacles[slots] = Obstacle(slots, reason, address=parts[0])
                        note.stains |= {stain}
        for unit in deployable.intake if note.strayed else ():
            if not any(unit.slots & other for other in taken):
                note.stains |= {Stain(deployable.key, unit.resource_class, unit.slots)}
        then = "Run `splice device clean` to erase it." if self.driver.holds_data else "It is being cleaned."
        for stain in note.stains:
            if stain.deployable == deployable.key:
                reason = f"It may have been used without Splice. {then}"
                obstacles.setdefault(stain.slots, Obstacle(stain.slots, reason, stain.resource_class))
        return replace(deployable, obstacles=(*deployable.obstacles, *map(obstacles.__getitem__, sorted(obstacles))))


def check_drivers(config: Config) -> None:
    for selector in config.selectors:
        if selector.driver and selector.driver not in installed():
            hint = suggestion(selector.driver, installed()) or f" Use one of: {', '.join(sorted(installed()))}."
            raise Invalid(f"`driver` {selector.driver!r} is not installed.{hint}")


def survey(machine: Machine, config: Config, notes: dict[str, Note]) -> tuple[dict[str, Device], list[str]]:
    """The selected devices by address, and what is wrong with the selectors. Keeps `notes` up to date."""
    bus = Bus(machine)
    cards: dict[str, Function] = {}
    matches: dict[str, dict[int, Selector]] = defaultdict(dict)
    remarks: list[str] = []
    candidates = bus.cards()
    for position, selector in sorted(enumerate(config.selectors, 1), key=lambda entry: not entry[1].address):
        found = [card for kind in installed().values() for card in kind.find(machine, selector)]
        found = found or [card for card in candidates if selector.matches(card)]
        remarks += (f"[[device]] number {position}: {remark}" for remark in _unmatched(selector, found, bus))
        for card in found if selector.driver == "pci" else map(bus.manager, found):
            cards.setdefault(card.address, card)
            matches[card.address][position] = selector
    merged = {address: merge_selectors(address, list(tables.items())) for address, tables in matches.items()}
    selected = {address: result.selector for address, result in merged.items()}
    remarks += (warning for result in merged.values() for warning in result.warnings)
    usage = Usage(machine, config, selected)
    drivers = {address: driver_for(card, selected[address]) for address, card in cards.items()}
    serials = {address: installed()[name].serial(machine, cards[address]) for address, name in drivers.items() if name}
    move_notes(notes, cards, serials)
    for address in notes.keys() - cards.keys():
        notes[address].strayed = True
    devices, boot = {}, boot_id(machine)
    for address, card in sorted(cards.items()):
        selector, ids = selected[address], f"{card.vendor_id}:{card.product_id}"
        wanted = Layout(*(getattr(selector, key) for key in Layout.__struct_fields__))
        if not (name := drivers[address]):
            remarks.append(f"The {selector.driver} driver cannot drive {address}. Remove `driver` from its selector.")
            continue
        serial, note = serials[address], notes.get(address)
        if not note or note.ids != ids or (serial and note.serial not in (None, serial)):
            note = notes[address] = Note(ids, wanted, strayed=installed()[name].holds_data)
        if serial:
            note.serial, note.serial_boot = serial, boot
        if note.layout != wanted:
            selector = replace(selector)
            for key, value in asdict(note.layout).items():
                setattr(selector, key, value)
            name = driver_for(card, selector) or name
        # No domain can hold the fake device, so it needs no access to libvirt's files and works without root.
        card_usage = Usage(machine, replace(config, libvirt_folders=())) if name == "fake" else usage
        driver = installed()[name](machine, bus, card_usage, card, selector, note, selected)
        devices[address] = Device(driver, name, wanted, merged[address].error)
    _read_nvlinks(machine, devices, boot)
    return devices, remarks


def _read_nvlinks(machine: Machine, devices: dict[str, Device], boot: str) -> None:
    """NVML cannot see a GPU that VFIO has, so it is asked once in each boot before that, and the answer is kept."""
    drivers = {address: each.driver for address, each in devices.items() if each.driver.card.kernel_driver == "nvidia"}
    due = {address: each.note for address, each in drivers.items() if each.note.nvlinks_boot != boot}
    found = nvml.nvlinks(machine, due) if due else {}
    for address, note in due.items():
        note.nvlinks_boot = boot
        if address in found:  # links to an NVSwitch cannot be unplugged, but may be down until Fabric Manager runs
            note.nvlinks = found[address] or tuple(link for link in note.nvlinks if link == nvml.NVSWITCH)


def driver_for(card: Function, selector: Selector) -> str | None:
    """The most specific driver. One that is named must be at least as careful with data as that."""
    suitable = {name: kind for name, kind in installed().items() if kind.suits(card, selector)}
    best = max(suitable, key=lambda name: suitable[name].rank, default=None)
    if selector.driver and best:
        named = suitable.get(selector.driver)
        return selector.driver if named and named.holds_data >= suitable[best].holds_data else None
    return best


def _unmatched(selector: Selector, found: list[Function], bus: Bus) -> Iterator[str]:
    absent = sorted(set(selector.address) - {card.address for card in found})
    if found and not absent:
        return
    if vf := next((f for f in bus.functions.values() if f.parent and selector.matches(f)), None):
        yield f"{vf.address} is a VF. Select its card, {vf.parent}, with `vfs = N`."
    else:
        yield f"no card matches {', '.join(absent or selector.id) or selector.parent}. See `splice discover`."


def explain(error: Exception) -> str:
    if isinstance(error, TimeoutError) and error.strerror and not error.filename:  # from `BlockingCalls`
        return error.strerror
    if isinstance(error, OSError):
        hint = " Run the agent as root." if isinstance(error, PermissionError) else ""
        return f"The kernel refused {error.filename or 'a request'}: {error.strerror}.{hint}"
    return str(error) if isinstance(error, SpliceError) else f"The driver failed: {error!r}"
