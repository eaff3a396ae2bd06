"""What `splice discover` finds and prints. It only reads."""

import json
from collections.abc import Iterator
from functools import partial

from msgspec import Struct

from splice.agent import naming
from splice.agent.companions import list_companions
from splice.agent.config import Config, Selector
from splice.agent.drivers import installed
from splice.agent.drivers.mdev import MdevType, types_of
from splice.agent.machine import Fault, Machine, describe_error, number
from splice.agent.safety import Usage, run_checks
from splice.agent.scan import ADDRESS, MDEV_PARENTS, Bus, Function, read_function, virtual_functions, vpd_serial
from splice.agent.state import Layout, Note
from splice.agent.survey import driver_for
from splice.protocol import Kind


class Found(Struct):
    address: str
    kind: Kind
    vendor_id: str
    product_id: str
    vendor: str | None
    model: str | None
    pci_class: str | None
    numa_node: int | None
    iommu_group: int | None
    companions: list[str]  # the functions that go to a guest with it
    root_port: str | None
    switch: str | None
    kernel_driver: str | None
    max_vfs: int
    enabled_vfs: int
    vfs: list[str]
    mdev_types: list[MdevType]
    region: list[str]  # the interface ids of an FPGA
    function_id: str | None  # of what that holds
    board_serial: str | None  # which the components of a smart NIC share
    in_use: bool  # by the host, by Nova or by a guest
    problem: str | None  # why it cannot be offered as a whole card now


class Parent(Struct):
    """A parent of mediated devices that is not a card: a VF, or a device of another bus."""

    name: str
    vendor_id: str | None
    product_id: str | None
    mdev_types: list[MdevType]
    problem: str | None = None


class Skipped(Struct):
    address: str
    reason: str


class Discovery(Struct):
    devices: list[Found]
    skipped: list[Skipped]
    mdev_parents: list[Parent]


def discover(machine: Machine, config: Config | None = None) -> Discovery:
    bus, usage = Bus(machine), Usage(machine, config or Config())

    def found(card: Function) -> Found:
        selector, note = Selector(address=card.address), Note("", Layout(None, 0, None, ()))
        kind = installed()[driver_for(bus.manager(card), selector) or "pci"]
        driver = kind(machine, bus, usage, bus.manager(card), selector, note, {})
        companions = list_companions(bus, card, {})
        in_use, problem = False, None
        try:
            problem = _find_user(machine, usage, card, companions)
            in_use = problem is not None
            problem = problem or driver.refusal() or driver.ailment()
        except (Fault, OSError) as error:
            problem = describe_error(error)
        return Found(
            card.address,
            card.kind,
            card.vendor_id,
            card.product_id,
            *naming.names(card.vendor_id, card.product_id),
            card.pci_class or None,
            card.numa_node,
            card.group,
            [companion.address for companion in companions],
            card.root_port,
            card.switch,
            card.kernel_driver or None,
            number(machine, f"{card.path}/sriov_totalvfs") or 0,
            number(machine, f"{card.path}/sriov_numvfs") or 0,
            virtual_functions(machine, card),
            types_of(machine, card.address),
            list(note.interfaces),
            note.function_id or None,
            vpd_serial(machine, card) if card.kind in ("fpga", "nic") else None,
            in_use,
            problem,
        )

    devices = list(map(found, bus.cards()))
    others = sorted(set(machine.names(MDEV_PARENTS)) - {device.address for device in devices})
    parents = [
        Parent(
            parent.address,
            parent.vendor_id or None,
            parent.product_id or None,
            types_of(machine, parent.address),
            _find_claim(usage, parent),
        )
        for parent in (read_function(machine, name, MDEV_PARENTS) for name in others)
    ]
    return Discovery(devices, [Skipped(*entry) for entry in bus.skipped.items()], parents)


def _find_user(machine: Machine, usage: Usage, card: Function, companions: list[Function]) -> str | None:
    """Who would lose the card, one of its companions or one of its VFs."""
    vfs = [read_function(machine, address) for address in virtual_functions(machine, card)]

    def list_users(function: Function) -> Iterator[str]:
        yield from filter(None, [usage.refusal(function)])

    def list_guests(function: Function) -> Iterator[str]:
        if guest := usage.guests.holder((function.address,)):
            yield f"{function.address} is held by {guest}."

    return run_checks(partial(check, f) for f in (card, *companions, *vfs) for check in (list_users, list_guests))


