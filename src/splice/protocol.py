"""Messages of the native API, shared by the server, the agent and the client."""

from datetime import datetime
from typing import Annotated, Literal
from uuid import UUID

from msgspec import Meta, Struct
from msgspec.structs import force_setattr

from splice.model.budget import NO_TERMS, Terms, interned

Kind = Literal["gpu", "fpga", "nic", "qat", "nvme", "other"]
Role = Literal["admin", "manager", "member", "reader", "service", "enrol", "monitor"]
Name = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]*\Z", max_length=255)]
HostName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]*\Z", max_length=160)]
Symbol = Annotated[str, Meta(pattern=r"^[A-Z0-9_]+\Z", max_length=255)]
PciAddress = Annotated[str, Meta(pattern=r"^[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]\Z")]
Slots = Annotated[int, Meta(gt=0)]  # a bit for each slot of a deployable
RECONFIGURING = "Its configuration has changed, and is being applied."  # the one `problem` that is not a failure


class Message(Struct, frozen=True):
    """Unknown fields are ignored, so that agents and servers can be upgraded one at a time."""


class Command(Struct, frozen=True, forbid_unknown_fields=True):
    """What a person asks for. An unknown field is a typing mistake."""


class Problem(Message, frozen=True):
    """The body of every refusal."""

    code: str
    message: str


# What a host has.


class Handle(Message, frozen=True, omit_defaults=True):
    """What a hypervisor needs in order to attach a unit."""

    type: Literal["PCI", "MDEV", "TEST_PCI"]
    address: PciAddress | None = None  # the function; for an mdev its parent, if that is a PCI function
    uuid: UUID | None = None  # of an mdev
    mdev_type: str | None = None
    companions: tuple[PciAddress, ...] = ()  # the rest of the IOMMU group, which goes to the same guest
    managed: bool = True  # whether libvirt may change the function's driver
    physical_network: str | None = None


class Shape(Message, frozen=True, omit_defaults=True):
    """One way to use a deployable. Each placement is a unit; units whose slots overlap exclude each other."""

    resource_class: Symbol
    placements: Annotated[tuple[Slots, ...], Meta(max_length=4096)]
    # By placement: its handle if the unit is prepared while at rest, so that a bind need not wait for the host.
    handles: tuple[Handle | None, ...] = ()


class Unit(Message, frozen=True):
    resource_class: Symbol
    slots: Slots


class Obstacle(Message, frozen=True):
    """Slots that must not be offered now, such as those of a guest that Splice does not know."""

    slots: Slots
    reason: str
    dirty: Symbol | None = None  # the class of the unit in these slots, if `splice device clean` would clear this
    address: str | None = None  # of the function that a guest holds, by which an imported binding finds its unit


class Region(Message, frozen=True, omit_defaults=True):
    """The unit of a deployable that Splice can program."""

    resource_class: Symbol
    slots: Slots
    interfaces: Annotated[tuple[str, ...], Meta(min_length=1)]  # a bitstream must have been built for one of these
    loaded: str | None = None  # the SHA-256 of what the agent programmed, while nobody else can have changed it
    timeout: float = 240  # seconds from a bind until it fails


class DeployableReport(Message, frozen=True, omit_defaults=True):
    # The provider is named HOST_KEY. The key is unique on the host, and is the device's address if it has one part.
    key: Annotated[str, Meta(min_length=1, max_length=39)]
    shapes: Annotated[tuple[Shape, ...], Meta(max_length=256)]
    traits: tuple[Symbol, ...] = ()
    obstacles: tuple[Obstacle, ...] = ()
    # Units that are cleaned before their first use. The server reads these two when it first sees the deployable.
    intake: tuple[Unit, ...] = ()
    confirm: str | None = None  # why that cleaning must wait for `splice device clean`, such as data on a disk
    terms: Terms = NO_TERMS
    region: Region | None = None
    nic_class: Symbol | None = None  # of the network functions of a device that is also an accelerator
    parent: str | None = None  # the key of its card's top, which has no shapes and may be part of another device

    def __post_init__(self) -> None:
        if self.terms != NO_TERMS:
            force_setattr(self, "shapes", interned(self.shapes))
            force_setattr(self, "terms", interned(self.terms))


class CleaningReport(Message, frozen=True):
    """How a device was last cleaned."""

    method: str  # for example "secondary bus reset"
    clears: str  # what `method` is known to clear


