"""Where everything goes in the picture of a host: NUMA nodes, PCIe switches, devices, their slices and their links."""

import re
from collections.abc import Iterator
from itertools import groupby

from msgspec import Struct

from splice.api.dashboard.visit import Visit, short
from splice.api.native import views
from splice.devices import bitstreams, census, history
from splice.devices.records import Deployable, Device, Host
from splice.devices.state import State
from splice.instances.translation import NODE_MEMORY, NODE_VCPU
from splice.ledger.budgets import budget_of
from splice.model.budget import Hold, union
from splice.protocol import DeviceReport, DeviceView

ROW, GAP = 44, 8  # pixels: one deployable, and between devices
_HOLD_TONES = {"claimed": "part", "preparing": "part", "bound": "held", "cleaning": "cleaning", "quarantined": "broken"}


class Holding(Struct):
    """A unit that is not free, as far as the caller may know it."""

    resource_class: str
    state: str
    name: str | None = None  # of the instance, or the consumer's uuid
    project: str | None = None
    since: float | None = None
    handle: str | None = None
    detail: str | None = None
    bitstream: str | None = None


class Slice(Struct):
    start: float  # as parts of the whole
    width: float
    tone: str
    holding: Holding | None = None


class Strip(Struct):
    """One deployable."""

    y: int
    slices: list[Slice]
    holdings: list[Holding]
    offer: str  # what a free slot can be


class Row(Struct):
    y: int
    height: int
    view: DeviceView
    tone: str
    strips: list[Strip]


class Box(Struct):
    """A NUMA node, a PCIe switch or a card, and the rows that belong to it."""

    name: int | str | None
    rows: list[Row]
    stock: list[tuple[str, int, int]] = []  # what, free, total

    @property
    def y(self) -> int:
        return self.rows[0].y

    @property
    def height(self) -> int:
        return self.rows[-1].y + self.rows[-1].height - self.y


class Picture(Struct):
    rows: list[Row]
    nodes: list[Box]
    switches: list[Box]
    cards: list[Box]  # of several devices
    links: list[tuple[int, list[Row]]]  # the devices that NVLink joins, with the lane that their line is in

    @property
    def height(self) -> int:
        return self.rows[-1].y + self.rows[-1].height + 1


def draw(visit: Visit, host: Host, devices: list[Device]) -> Picture:
    state, rows, y = visit.state, list[Row](), 1
    for device in sorted(devices, key=lambda each: (each.report.numa_node or 0, _above(each.report), each.number)):
        if rows and rows[-1].view.numa_node != device.report.numa_node:
            y += 2 * GAP
        parts = [part for part in state.deployables_of(device.uuid) if part.report.shapes]
        strips = [_strip(visit, part, y + n * ROW) for n, part in enumerate(parts)]
        view, tone = views.device(state, device), census.card(state, device).tone
        if not visit.caller.admin:
            view = views.redact_device_detail(state, device, view)
        rows.append(Row(y, ROW * max(1, len(strips)), view, tone, strips))
        y += rows[-1].height + GAP
    nodes = [Box(n, list(each), _stock(state, host, n)) for n, each in groupby(rows, lambda row: row.view.numa_node)]
    switches = [Box(name, list(each)) for node in nodes for name, each in groupby(node.rows, lambda r: r.view.switch)]
    cards = [Box(name, list(each)) for name, each in groupby(rows, lambda row: row.view.card) if name]
    return Picture(rows, nodes, switches, [each for each in cards if each.rows[1:]], _links(state, rows))


def _links(state: State, rows: list[Row]) -> list[tuple[int, list[Row]]]:
    joined: dict[str, list[Row]] = {}
    for row in rows:
        for hint in sorted({hint for uuid in row.view.providers for hint in state.providers[uuid].hints}):
            if hint.startswith("nvlink:"):
                joined.setdefault(hint, []).append(row)
    links, ends = [], dict[int, int]()  # by lane: how far down it is taken
    for peers in (each for each in joined.values() if len(each) > 1):
        lane = next((lane for lane, end in ends.items() if end < peers[0].y), len(ends))
        ends[lane] = peers[-1].y
        links.append((lane, peers))
    return links


def _above(card: DeviceReport) -> tuple[bool, str, str]:
    return card.numa_node is None, card.switch or card.address, card.address


def _stock(state: State, host: Host, node: int | None) -> list[tuple[str, int, int]]:
    place = host.places.get(node) if node is not None else None
    if not (place and (provider := state.visible(place.provider))):
        return []
    used = state.forest.used.get(provider.uuid, {})
    return [
        (label, (stock.capacity - used.get(name, 0)) // scale, stock.capacity // scale)
        for name, label, scale in (("PCPU", "pinned CPUs", 1), (NODE_VCPU, "vCPUs", 1), (NODE_MEMORY, "GB", 1024))
        if (stock := provider.inventories.get(name))
    ]


def _strip(visit: Visit, part: Deployable, y: int) -> Strip:
    budget = budget_of(visit.state, part.provider)
    placements = [slots for _, each in budget.shapes for slots in each]
    holds = sorted(budget.holds, key=lambda hold: hold.slots)
    held, holdings = union(hold.slots for hold in holds), [_holding(visit, part, hold) for hold in holds]
    space, everything = budget.space, union(placements) | held
    first = (everything & -everything).bit_length() - 1  # a PF that is not offered has the slot before its VFs
    size = everything.bit_length() - first
    free = union(s for name, each in budget.shapes if space.room(name) for s in each if not s & space.taken)
    if visit.state.providers[part.provider].detached:
        free = 0
    drawn = [(hold.slots, _HOLD_TONES[each.state], each) for hold, each in zip(holds, holdings, strict=True)]
    slices = [
        Slice((start - first) / size, width / size, tone, holding)
        for slots, tone, holding in [(free, "free", None), (union(placements) & ~held & ~free, "off", None), *drawn]
        for start, width in _runs(slots, apart=not holding and size <= 16)
    ]
    names = [name for name, _ in budget.shapes if space.room(name)]
    offer = " or ".join(map(short, names)) if len(names) <= 3 else ""
    if loaded := bitstreams.loaded(visit.state, part):
        offer = f"has {loaded.id} loaded"
    return Strip(y, slices, holdings, offer)


def _runs(slots: int, apart: bool) -> Iterator[tuple[int, int]]:
    """The start and length of each run of slots, or of each slot."""
    return ((run.start(), len(run[0])) for run in re.finditer("1" if apart else "1+", f"{slots:b}"[::-1]))


def _holding(visit: Visit, part: Deployable, hold: Hold) -> Holding:
    state = visit.state
    unit = next((each for each in state.units_on(part.uuid) if each.slots == hold.slots), None)
    found = Holding(unit.shape if unit else hold.shape, unit.state.value if unit else "claimed")
    if unit:
        found.since, found.handle = history.began(unit), history.handle(unit)
        found.detail = unit.detail if visit.caller.admin else None
    arq = state.arqs.get(unit.arq or "") if unit else None
    if (owner := arq or state.consumers.get(hold.claim or "")) and visit.caller.owns(owner.project):
        found.name, found.project = (arq.guest if arq else None) or hold.user or hold.claim, owner.project
        found.bitstream = unit.bitstream if unit else None
    elif owner:
        found.name = "another project"
    return found
