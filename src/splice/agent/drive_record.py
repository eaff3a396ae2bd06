"""What the agent stores about one NVMe drive. These structs are part of agent.json."""

from uuid import UUID

from msgspec import Struct


class Namespace(Struct, frozen=True):
    """The fields of Identify Namespace that a host chooses when it creates or formats a namespace."""

    nsid: int
    nsze: int  # size, in logical blocks
    ncap: int  # blocks that may be allocated at once
    flbas: int  # LBA format and metadata placement
    dps: int  # protection information
    nmic: int  # whether several controllers may share it
    block_size: int

    @property
    def size_bytes(self) -> int:
        return self.nsze * self.block_size


class Firmware(Struct, frozen=True):
    """Firmware revisions."""

    active: str
    after_reset: str
    slots: tuple[str, ...]


class DriveConfiguration(Struct, frozen=True):
    """What a tenant can change, and an erase does not restore."""

    firmware: Firmware
    capacity_bytes: int  # TNVMCAP; 0 if the drive does not report it
    namespaces: tuple[Namespace, ...]


class ReportedChange(Struct, frozen=True):
    """A difference from the baseline that failed a cleaning. A later attempt for the same unit accepts it."""

    unit: UUID
    attempt: int
    description: str


class BlankCheck(Struct, frozen=True):
    """The proof that a new drive is blank. It is valid while the drive's write count equals `write_count`."""

    write_count: int
    is_complete: bool


class DriveRecord(Struct, omit_defaults=True):
    baselines: dict[int, DriveConfiguration] = {}  # by the unit's slots
    reported_changes: dict[int, ReportedChange] = {}  # by the unit's slots
    blank_check: BlankCheck | None = None
    write_count: int | None = None  # SMART Host Write Commands after the last erase
    traits: tuple[str, ...] = ()  # of its capabilities, which cannot be read while VFIO has the drive