class DeviceReport(Message, frozen=True, omit_defaults=True):
    address: str  # a PCI address, or the name of an mdev parent that has none
    kind: Kind
    driver: str  # Splice's driver, not the kernel's
    vendor_id: str = ""
    product_id: str = ""
    serial: str | None = None  # None when it cannot be read now, which never makes this a different card
    vendor: str | None = None
    model: str | None = None
    numa_node: int | None = None
    root_port: str | None = None
    switch: str | None = None
    problem: str | None = None  # why nothing of this device may be offered
    deployables: Annotated[tuple[DeployableReport, ...], Meta(max_length=256)] = ()
    interfaces: tuple[str, ...] = ()  # the names of its network interfaces on the host
    nvlinks: Annotated[tuple[str, ...], Meta(max_length=64)] = ()  # GPUs that list the same name are linked
    last_cleaning: CleaningReport | None = None
    holds_data: bool = False  # cleaning it erases persistent storage
    is_refused: bool = False  # it works and is idle, and `problem` says why it must be left alone


class Report(Message, frozen=True):
    """Every selected device of a host. A device that is left out has gone missing."""

    name: HostName
    devices: Annotated[tuple[DeviceReport, ...], Meta(max_length=1024)]
    sent: float = 0  # rises from one report to the next, so that one which was held up on its way can be refused
    epoch: str | None = None  # with `revision`, of the `Work` on which this report is based
    revision: int = 0
    sequence: Annotated[int, Meta(ge=0, lt=2**62)] = 0  # stored by the agent before it sends the report
    boot_id: Annotated[str, Meta(max_length=64)] = ""
    machine_id: Annotated[str, Meta(max_length=64)] = ""  # a digest of /etc/machine-id and the DMI UUID
    # By unit, the `Task.revision` of each task that had already ended before the database was rolled back.
    superseded: dict[UUID, int] = {}


# Sent with every call of an agent. The first identifies the running copy; the second says why it cannot report.
AGENT_ID_HEADER = "Splice-Agent-Id"
AGENT_PROBLEM_HEADER = "Splice-Agent-Problem"


class Enrolment(Command, frozen=True):
    """The agent stores its secret before it sends this, so enrolling can be repeated."""

    name: HostName
    secret: Annotated[str, Meta(min_length=32, max_length=255)]


# What a host is to do.


class Load(Message, frozen=True):
    """A bitstream that the host may download."""

    id: str
    sha256: Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]


class Task(Message, frozen=True):
    """The state that one unit should be in.

    `prepare` stays listed for as long as the unit is bound; from the moment that it is Bound it carries the handle,
    which must not change. `clean` means: wait until no guest holds the unit, clean it, and return it to rest.
    `quarantine` means: leave it as it is. A unit with no task is free.
    """

    unit: UUID  # fresh for each holder and the same from prepare to clean, so it serves as the UUID of an mdev
    goal: Literal["prepare", "clean", "quarantine"]
    attempt: int  # rises whenever the work must be done again
    address: str
    vendor_id: str
    product_id: str
    serial: str | None  # with the ids: never touch another card that took this address
    deployable: str  # its key
    resource_class: str
    slots: int
    handle: Handle | None = None
    bitstream: Load | None = None  # what the region is to have when it is prepared, or after it is cleaned
    beside: tuple[str, ...] = ()  # a guest that holds one of these functions is using this unit too
    revision: int = 0  # of the database when the unit was first listed


class Work(Message, frozen=True):
    """All tasks of a host. `version` changes when they do."""

    version: str
    tasks: tuple[Task, ...]
    wants_report: bool = False  # the server has no report from this credential yet
    spared: tuple[str, ...] = ()  # cards with holders for which there can be no tasks, and which must not be touched
    host: str = ""  # the uuid of the host's record
    epoch: str | None = None  # changes when the database is restored
    revision: int = 0  # of the database; it only rises within an epoch
    report_sequence: int | None = None  # of the host's last accepted report; None if it has no devices on record


class Outcome(Message, frozen=True):
    """How a task stands. One for a task that has since been replaced is ignored, so it is safe to repeat."""

    unit: UUID
    attempt: int
    status: Literal["done", "waiting", "failed"]
    detail: str = ""  # what it waits for, or why it failed
    handle: Handle | None = None  # when a prepare is done
    epoch: str | None = None  # of the `Work` that listed the task


# What people ask for, and what they are shown.


class ProfileSpec(Command, frozen=True):
    name: str
    groups: list[dict[str, str | int]]
    description: Annotated[str, Meta(max_length=65535)] | None = None


class ProfileView(Message, frozen=True):
    uuid: str
    name: str
    description: str | None
    groups: tuple[dict[str, str], ...]
    created_at: datetime
    warnings: tuple[str, ...] = ()  # only in the answer to its creation