def _find_claim(usage: Usage, parent: Function) -> str | None:
    try:
        return usage.nova.claim(parent)
    except (Fault, OSError) as error:
        return describe_error(error)


def _is_accelerator(device: Found) -> bool:
    """NICs and drives count too, as do NVSwitches, which are of the class "other bridge"."""
    classes = ("12", "0b40", *(["0680"] if device.vendor_id == "10de" else []))
    return device.kind != "other" or (device.pci_class or "").startswith(classes)


def describe(discovery: Discovery) -> Iterator[str]:
    """Lines for a person: a table, what stands in the way, and a configuration to start from."""
    shown = list(filter(_is_accelerator, discovery.devices))
    rows: list[tuple[str, ...]] = [("ADDRESS", "KIND", "ID", "NUMA", "GROUP", "VFS", "DRIVER", "MODEL")]
    for d in shown:
        vfs = f"{d.enabled_vfs}/{d.max_vfs}" if d.max_vfs else None
        cells = (d.address, d.kind, _id(d), d.numa_node, d.iommu_group, vfs, d.kernel_driver, _model(d))
        rows.append(tuple("-" if cell is None else str(cell) for cell in cells))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ("  ".join(map(str.ljust, row, widths, strict=False)).rstrip() for row in rows)
    yield from table if shown else ["No accelerator was found."]
    if hidden := len(discovery.devices) - len(shown):
        yield f"\nOther PCI devices: {hidden}. --json lists them, and any can be selected."
    for d in shown:
        if d.region:
            yield f"\nThe region of {d.address} takes bitstreams for interface {' or '.join(d.region)}."
        parts = [each for each in shown if (each.board_serial, each.root_port) == (d.board_serial, d.root_port)]
        if d.board_serial and d.kind == "fpga" and (nics := [each.address for each in parts if each.kind == "nic"]):
            yield f"\n{d.address} is one card with {' and '.join(nics)}. Select all, and they are offered together."
    mdevs = {d.address: d.mdev_types for d in discovery.devices} | {
        p.name: p.mdev_types for p in discovery.mdev_parents
    }
    for parent, types in mdevs.items():
        if types:
            yield f"\nMediated device types of {parent}, and how many more of each fit:"
            yield from (f"  {kind.type}  {kind.name}  {kind.available}" for kind in types)
    obstacles = [(d.address, d.problem) for d in shown if d.problem]
    obstacles += [(p.name, p.problem) for p in discovery.mdev_parents if p.problem]
    if obstacles := obstacles + [(s.address, s.reason) for s in discovery.skipped]:
        yield "\nNot usable as things are:"
        yield from (f"  {address}  {reason}" for address, reason in obstacles)
    if snippet := list(_snippet(shown, discovery.mdev_parents)):
        yield "\n# For /etc/splice/agent.toml. Keep only what guests may have: the host loses it."
        yield from snippet


def _snippet(devices: list[Found], parents: list[Parent]) -> Iterator[str]:
    """Only usable devices are suggested."""
    models: dict[str, list[Found]] = {}
    for device in devices:
        if not device.problem:
            models.setdefault(_id(device), []).append(device)
    for model, cards in models.items():
        first = cards[0]
        yield f"\n# {len(cards)} x {_model(first) or model}" + (". Drives are erased." if first.kind == "nvme" else "")
        yield f"[[device]]\naddress = {json.dumps([card.address for card in cards])}"
        if first.max_vfs and first.kind not in ("gpu", "fpga"):
            yield f"# vfs = {first.max_vfs}"
        if (first.vendor_id, first.kind) == ("10de", "gpu") and (first.max_vfs or first.mdev_types):
            yield '# vgpu = "equal"'
        elif first.mdev_types:
            yield f"# mdev_types = {json.dumps([kind.type for kind in first.mdev_types])}"
    for parent in parents:
        if not (ADDRESS.fullmatch(parent.name) or parent.problem):
            yield f"\n[[device]]\nparent = {json.dumps(parent.name)}"
            yield f"mdev_types = {json.dumps([kind.type for kind in parent.mdev_types])}"


def _id(device: Found) -> str:
    return f"{device.vendor_id}:{device.product_id}"


def _model(device: Found) -> str | None:
    return " ".join(filter(None, (device.vendor, device.model))) or None
