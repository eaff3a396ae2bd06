"""The device that Cyborg's Tempest plugin expects. It has no hardware, and Nova attaches nothing for it."""

from collections.abc import Sequence

from splice.agent.config import Selector
from splice.agent.drivers import Driver
from splice.agent.machine import Machine
from splice.agent.scan import Function
from splice.protocol import DeployableReport, Handle, Kind, Shape, Task

_CARD = Function("0000:0c:00.0", "abcd", "abcd")
_UNITS = tuple(1 << index for index in range(16))


class Fake(Driver):
    @classmethod
    def suits(cls, card: Function, selector: Selector) -> bool:
        return card is _CARD

    rank = 100

    @classmethod
    def find(cls, machine: Machine, selector: Selector) -> list[Function]:
        return [_CARD] if selector.driver == "fake" else []

    @classmethod
    def serial(cls, machine: Machine, card: Function) -> None:
        return None

    @property
    def kind(self) -> Kind:
        return "fpga"

    def refusal(self) -> None:
        return None

    def ailment(self) -> None:
        return None

    def describe(self, tasks: Sequence[Task]) -> tuple[DeployableReport, ...]:
        handles = tuple(map(self._handle, _UNITS)) if self.selector.keep_ready else ()
        shape = Shape(self.selector.resource_class or "FPGA", _UNITS, handles)
        return (DeployableReport("FakeDevice", (shape,), ("CUSTOM_FAKE_DEVICE", *self.selector.traits)),)

    def _handle(self, slots: int) -> Handle:
        address = "0000:0c:{:02x}.{}".format(*divmod(slots.bit_length(), 8))
        return Handle("TEST_PCI", address, physical_network=self.selector.physnet or "physnet1")

    def parts(self, task: Task) -> tuple[str, ...]:
        return (str(self._handle(task.slots).address),)

    def handle(self, task: Task) -> Handle:
        return self._handle(task.slots)

    def prepare(self, task: Task) -> None:
        """There is nothing to prepare."""

    def clean(self, task: Task) -> None:
        """There is nothing to clean."""
