"""Intel QuickAssist: a PCI card with a choice of services, all of its VFs or none, and a heartbeat."""

from splice.agent.config import Selector
from splice.agent.drivers.pci import Pci
from splice.agent.drivers.qat_health import find_health_error
from splice.agent.machine import read_attribute, text
from splice.agent.naming import custom
from splice.agent.scan import Function

_DENIED = {"0435", "19e2", "37c8"}  # by vfio-pci, with their VFs, for errata that matter with untrusted guests


class Qat(Pci):
    rank = 1

    @classmethod
    def suits(cls, card: Function, selector: Selector) -> bool:
        return card.kind == "qat" and super().suits(card, selector)

    @property
    def _services(self) -> str:
        return text(self.machine, f"{self.card.path}/qat/cfg_services")

    def traits(self, *more: str) -> tuple[str, ...]:
        services = self.selector.qat_services if self.selector.pf_class else self.selector.vfs and self._services
        return super().traits(*more, *(custom("QAT", name) for name in (services or "").split(";") if name))

    def refusal(self) -> str | None:
        if self.card.product_id in _DENIED:
            if text(self.machine, "/sys/module/vfio_pci/parameters/disable_denylist") != "Y":
                return "vfio-pci refuses this QAT generation. For trusted guests, load it with disable_denylist=1."
            if self.selector.qat_services:
                return "This QAT generation cannot change its services. Remove `qat_services`."
        return super().refusal()

    def ailment(self) -> str | None:
        has_host_driver = self.card.kernel_driver and not self.card.is_on_vfio
        if error := super().ailment():
            return error
        if has_host_driver and not (self.note.is_reconfiguring and self._is_down()):
            return find_health_error(self.machine, self.card)
        return None

    def _is_down(self) -> bool:
        return read_attribute(self.machine, f"{self.card.path}/qat/state") == "down"

    def numbered(self, enabled: int) -> bool:
        # The kernel's driver enables every VF, whatever number it is given. Only those configured are offered.
        return enabled >= self.selector.vfs and self._serves() if self.selector.vfs else not enabled

    def _serves(self) -> bool:
        wanted = self.selector.qat_services
        return not wanted or set(wanted.split(";")) == set(self._services.split(";"))

    def before_vfs(self) -> None:
        state = f"{self.card.path}/qat/state"
        if not self._serves():
            self.note.is_reconfiguring = True  # so that an agent that is killed here starts the device again
            self.note.save()
            if not self._is_down():
                self.machine.write(state, "down")
            self.machine.write(f"{self.card.path}/qat/cfg_services", str(self.selector.qat_services))
        if self._is_down():
            self.machine.write(state, "up")
        self.note.is_reconfiguring = False
