"""What is stored about hosts, devices and requests for them."""

from msgspec import Struct

from splice.devices.lifecycle import ArqState, UnitState
from splice.model.profile import Spec, canonical
from splice.protocol import DeployableReport, DeviceReport, Handle


class Record(Struct, frozen=True, omit_defaults=True, gc=False):
    uuid: str
    created: float


class Place(Struct, frozen=True):
    """Where the devices of one NUMA node hang."""

    provider: str
    traits: tuple[str, ...]  # that say so


class Host(Record, frozen=True):
    name: str
    credential: str | None = None  # the digest of its agent's secret; without one, the next agent of this name is it
    reported: bool = False  # under this credential
    root: str | None = None
    own_root: bool = False  # whether Splice made the root
    waiting: str | None = None  # why its devices are in no tree
    drained: bool = False
    silent: bool = False
    retired: bool = False
    places: dict[int, Place] = {}  # by NUMA node, and -1 for none; only of a host that runs our own guests
    ailing: str | None = None  # why it cannot run them now
    sent: dict[str, float] = {}  # of its newest report of each kind
    report_sequence: int = 0
    boot_id: str = ""
    machine_id: str = ""
    problem: str | None = None  # why its agent cannot report; the host is silent meanwhile
    agent_id: str = ""  # the running copy of the agent that may use the credential
    challenger_id: str | None = None  # another copy, which takes over unless the first calls in time
    duplicate_agent_at: float | None = None  # when a second copy was last refused

    @property
    def closed(self) -> bool:
        """Whether it takes no new guests."""
        return bool(self.silent or self.drained or self.ailing)


class Device(Record, frozen=True):
    number: int
    host: str
    report: DeviceReport  # without its deployables
    disabled: bool = False
    missing: bool = False
    leaving: bool = False  # it went missing under a holder, and goes when that lets go
    imported: bool = False  # from Cyborg, and not yet recognised in a report, so its slots stand for no hardware
    updated: float | None = None
    duplicate_of: str | None = None  # an older device on another host that has the same serial
    serial_is_shared: bool = False  # two running hosts have reported its serial, so that identifies no card
    serial_is_repeated: bool = False  # its host has had two cards with its serial at once, so it is never followed

    @property
    def holds_data(self) -> bool:
        return self.report.holds_data or self.report.kind == "nvme"


class Deployable(Record, frozen=True):
    number: int
    device: str
    provider: str
    report: DeployableReport
    missing: bool = False
    parent: str | None = None  # the top of its card
    failure: str | None = None  # why the programming that an operator last asked for failed


class Bitstream(Record, frozen=True):
    """Its uuid is the key of its blob."""

    id: str
    sha256: str
    size: int
    interfaces: tuple[str, ...]
    function_id: str
    function_name: str | None = None
    answers: tuple[str, ...] = ()  # only of a copy from Glance: what was wanted when Glance gave it

    @property
    def names(self) -> list[str]:
        """All that it is found by."""
        own = [f"bitstream_id={self.id}", f"bitstream_name={self.id}", f"function_id={self.function_id}"]
        own += [f"function_name={self.function_name}"] * bool(self.function_name)
        return [self.sha256, *map(canonical, self.answers or own)]


class Fetch(Struct, frozen=True):
    """A question that Glance has yet to answer."""

    wanted: str


class Function(Struct, frozen=True, omit_defaults=True):
    name: str
    resource_class: str
    groups: tuple[Spec, ...]  # the best first
    created: float
    gives: str | None = None  # if its one group has several classes, the class whose handle the guest gets
    description: str | None = None


class Attribute(Record, frozen=True):
    """An operator's note on a deployable."""

    deployable: str
    key: str
    value: str


class Unit(Record, frozen=True):
    """A unit that its host is working on or keeping for someone."""

    host: str
    deployable: str
    shape: str
    slots: int
    state: UnitState
    attempt: int = 0
    arq: str | None = None  # its holder or, while it is cleaned, the next one
    handle: Handle | None = None
    detail: str | None = None
    since: float = 0.0  # when its present goal began, if later than created
    base: str | None = None  # the class that its host knows it by, if its shape is a function
    wanted: tuple[str, ...] = ()  # what it is to be programmed with
    bitstream: str | None = None  # the one that answers that; until there is one, the host leaves the unit alone
    aside: bool = False  # it is held with its ARQ's unit, and the guest does not get it
    lead: str | None = None  # that unit, from when both are bound
    revision: int = 0  # of the database when the unit was first listed among its host's tasks
    moved_from: str | None = None  # its card's PCI address when it was bound, if that has changed


class Arq(Record, frozen=True):
    profile: str  # its name
    group: int
    resource_class: str
    project: str
    user: str
    state: ArqState = ArqState.INITIAL
    updated: float | None = None
    native: bool = False  # part of a request, whose id is its instance
    guest: str | None = None  # instead, part of the instance of this name
    by_nova: bool = False  # made or bound with a service token
    hostname: str | None = None
    provider: str | None = None
    instance: str | None = None
    own_claim: bool = False  # its bind made the allocation, so its unbind removes it
    handle: Handle | None = None
    failure: str | None = None
    announce: bool = False  # Nova has yet to hear how the bind ended
    handle_uuid: str | None = None  # Cyborg's, for a binding that was imported
    wanted: tuple[str, ...] = ()  # what the region among its units is to be programmed with
    own_asides: tuple[str, ...] = ()  # as `own_claim`, the classes of the units held aside
    superseded: bool = False  # it failed because it had been released before the database was restored


class Published(Struct, frozen=True):
    """A provider of ours that a stock Placement may have."""

    uuid: str
    traits: tuple[str, ...] = ()  # those that we put there


class Token(Record, frozen=True):
    name: str
    digest: str
    project: str
    roles: tuple[str, ...]
    expires: float | None = None


class Session(Record, frozen=True):
    """A browser that has signed in. Its uuid is the digest of its cookie."""

    token: bytes  # sealed with the cookie
    user: str


class Sequence(Struct, frozen=True):
    """The last of the integer ids that the Accelerator API shows."""

    name: str
    last: int
