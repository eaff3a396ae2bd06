"""What the agent must still know after a crash or a reboot, kept in a folder that only one agent may use."""

import fcntl
import hashlib
import logging
import os
import secrets
import threading
from functools import cached_property, partial
from pathlib import Path
from uuid import UUID

import msgspec
from msgspec import Struct

from splice.agent.drive_record import DriveRecord
from splice.agent.machine import Machine, boot_id, text
from splice.model.company import Company
from splice.model.errors import Conflict, Invalid
from splice.protocol import CleaningReport, Handle, Task

log = logging.getLogger(__name__)


class Layout(Struct, frozen=True):
    """The part of a selector that gives slots their meaning. It changes only while no unit of the card is in use."""

    driver: str | None
    vfs: int
    pf_class: str | None
    mdev_types: tuple[str, ...]
    vgpu: str | None = None
    vgpu_types: tuple[str, ...] = ()
    vgpu_default: str | None = None
    nic_class: str | None = None


class VgpuType(Struct, frozen=True):
    """As NVIDIA's driver describes it."""

    id: int
    name: str
    size: int  # of its frame buffer
    most: int  # on one GPU
    placements: tuple[int, ...]
    group: str  # types of different groups cannot be on one GPU
    company: Company
    profile: int | None = None  # of its MIG instance


class Stain(Struct, frozen=True, omit_defaults=True):
    """A unit that was used without the server's knowledge, and has not been cleaned since."""

    deployable: str
    resource_class: str
    slots: int
    unit: UUID | None = None  # with `handle`, of an mdev or vGPU that was created for a task that the server has lost
    handle: Handle | None = None
    last_binding: UUID | None = None  # the unit that was bound when the server lost its task


class Loaded(Struct, frozen=True):
    """What the agent has programmed a region with."""

    sha256: str
    function_id: str
    boot: str


class Note(Struct, omit_defaults=True, dict=True):
    """What is remembered about the card at one address."""

    ids: str
    layout: Layout
    serial: str | None = None
    serial_boot: str = ""  # the boot during which the serial was last read
    erased: bool = False
    had_data: bool = False  # when the drive was first seen
    fingerprint: str | None = None  # of the drive, just after its last erase
    strayed: bool = False  # it was out of the agent's hands, so what needs a first cleaning needs another
    uplinks: frozenset[str] = frozenset()  # network functions that the host has been seen to use
    capacities: dict[str, int] = {}  # how many mdevs of each type the empty parent holds
    nvlinks: tuple[str, ...] = ()
    nvlinks_boot: str = ""  # the boot during which NVML was last asked for them
    vgpu_types: tuple[VgpuType, ...] = ()
    vgpu_stamp: str = ""  # the boot, driver and mode for which the card was set up and its types were read
    vfs: dict[str, str] = {}  # by unit, the VF that its vGPU is on
    instances: dict[int, int] = {}  # by slots, the profile of each MIG instance that the agent set out to make
    stains: frozenset[Stain] = frozenset()
    interfaces: tuple[str, ...] = ()  # of its region
    function_id: str = ""  # that the region last showed
    loaded: Loaded | None = None
    vpd: tuple[str, str | None] = ("", None)  # the boot during which the board's serial was read, and that serial
    last_cleaning: CleaningReport | None = None
    is_reconfiguring: bool = False  # the agent has stopped the device, and has not started it again
    drive: DriveRecord | None = None

    @cached_property
    def kept_by(self) -> State | None:
        """Set when the note is first saved, and no part of what is written."""
        return None

    def save(self) -> None:
        """For a driver that must be able to tell its own work from another's after a crash."""
        if self.kept_by:
            self.kept_by.save()


class Record(Struct):
    secret: str
    machine: str
    tasks: tuple[Task, ...] | None = None  # None until a server has been heard
    notes: dict[str, Note] = {}
    host: str = ""  # with `epoch` and `revision`, of the `Work` that listed `tasks`
    epoch: str | None = None
    revision: int = 0
    max_revisions: dict[str, int] = {}  # by host uuid; a restore into an empty database lowers `revision`
    report_sequence: int = 0
    superseded: dict[UUID, int] = {}  # as in `Report`
    is_incomplete: bool = False  # the server has had reports that this record lacks, so any card may be dirty


class State:
    def __init__(self, folder: Path, machine: Machine) -> None:
        self._file, self._saving = folder / "agent.json", threading.Lock()
        # Images are often cloned with their machine id, and some boards share one UUID, so neither is enough.
        marks = text(machine, "/etc/machine-id") + text(machine, "/sys/class/dmi/id/product_uuid").lower()
        fingerprint = hashlib.sha256(marks.encode()).hexdigest()
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder = os.open(folder, os.O_RDONLY)
            fcntl.flock(self._folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._saved = self._file.read_bytes() if self._file.exists() else None
            known = None if self._saved is None else msgspec.json.decode(self._saved, type=Record)
            if known and known.machine != fingerprint:
                log.warning("%s was written on another machine, so this one enrols as a new host.", self._file)
                self._file.replace(folder / "agent.other-machine.json")
                known = None
            self.record = known or Record(secrets.token_urlsafe(32), fingerprint)
            self.save()
            # The lock admits one agent for each directory, so this is unique among running agents.
            location = f"{boot_id(machine)} {os.fstat(self._folder).st_dev} {os.fstat(self._folder).st_ino}"
            self.agent_id = hashlib.sha256(location.encode()).hexdigest()[:32]
        except BlockingIOError:
            os.close(self._folder)
            raise Conflict(f"Another agent is using {folder}. Stop it, or give this one its own state.") from None
        except OSError as error:
            raise Invalid(f"Cannot keep state in {folder}: {error.strerror}. Choose another folder.") from None
        except msgspec.DecodeError as error:
            os.close(self._folder)
            fix = "Restore it, or remove it and run `splice host reset`"
            raise Invalid(f"{self._file} is damaged: {error}. {fix}.") from None

    def save(self) -> None:
        """Make the record durable, if it has changed."""
        with self._saving:
            for note in list(self.record.notes.values()):
                note.kept_by = self
            content = msgspec.json.encode(self.record)
            if content == self._saved or self._folder < 0:
                return
            draft = self._file.with_suffix(".new")
            with open(draft, "wb", opener=partial(os.open, mode=0o600)) as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._file)
            os.fsync(self._folder)
            self._saved = content

    def replace_secret(self) -> None:
        """Give up a credential that another agent uses, so that this one cannot take over while that one is down."""
        self.record.secret = secrets.token_urlsafe(32)
        self.save()

    def close(self) -> None:
        with self._saving:
            if self._folder >= 0:
                os.close(self._folder)
            self._folder = -1
