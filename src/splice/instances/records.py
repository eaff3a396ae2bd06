"""What is stored about guests and the hosts that run them."""

from msgspec import Struct

from splice.devices.records import Record
from splice.hosting import Cell, Compute, DomainResource, Verb
from splice.model.provider import Amounts


class Flavor(Struct, frozen=True, omit_defaults=True):
    name: str
    vcpus: int
    ram: int
    disk: int
    properties: dict[str, str]
    description: str | None = None
    projects: tuple[str, ...] | None = None  # that may use it; None for all
    disabled: bool = False


class Hypervisor(Struct, frozen=True):
    uuid: str  # its host's
    report: Compute


class Port(Record, frozen=True):
    name: str
    project: str
    profile: str
    mac: str
    vlan: int | None = None


class Grant(Struct, frozen=True, omit_defaults=True):
    """Devices that come and go together: a flavor's, or those of one attached profile or port."""

    arqs: tuple[str, ...]
    profile: str | None = None  # None for the flavor's
    port: str | None = None


class Seat(Struct, frozen=True, omit_defaults=True):
    """All that a guest holds on one host with one flavor."""

    consumer: str
    host: str
    flavor: Flavor  # as it was then
    topology: tuple[int, int, int]
    grants: tuple[Grant, ...]
    cells: tuple[Cell, ...] = ()
    pins: dict[int, int] = {}  # host CPU by dedicated vCPU
    memory_nodes: tuple[int, ...] = ()  # without cells: the host nodes that its memory is charged to

    @property
    def arqs(self) -> list[str]:
        return [uuid for grant in self.grants for uuid in grant.arqs]


class Step(Struct, frozen=True, omit_defaults=True):
    verb: Verb
    new: bool = False  # whether it is about the instance's new seat
    if_running: bool = False  # only if the guest ran when the operation began
    undo: Step | None = None  # also of a step that failed halfway
    waits_for_devices: bool = True  # if false, the domain gets only the devices that are already bound


class Operation(Struct, frozen=True, omit_defaults=True):
    uuid: str
    kind: str
    steps: tuple[Step, ...]
    done: int = 0
    error: str | None = None  # once set, the steps are those that undo
    xml: str | None = None  # the domain, on its way to a host
    was_running: bool = False
    autostart: bool = False


class Instance(Record, frozen=True):
    name: str
    project: str
    user: str
    seat: Seat | None = None  # None before its creation has succeeded
    new: Seat | None = None  # what an operation is changing to
    unconfirmed: bool = False  # the guest is on its new seat, and the old one is held for a revert
    operation: Operation | None = None
    failure: str | None = None
    shift: Operation | None = None  # the last resize or move, with the domain's XML, for as long as that may be needed
    stranded: bool = False  # the domain may be on no host, and must be defined from `shift`
    batch: str | None = None  # shared by those that were asked for together, until anything else is done to them
    doomed: str | None = None  # why its batch failed
    domain: str | None = None  # an adopted domain's own uuid
    original: str | None = None  # an adopted domain, as it was
    running: bool = False
    drift: str | None = None
    foreign: tuple[str, ...] = ()
    resources: tuple[DomainResource, ...] = ()  # from its XML at creation, then as its agent reports them
    confirm_at: float | None = None  # while unconfirmed: when it is confirmed automatically
    paused: bool = False  # with `running`
    overrides: tuple[str, ...] = ()  # the settings of its XML that Splice replaced, since its last resize or move

    @property
    def seats(self) -> list[Seat]:
        return [seat for seat in (self.seat, self.new) if seat]

    @property
    def home(self) -> Seat | None:
        return self.new if self.unconfirmed else self.seat or self.new


Claims = dict[str, Amounts]  # by provider
