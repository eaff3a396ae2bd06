"""Messages about standalone guests: what a hypervisor has and is to do, and what people ask and are shown."""

from datetime import datetime
from typing import Annotated, Literal
from uuid import UUID

from msgspec import Meta, Struct, field

from splice.protocol import Binding, Command, FailedDevice, Handle, Message, Work

GuestName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]*\Z", max_length=100)]
Xml = Annotated[str, Meta(max_length=2**20)]
Verb = Literal[
    "survey", "adopt", "give_back", "inspect", "export", "expect", "define", "remove", "start", "stop", "kill", "plug"
]


class NodeReport(Message, frozen=True):
    """What one NUMA node has for guests."""

    number: Annotated[int, Meta(ge=0)]
    socket: Annotated[int, Meta(ge=0)]
    shared: tuple[int, ...]
    dedicated: tuple[int, ...]  # threads of one core are adjacent
    memory_mb: int  # in small pages
    huge_mb: dict[int, int]  # by page size in KiB
    cores: tuple[tuple[int, ...], ...] = ()  # `dedicated`, grouped by host core; empty from an older agent


class UnmanagedDomain(Message, frozen=True, omit_defaults=True):
    """A domain that is in none of its host's tasks, and that runs, starts by itself or is marked as an instance."""

    name: str
    uuid: str
    vcpus: Annotated[int, Meta(ge=0, lt=2**31)]
    memory: tuple[Cell, ...]  # without `cpus`; `node` is -1 for memory that is not bound to one host node
    running: bool = False
    pinned_cpus: tuple[int, ...] = ()  # every host CPU that its vCPUs are explicitly confined to
    instance: str | None = None  # the instance uuid in its metadata
    devices: tuple[str, ...] = ()  # the host devices that Splice once put in


class Compute(Message, frozen=True):
    nodes: tuple[NodeReport, ...]
    cpu_ratio: Annotated[float, Meta(gt=0, le=1000)]
    disk_gb: int
    strangers: tuple[str, ...]  # the domains that are not instances
    problem: str | None = None
    unmanaged: tuple[UnmanagedDomain, ...] = ()
    traits: tuple[str, ...] = ()  # standard traits of the host's CPU and hypervisor


class Cell(Message, frozen=True):
    """A guest's NUMA node."""

    node: int  # of the host
    cpus: tuple[int, ...]
    memory_mb: int
    page_kib: int  # 0 for small pages


class GuestDevice(Message, frozen=True):
    handle: Handle
    cell: int | None
    mac: str | None = None
    vlan: int | None = None


class Layout(Message, frozen=True):
    """All that Splice sets in a domain."""

    vcpus: int
    memory_mb: int
    topology: tuple[int, int, int]  # sockets, cores, threads
    cpuset: str  # the host CPUs of whatever is not in `pins`
    pins: tuple[str, ...]  # by vCPU, for a guest with cells
    cells: tuple[Cell, ...]
    devices: tuple[GuestDevice, ...]
    memory_nodes: tuple[int, ...] = ()  # the host nodes that a guest without cells interleaves its memory over


class Order(Message, frozen=True):
    """One step, which can be repeated. `splice.agent.libvirt.orders` says what each verb does."""

    serial: str
    verb: Verb
    xml: str | None = None
    autostart: bool = False
    barred: tuple[str, ...] = ()  # host devices that the domain may have only through its layout
    orphaned_instance: str | None = None  # an instance uuid with no record, whose domain may be adopted
    reset_firmware: bool = False  # `remove` deletes UEFI variables and TPM state; `define` deletes leftover variables


class GuestTask(Message, frozen=True):
    uuid: str
    name: str
    domain: str  # its uuid in libvirt, which outlasts a rename or an edit
    layout: Layout
    order: Order | None  # without one, the domain is only watched


class HostWork(Work, frozen=True):
    guests: tuple[GuestTask, ...] = ()


NO_DOMAIN = "has no domain"


class DomainResource(Message, frozen=True, omit_defaults=True):
    """Something in a domain that no other instance may have: storage that it writes, or a MAC address."""

    kind: Literal["disk", "nvram", "mac"]
    name: str  # a normalized path, PROTOCOL:IMAGE for a network disk, or the address
    is_global: bool = False  # `name` means the same on every host; otherwise only on the domain's host
    is_shareable: bool = False  # the disk has <shareable/>, so other instances that also declare it so may write it


class GuestStatus(Message, frozen=True, omit_defaults=True):
    uuid: str
    running: bool
    drift: str | None = None  # how the domain differs from its layout
    foreign: tuple[str, ...] = ()  # host devices in it that Splice did not put there
    serial: str | None = None  # of the order that this answers
    error: str | None = None
    xml: Xml | None = None
    domain: str | None = None  # the uuid in that XML
    resources: tuple[DomainResource, ...] | None = None  # None if the domain is absent, or the agent is older
    autostart: bool = False
    paused: bool = False  # with `running`: it holds its resources, but its vCPUs are stopped
    overrides: tuple[str, ...] = ()  # the settings of the domain's XML that the order replaced or removed


