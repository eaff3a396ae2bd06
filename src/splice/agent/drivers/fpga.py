"""What FPGA drivers share: one region, and knowing what is in it."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from splice.agent.drivers.pci import Pci
from splice.agent.machine import Fault, boot_id
from splice.agent.state import Loaded
from splice.model.bitstream import Reader
from splice.protocol import DeployableReport, Handle, Region, Task


class Fpga(Pci):
    """The region is the first unit."""

    rank = 1

    def __post_init__(self) -> None:
        self.note.interfaces = self.interfaces() or self.note.interfaces
        if self.note.strayed:
            self.note.loaded = None

    @abstractmethod
    def interfaces(self) -> tuple[str, ...]:
        """The ids by which a bitstream may say that it is built for this region."""

    @abstractmethod
    def flash(self, file: Path, function_id: str) -> None:
        """Program the region, which no guest holds."""

    def function_id(self) -> str:
        """Of what the region holds, if the card shows that now."""
        return ""

    @property
    def loaded(self) -> Loaded | None:
        known = self.note.loaded
        same = known and known.boot == boot_id(self.machine) and self.function_id() in ("", known.function_id)
        return known if same else None

    def describe(self, tasks: Sequence[Task]) -> tuple[DeployableReport, ...]:
        (report,), loaded = super().describe(tasks), self.loaded
        about = self._class, self._units[0], self.note.interfaces, loaded.sha256 if loaded else None
        region = Region(*about, self.selector.program_timeout) if self.note.interfaces else None
        return (replace(report, region=region),)

    def lacks_bitstream(self, task: Task) -> bool:
        return task.bitstream is not None and not ((loaded := self.loaded) and loaded.sha256 == task.bitstream.sha256)

    def handle(self, task: Task) -> Handle | None:
        return None if self.lacks_bitstream(task) else super().handle(task)

    def program(self, task: Task, file: Path) -> None:
        with file.open("rb") as content:
            header = Reader(iter(lambda: content.read(2**20), b"")).header()
        if set(header.interfaces).isdisjoint(own := self.interfaces() or self.note.interfaces):
            theirs, ours = " or ".join(header.interfaces), " or ".join(own) or "none"
            raise Fault(f"The bitstream is built for interface {theirs}, and {self.card.address} has {ours}.")
        # The download may have taken minutes, so look again.
        if guest := self.usage.afresh().guests.running((*self.parts(task), *task.beside)):
            raise Fault(f"{guest} holds the region.")
        self.forget()
        self.flash(file, header.function_id)
        self.note.loaded = Loaded(file.name, header.function_id, boot_id(self.machine))
        self.note.save()

    def forget(self) -> None:
        self.note.loaded, self.note.function_id = None, ""
        self.note.save()

    def tool(self, *command: str, env: dict[str, str] | None = None) -> None:
        """One that outlived its agent still has the lock."""
        lock = f"/run/splice-program-{self.card.address}.lock"
        self.machine.run("flock", lock, *command, timeout=self.selector.program_timeout, env=env)
