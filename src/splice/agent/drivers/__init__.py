"""The interface that every driver has. Drivers are entry points in the group `splice.drivers`."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from typing import ClassVar

from splice.agent import naming
from splice.agent.config import Selector
from splice.agent.drivers.reset import is_responding
from splice.agent.machine import Fault, Machine
from splice.agent.safety import Usage
from splice.agent.scan import Bus, Function, pcie_serial
from splice.agent.state import Note
from splice.protocol import DeployableReport, Handle, Kind, Task


@dataclass
class Driver(ABC):
    """One selected card, as one look at the machine found it.

    Every method that changes the card can be repeated, and finishes what an interrupted call began. Calls for units
    that share no slot may run at the same time; `settle` runs alone. A failure is a `Fault` or an `OSError`.
    """

    machine: Machine
    bus: Bus
    usage: Usage
    card: Function
    selector: Selector
    note: Note
    selected: Mapping[str, Selector]  # every selected card of the host

    rank: ClassVar[int] = 0  # of the drivers that suit a card, the highest gets it
    holds_data: ClassVar[bool] = False  # if so, a unit is cleaned only when the server asks

    def __post_init__(self) -> None:  # noqa: B027
        """Take note of what can be seen only now."""

    @classmethod
    @abstractmethod
    def suits(cls, card: Function, selector: Selector) -> bool: ...

    @classmethod
    def find(cls, machine: Machine, selector: Selector) -> list[Function]:
        """Cards that this selector names and the PCI bus does not have."""
        return []

    @classmethod
    def serial(cls, machine: Machine, card: Function) -> str | None:
        return pcie_serial(machine, card)

    @property
    def kind(self) -> Kind:
        return self.card.kind

    def traits(self, *more: str) -> tuple[str, ...]:
        return tuple(sorted({*naming.default_traits(self.card), *self.network_traits(), *self.selector.traits, *more}))

    def network_traits(self) -> list[str]:
        physnet = self.selector.physnet
        labels = [naming.custom("PHYSNET", physnet), naming.custom(physnet)] if physnet else []
        return [*labels, *self.selector.nic_traits]

    def refusal(self) -> str | None:
        """Why the card must not be touched."""
        return self.usage.refusal(self.card)

    def ailment(self) -> str | None:
        """What is wrong with the card."""
        is_on_pci = self.card.address in self.bus.functions and not self.machine.is_capture()
        if is_on_pci and not is_responding(self.machine, self.card.address):
            return f"{self.card.address} does not answer on the PCI bus. Check the card and the kernel's log."
        return None

    @abstractmethod
    def describe(self, tasks: Sequence[Task]) -> tuple[DeployableReport, ...]:
        """What the card offers while at rest."""

    def settled(self, tasks: Sequence[Task]) -> bool:
        """Whether `settle` has nothing to do."""
        return True

    def settle(self, tasks: Sequence[Task]) -> None:  # noqa: B027 (not every card needs it)
        """Bring the card, and each unit with no task, to rest. This erases nothing and disturbs no guest."""

    @abstractmethod
    def parts(self, task: Task) -> tuple[str, ...]:
        """The PCI addresses or mdev UUIDs by which a guest would hold the unit, its own first."""

    @abstractmethod
    def handle(self, task: Task) -> Handle | None:
        """The unit's handle if it is prepared now."""

    @abstractmethod
    def prepare(self, task: Task) -> None:
        """Make `handle` return one."""

    def lacks_bitstream(self, task: Task) -> bool:
        return task.bitstream is not None

    def program(self, task: Task, file: Path) -> None:
        """Load a bitstream whose checksum is right, and is its name, into the unit's region."""
        raise Fault(f"The driver of {self.card.address} cannot program it.")

    @property
    def reset_peers(self) -> tuple[str, ...]:
        """The addresses of other cards' functions that `clean` also resets. Cleaning waits until they are free."""
        return ()

    @abstractmethod
    def clean(self, task: Task) -> None:
        """Remove all that a guest left, and describe how in `note.last_cleaning`. No guest holds the unit."""

    def rest(self, task: Task) -> None:  # noqa: B027
        """Return a cleaned unit to the state that `describe` reports."""


@functools.cache
def installed() -> dict[str, type[Driver]]:
    return {point.name: point.load() for point in entry_points(group="splice.drivers")}
