"""The verbs of an order. Each can be repeated, and touches only the domain that has the instance's uuid."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from xml.etree.ElementTree import Element

from splice import cpus, hostdev
from splice.agent.config import Guests
from splice.agent.libvirt import address_space, buses, domain, nvram, sizing, storage
from splice.agent.libvirt.elements import get_alias
from splice.agent.libvirt.host_pci import read_host_pci
from splice.agent.libvirt.hypervisor import Domain, Hypervisor
from splice.agent.machine import Fault, Machine, wait
from splice.hosting import GuestTask, Order


@dataclass
class Orders:
    hypervisor: Hypervisor
    machine: Machine
    settings: Guests
    host: str
    task: GuestTask
    order: Order
    overrides: list[str] = field(default_factory=list)  # the settings of the XML that this order has replaced

    def survey(self) -> str:
        """Check that a domain can be adopted, and return it as it is."""
        name, layout = self.task.name, self.task.layout
        found = self.hypervisor.find(name)
        if not found or not found.config:
            raise Fault(f"{self.host} has no defined domain {name}. Define it, or give XML for a new one.")
        if (other := domain.owner(domain.read(found.config))) and other != self.order.orphaned_instance:
            raise Fault(f"The domain {name} is marked as instance {other}. Remove that from its <metadata>.")
        if found.live and other and domain.attached(domain.read(found.live)):
            raise Fault("The domain runs with devices that Splice has no record of. Shut it down first.")
        size = layout.vcpus, layout.memory_mb
        if found.live and (layout.cells or sizing.get_size(domain.read(found.live)) != size):
            raise Fault("The domain runs with other CPUs or memory than the flavor's. Shut it down first.")
        self._check_unsaved(found)
        self._check_devices(found)
        return found.config

    def adopt(self) -> None:
        if (found := self._need()).live:  # it cannot take its new config until it restarts
            self.hypervisor.pin(found.name, cpus.parse(self.task.layout.cpuset))
        self.plug()

    def give_back(self) -> None:
        if not (found := self._ours()):
            return
        if found.live and self.task.layout.cells:
            raise Fault("It runs on CPUs or memory that would go to others. Stop it first.")
        self._check_unsaved(found)
        self._unplug(keep=set())
        edited = domain.read(found.config or "")
        domain.strip(edited)
        sizing.restore_size(edited, domain.read(self.order.xml or ""))
        self.hypervisor.define(domain.write(edited))

    def inspect(self) -> str | None:
        self._check_unsaved(found := self._need())
        return found.config

    def export(self) -> str | None:
        """Check that the domain can leave, and return it."""
        if self._need().snapshots:
            raise Fault("It has snapshots, whose records stay on its host. Delete them first.")
        config = self.inspect()
        root = domain.read(config or "")
        storage.check_shared(self.machine, self.settings.shared_storage, root, self.host)
        if parts := domain.foreign(root):
            raise Fault(f"It has the host device {min(parts)}, which Splice did not give it and cannot move.")
        return config

    def expect(self) -> None:
        """Check that the domain can come here."""
        storage.check_shared(self.machine, self.settings.shared_storage, domain.read(self.order.xml or ""), self.host)
        self._check_name()

    def define(self) -> None:
        """Give the domain the layout, for its next start. One that is not here yet is made from the order's XML."""
        if not self._ours() and self.order.xml:
            self._check_name()
            new = domain.read(self.order.xml)
            task = self.task
            self.overrides += domain.prepare_definition(new, task.name, task.domain, task.uuid, task.layout)
            if self.order.reset_firmware:
                self._delete_leftover_variables(new)
            self.hypervisor.define(domain.write(new))  # libvirt places the domain's own devices before ours come
        self._write(domain.read(self._need().config or ""))
        if self.order.autostart:
            self.hypervisor.set_autostart(self._need().name)

    def remove(self) -> None:
        self.kill()
        if found := self._ours():  # a transient domain is gone once it is off
            self.hypervisor.undefine(found.name, self.order.reset_firmware and not self._shares_nvram(found))

    def start(self) -> None:
        if not (found := self._need()).live:
            self._write(domain.read(found.config or ""), keep_addresses=True)
            self._check_devices(self._need())
            self._check_devices_are_exclusive(self._need())
            self.hypervisor.start(found.name)
            if self._need().paused:  # it was saved while it was paused
                self.hypervisor.resume(found.name)
        else:
            if found.paused:
                self.hypervisor.resume(found.name)
            if domain.drift(domain.read(found.live), self.task.layout):
                self.plug()
        if (live := self._live()) is not None and (drift := domain.drift(live, self.task.layout)):
            raise Fault(f"It runs, but {drift}. Stop it, and start it again.")

    def stop(self) -> None:
        """A guest that is still booting misses the request, so it is asked again and again."""
        seconds = self.settings.shutdown_seconds
        if (found := self._need()).paused:  # it could not act on the request
            self.hypervisor.resume(found.name)
        while self._live() is not None:
            if seconds <= 0:
                raise Fault(f"The guest did not shut down in {self.settings.shutdown_seconds:g} s. Use --force.")
            with suppress(Fault):  # it may have stopped just now
                self.hypervisor.shutdown(self._need().name)
            wait(self.machine, lambda: self._live() is None, min(seconds, 10))
            seconds -= 10

    def kill(self) -> None:
        if found := self._ours():
            if found.live:
                self.hypervisor.destroy(found.name)
            if found.saved:
                self.hypervisor.discard_save(found.name)

    def plug(self) -> None:
        """Make the domain's devices the layout's, both now and for its next start."""
        self._check_unsaved(self._need())
        slots = domain.list_slots(self.task.layout, read_host_pci(self.machine))
        functions = {get_alias(device): (device, slot) for slot in slots for device in slot.functions.values()}
        self._unplug(keep=set(functions))
        for alias, (device, slot) in functions.items():  # libvirt hot-plugs each function into a slot of its own
            if (live := self._live()) is not None and alias not in domain.attached(live):
                ports = address_space.list_suitable_ports(live, slot.bar_bytes)
                buses.assign_hot_plug_address(live, device, slot.cell, ports)
                self.hypervisor.attach(self._need().name, domain.write(device))
        self._write(domain.read(self._need().config or ""))

    def _unplug(self, keep: set[str]) -> None:
        """libvirt reports success whether or not the guest lets go, so only the live domain says when it has."""

        def left() -> dict[str, str]:
            live = self._live()
            return {
                name: part for name, part in ({} if live is None else domain.attached(live)).items() if name not in keep
            }

        if (live := self._live()) is not None and (aliases := domain.list_multifunction_aliases(live) - keep):
            parts = ", ".join(sorted(domain.attached(live)[alias] for alias in aliases))
            raise Fault(f"{parts} share a slot of the guest, which libvirt cannot hot-unplug. Stop the guest first.")
        complaint = ""
        for name in left():
            try:
                self.hypervisor.detach(self._need().name, name)
            except Fault as fault:  # such as that an earlier request is still pending
                complaint = f" ({fault})"
        if not wait(self.machine, lambda: not left(), self.settings.detach_seconds) and (kept := left()):
            raise Fault(
                f"The guest did not let go of {', '.join(kept.values())} in {self.settings.detach_seconds:g} s"
                f"{complaint}, so it keeps it. Free it in the guest and try again, or stop the guest first."
            )

    def _write(self, root: Element, keep_addresses: bool = False) -> None:
        host = read_host_pci(self.machine)
        overrides = domain.apply_layout(root, self.task.uuid, self.task.layout, host, keep_addresses)
        self.hypervisor.define(domain.write(root))
        self.overrides += overrides

    def _delete_leftover_variables(self, root: Element) -> None:
        """libvirt names the default NVRAM file after the domain, so an earlier domain of this name may have left one.

        Only libvirt knows the directory, and it deletes the file only when it undefines a domain.
        """
        if not nvram.has_implicit_path(root):
            return
        file_name = f"/{self.task.name}_VARS."
        for other in filter(None, map(self.hypervisor.find, self.hypervisor.names())):
            if file_name in (other.live or "") + (other.config or ""):  # a renamed domain keeps its file
                raise Fault(
                    f"The domain {other.name} has the NVRAM file that libvirt gives to the name {self.task.name}. "
                    "Use another name, or give <nvram> a path."
                )
        self.hypervisor.define(domain.write(root))
        self.hypervisor.undefine(self.task.name, delete_firmware_state=True)

    def _list_other_domains(self, own_domain: Domain) -> Iterator[Domain]:
        other_names = (name for name in self.hypervisor.names() if name != own_domain.name)
        return filter(None, map(self.hypervisor.find, other_names))

    def _shares_nvram(self, own_domain: Domain) -> bool:
        """Return whether another domain uses the NVRAM file, such as the one whose XML `own_domain` is a copy of."""
        paths = nvram.list_paths(domain.read(own_domain.config or ""))
        others = self._list_other_domains(own_domain) if paths else ()
        roots = (domain.read(xml) for other in others for xml in (other.config, other.live) if xml)
        return any(nvram.uses_file(root, path) for root in roots for path in paths)

    def _check_unsaved(self, found: Domain) -> None:
        if found.saved:
            raise Fault("libvirt has saved it, and would resume it as it was. Start it, or stop it with --force.")

    def _check_devices(self, found: Domain) -> None:
        roots = [domain.read(xml) for xml in (found.config, found.live) if xml]
        if taken := set[str]().union(*map(domain.foreign, roots)).intersection(self.order.barred):
            raise Fault(f"The domain names {min(taken)}, which only Splice may give out. Remove it from the domain.")

    def _check_devices_are_exclusive(self, own_domain: Domain) -> None:
        """After cards have changed addresses, another domain may still name this one's, and could open it."""
        own_parts = set(domain.attached(domain.read(own_domain.config or "")).values())
        for other in self._list_other_domains(own_domain) if own_parts else ():
            roots = [domain.read(xml) for xml in (other.config, other.live) if xml]
            if shared_parts := own_parts.intersection(part for root in roots for part in hostdev.parts(root)):
                fix = "Remove it from that domain"
                if domain.owner(roots[0]):
                    fix = f"Run `splice instance start {other.name}`, which rewrites that domain"
                    fix += f" (if it cannot start, remove that <hostdev> with `virsh edit {other.name}`)"
                raise Fault(f"The domain {other.name} also names {min(shared_parts)}. {fix}, and try again.")

    def _check_name(self) -> None:
        if self.hypervisor.find(self.task.name) and not self._ours():
            raise Fault(f"{self.host} has another domain named {self.task.name}. Rename or remove one of them.")

    def _ours(self) -> Domain | None:
        return find(self.hypervisor, self.task)

    def _need(self) -> Domain:
        if found := self._ours():
            return found
        raise Fault(f"The domain {self.task.name} is no longer on {self.host}. Delete the instance.")

    def _live(self) -> Element | None:
        found = self._ours()
        return domain.read(found.live) if found and found.live else None


def find(hypervisor: Hypervisor, task: GuestTask) -> Domain | None:
    """The instance's domain. One that was undefined while it ran is still found."""
    found = hypervisor.find(uuid=task.domain)
    return found._replace(config=found.config or found.live) if found else None