class GuestReport(Message, frozen=True):
    compute: Compute
    statuses: tuple[GuestStatus, ...]
    sent: float = 0  # as in a report of devices
    epoch: str | None = None  # of the `Work` on which this report is based


_Text = Annotated[str, Meta(max_length=255)]  # as in Nova
MAX_FLAVOR_SIZE = 2**31 - 1


class FlavorSpec(Command, frozen=True, omit_defaults=True):
    name: Annotated[str, Meta(pattern=r"^[^/\x00-\x1f]+\Z", max_length=255)]
    vcpus: Annotated[int, Meta(ge=1, le=4096)]
    ram: Annotated[int, Meta(ge=1, le=MAX_FLAVOR_SIZE)] | _Text  # MB, or with a unit as in "64G"
    disk: Annotated[int, Meta(ge=0, le=MAX_FLAVOR_SIZE)] | _Text = 0  # GB, or with a unit
    properties: Annotated[dict[_Text, _Text | int], Meta(max_length=1024)] = field(default_factory=dict)
    description: Annotated[str, Meta(max_length=65535)] | None = None
    projects: Annotated[tuple[_Text, ...], Meta(max_length=1000)] | None = None  # that may use it; None for all
    disabled: bool = False


class GroupView(Message, frozen=True):
    name: str  # empty for what the host as a whole gives
    resources: dict[str, int]
    required: tuple[str, ...]
    forbidden: tuple[str, ...]
    node: int | None  # the guest node that it is or hangs on


class CellView(Message, frozen=True):
    cpus: str
    dedicated: str
    memory_mb: int


class FlavorView(Message, frozen=True):
    name: str
    vcpus: int
    ram: int
    disk: int
    properties: dict[str, str]
    groups: tuple[GroupView, ...]
    cells: tuple[CellView, ...]
    topology: tuple[int, int, int]
    affinity: str | None  # of devices to the guest's nodes
    isolate: bool
    description: str | None = None
    projects: tuple[str, ...] | None = None  # None if it is public. Only an admin is shown other projects than its own
    disabled: bool = False
    warnings: tuple[str, ...] = ()  # only in the answer to its creation


class PortSpec(Command, frozen=True):
    profile: str
    name: GuestName | None = None
    mac: str | None = None
    vlan: Annotated[int, Meta(ge=1, le=4094)] | None = None
    project: str | None = None


class PortView(Message, frozen=True):
    uuid: str
    name: str
    project: str
    profile: str
    mac: str
    vlan: int | None
    instance: str | None


class InstanceSpec(Command, frozen=True):
    name: GuestName
    flavor: str
    xml: Xml | None = None  # without it, the domain of this name is adopted
    host: str | None = None
    ports: Annotated[tuple[str, ...], Meta(max_length=256)] = ()
    count: Annotated[int, Meta(ge=1, le=1000)] = 1
    start: bool = False
    project: str | None = None
    uuid: UUID | None = None


class Change(Command, frozen=True):
    """The body of every action on an instance. Each reads the fields that concern it."""

    flavor: str | None = None
    host: str | None = None
    profile: str | None = None
    port: str | None = None
    force: bool = False  # power off, where the guest would be asked to shut down
    replace_devices: bool = False  # for a start: exchange missing and failed devices for free ones of the same host


class Attachment(Message, frozen=True):
    profile: str
    port: str | None
    drives: tuple[str, ...] = ()  # the NVMe drives that detaching it erases


class Progress(Struct, frozen=True):
    operation: str
    step: str
    done: int
    steps: int


class InstanceView(Message, frozen=True):
    uuid: str
    name: str
    project: str
    flavor: str
    host: str | None
    state: Literal["busy", "running", "paused", "stopped", "unknown", "failed", "deleted"]
    progress: Progress | None
    failure: str | None  # of the last operation
    drift: str | None
    adopted: bool
    unconfirmed: str | None  # what is still held for a revert, as FLAVOR on HOST
    pins: tuple[str, ...]
    nodes: tuple[int, ...]  # the host's, by guest node
    attachments: tuple[Attachment, ...]
    bindings: tuple[Binding, ...]
    created_at: datetime
    overrides: tuple[str, ...] = ()  # the settings of its XML that Splice replaced or removed
    failed_devices: tuple[FailedDevice, ...] = ()
    detail: str | None = None  # why the state is unknown
    confirm_at: datetime | None = None  # when an unconfirmed resize or move is confirmed automatically
    erases: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by action, the NVMe drives that it erases