class FunctionSpec(Command, frozen=True):
    name: Annotated[str, Meta(max_length=255)]
    # One group of several classes, or groups of one class each, the best first.
    groups: Annotated[list[dict[str, str | int]], Meta(max_length=16)] = []
    # Ids, one for each kind of region. They go to the groups that ask for FPGA, or else make a last one.
    bitstreams: Annotated[list[Name], Meta(max_length=64)] = []
    description: Annotated[str, Meta(max_length=65535)] | None = None


class FunctionView(Message, frozen=True):
    name: str
    resource_class: str
    description: str | None
    groups: tuple[dict[str, str], ...]  # shown only to an admin
    devices: int  # that can serve it
    created_at: datetime
    warnings: tuple[str, ...] = ()  # only in the answer to its creation


class BitstreamView(Message, frozen=True):
    id: str
    source: Literal["upload", "glance"]
    sha256: str
    size: int
    interfaces: tuple[str, ...]
    function_id: str
    function_name: str | None
    fits: int  # regions
    loaded: int
    created_at: datetime


class LoadSpec(Command, frozen=True):
    bitstream: Name


class RequestSpec(Command, frozen=True):
    profile: str
    host: str | None = None
    uuid: UUID | None = None  # with one, asking again after a lost answer returns the same request


class Binding(Message, frozen=True):
    arq: str
    group: int
    resource_class: str
    state: str
    handle: Handle | None
    xml: str | None  # the `<hostdev>` elements for libvirt


class FailedDevice(Message, frozen=True):
    name: str  # HOST_ADDRESS
    reason: str


class RequestView(Message, frozen=True):
    uuid: str  # also its consumer in Placement
    profile: str
    project: str
    host: str | None
    state: Literal["preparing", "bound", "failed"]
    detail: str | None
    bindings: tuple[Binding, ...]
    created_at: datetime
    failed_devices: tuple[FailedDevice, ...] = ()
    drives: tuple[str, ...] = ()  # the NVMe drives that deleting it erases


class UnitView(Message, frozen=True):
    """A unit that is not free."""

    resource_class: str
    state: Literal["claimed", "preparing", "bound", "cleaning", "quarantined"]
    consumer: str | None
    handle: Handle | None
    detail: str | None


class DeviceView(Message, frozen=True):
    uuid: str
    name: str  # HOST_ADDRESS
    host: str
    address: str
    kind: Kind
    vendor_id: str
    product_id: str
    vendor: str | None
    model: str | None
    numa_node: int | None
    root_port: str | None
    switch: str | None
    state: Literal["free", "used", "cleaning", "quarantined", "disabled", "missing", "unavailable"]
    detail: str | None
    free: dict[str, int]  # by class
    total: dict[str, int]
    traits: tuple[str, ...]
    providers: tuple[str, ...]
    units: tuple[UnitView, ...]
    region: tuple[str, ...] = ()  # its interface ids
    bitstream: str | None = None  # that is loaded and trusted
    card: str | None = None  # the name of the top provider, if this is one of several components
    failure: str | None = None  # why it does not work; independent of `state`
    last_cleaning: CleaningReport | None = None
    holds_data: bool = False  # cleaning it erases persistent storage


class HostView(Message, frozen=True):
    uuid: str
    name: str
    state: Literal["up", "silent", "drained", "waiting"]
    detail: str | None
    provider: str | None  # the root of its tree
    devices: int
    free: dict[str, int]
    total: dict[str, int]
    room: dict[str, int] = {}  # the CPUs, memory and disk that are free, if it runs our own guests
    failed_devices: tuple[FailedDevice, ...] = ()


class TokenSpec(Command, frozen=True):
    name: Name
    roles: Annotated[tuple[Role, ...], Meta(min_length=1)] = ("member",)
    project: Name = "default"
    expires_in: Annotated[int, Meta(ge=1, le=10**9)] | None = 90 * 86400  # seconds; None for never


class TokenView(Message, frozen=True):
    name: str
    project: str
    roles: tuple[str, ...]
    created_at: datetime
    expires_at: datetime | None
    secret: str | None = None  # only in the answer to its creation


class ImportReport(Message, frozen=True):
    counts: dict[str, int]  # of the source's records, by kind
    warnings: tuple[str, ...]
    differences: tuple[str, ...]  # between the source and what Splice then holds


class Finding(Message, frozen=True):
    """One thing that an audit found."""

    kind: str
    subject: str  # the uuid of an ARQ, a server or a port, or the name of a provider
    detail: str
    fix: str
