"""What the host itself needs, and so is never taken from it, whatever a selector matches."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, partial

from splice.agent.config import Config, Selector
from splice.agent.console import has_console
from splice.agent.device_nodes import DeviceNodes
from splice.agent.disk_use import BLOCK_DEVICES as BLOCK_DEVICES
from splice.agent.disk_use import ERASING_PROCESSES, DiskUse
from splice.agent.disk_use import head_of as head_of
from splice.agent.guests import Guests
from splice.agent.iommu import Iommu
from splice.agent.machine import Fault, Machine, describe_error, wait
from splice.agent.network_use import NetworkUse
from splice.agent.nova import NovaClaims
from splice.agent.scan import Function, read_function
from splice.agent.service_paths import ServicePaths

_CONSOLE_USE = "it is the boot display, with the host's console"
# The kernel truncates a process name to 15 characters.
_NVIDIA_DAEMONS = tuple(
    f"({name[:15]})"
    for name in ("nvidia-vgpu-mgr", "nvidia-vgpud", "nvidia-persistenced", "nv-fabricmanager", "nv-hostengine")
)
# They open an NVMe controller's node to read its health log, and unbinding does not wait for that.
_HEALTH_MONITORS = ("(smartd)", "(smartctl)", "(udisksd)")


class Usage:
    """One scan of who uses what. Each source is read when it is first needed. Raises `Fault` if it cannot tell."""

    def __init__(self, machine: Machine, config: Config, selected: Mapping[str, Selector] = frozendict()) -> None:
        self._machine, self._config, self._selected = machine, config, selected
        self._nodes, self._paths = DeviceNodes(machine), ServicePaths(machine, config)
        self.guests = Guests(machine, self._paths, self._nodes)
        self.iommu = Iommu(machine)
        self._disks = DiskUse(machine, self._nodes, self.guests)
        self._network = NetworkUse(machine, self._nodes, self.guests)

    def refusal(self, function: Function) -> str | None:
        """Why this function must be left alone."""

        def list_host_refusals() -> Iterator[str]:
            if use := self.by_host(function):
                advice = "Set `take_over = true` to give that up" if use == _CONSOLE_USE else "Free it"
                yield f"The host uses {function.address}: {use}. {advice}, or select another device."

        checks = (list_host_refusals, lambda: filter(None, [self.nova.claim(function)]))
        return self._machine.find_blocked_call(function.address) or run_checks(checks)

    def by_host(self, function: Function) -> str | None:
        checks: list[Callable[[], Iterable[str]]] = [partial(self._list_console_uses, function)]
        if function.kernel_driver and not function.is_on_vfio:
            checks += self._list_driver_checks(function)
        if not (function.is_on_vfio or self._keeps_host_driver(function)):
            checks.append(partial(self._list_bar_uses, function))
        elif function.address in self._selected:
            checks.append(self._require_processes)
        return run_checks(checks, f"Cannot tell whether the host uses {function.address}. ")

    def is_uplink(self, function: Function) -> bool:
        """Whether the host's use of a NIC is to be remembered after it ends.

        A process on a NIC that keeps its driver, such as a diagnostic tool, refuses it only while it runs.
        """
        if self._keeps_host_driver(function):
            return bool(run_checks(self._list_network_checks(function)))
        return bool(self.by_host(function))

    def afresh(self) -> Usage:
        return Usage(self._machine, self._config, self._selected)

    def erasing(self, address: str) -> bool:
        """Whether one of its disks is open in an erasing tool, which may have outlived the agent that ran it."""
        return self._disks.is_erasing(address)

    def require_free(self, address: str) -> None:
        """Scan again, and raise if the host needs the function. A transient use, such as udev's, is waited out."""

        def get_refusal() -> str | None:
            try:
                return self.afresh().refusal(read_function(self._machine, address))
            except Fault as error:  # a disk that is being probed is in sysfs before it is in /dev
                return str(error)

        if not wait(self._machine, lambda: not get_refusal(), 5):
            raise Fault(get_refusal() or f"The host keeps using {address}.")

    @cached_property
    def nova(self) -> NovaClaims:
        return NovaClaims(self._machine, self._paths.nova_paths)

    def _list_driver_checks(self, function: Function) -> list[Callable[[], Iterable[str]]]:
        disks, network = self._disks, self._network
        disk_checks = (disks.list_volume_uses, disks.list_exports, disks.list_domain_uses)
        function_checks = [self._list_process_uses]
        if not self._keeps_host_driver(function):
            function_checks += [network.list_link_layer_uses, self._list_usb_devices]
        return [
            *(partial(check, function.address) for check in disk_checks),
            *self._list_network_checks(function),
            *(partial(check, function) for check in function_checks),
            partial(disks.list_claims, function.address),  # last, because it cannot name the user
        ]

    def _list_network_checks(self, function: Function) -> list[Callable[[], Iterable[str]]]:
        network = self._network
        checks = [network.list_addressing_uses, network.list_upper_devices]
        checks += [network.list_namespace_uses, network.list_domain_uses]
        return [partial(check, function) for check in checks]

    def _keeps_host_driver(self, function: Function) -> bool:
        """Whether guests get only its VFs, mdevs or FPGA region, so that management daemons are undisturbed."""
        selector = self._selected.get(function.address)
        if selector and (selector.mdev_types or selector.vgpu or (selector.vfs and not selector.pf_class)):
            return True
        return (function.is_dfl or function.manages_alveo) and not (selector and selector.driver == "pci")

    def _list_console_uses(self, function: Function) -> Iterator[str]:
        selector = self._selected.get(function.address)
        if not (selector and selector.take_over) and has_console(self._machine, function):
            yield _CONSOLE_USE

    def _require_processes(self) -> Iterable[str]:
        """Finds no use, but raises if processes are hidden: a guest or a containerized Nova might be among them."""
        _ = self._nodes.open_files
        return ()

    def _list_bar_uses(self, function: Function) -> Iterator[str]:
        """A userspace driver can map the BARs through sysfs, with no kernel driver and no device node."""
        for process in self._nodes.open_files.get(f"bar/{function.address}", ()):
            yield f"one of its BARs (sysfs `resourceN`) is open in {process}"

    def _list_process_uses(self, function: Function) -> Iterator[str]:
        machine, keeps_driver = self._machine, self._keeps_host_driver(function)
        # Which nodes a driver has cannot be known in advance, so hidden processes refuse any function that has one.
        if not self._nodes.open_files:
            return
        nodes = [*self._disks.list_nodes(function.address), *self._nodes.list_workload_nodes(function)]
        nodes += () if keeps_driver else self._nodes.list_all_nodes(function)
        # A GPU that already serves vGPUs runs no host workload, and monitoring tools keep it open.
        is_vgpu_host = any(machine.exists(f"{function.path}/{name}") for name in ("mdev_supported_types", "virtfn0"))
        if not (is_vgpu_host and (keeps_driver or function.address not in self._selected)):
            nodes += self._nodes.list_nvidia_nodes(function)
        ignored = (*ERASING_PROCESSES, *(_NVIDIA_DAEMONS if keeps_driver else ()))
        for node in nodes:
            exempt = ignored + (_HEALTH_MONITORS if re.fullmatch(r"/dev/nvme\d+", node.path) else ())
            processes = (process for process in self._nodes.list_processes(node) if not process.endswith(exempt))
            yield from (f"{node.path} is open in {process}" for process in processes)

    def _list_usb_devices(self, function: Function) -> Iterator[str]:
        """A keyboard serves the console without any process having it open."""
        for hub in self._machine.names(function.path) if function.pci_class.startswith("0c03") else ():
            names = self._machine.names(f"{function.path}/{hub}") if hub.startswith("usb") else ()
            yield from (f"the USB device {name} is attached" for name in names if re.fullmatch(r"\d+-\d+", name))


def run_checks(checks: Iterable[Callable[[], Iterable[str]]], error_prefix: str = "") -> str | None:
    """The first use that a check finds. If none does, raises `Fault` with the cause of each check that cannot run."""
    errors = []
    for check in checks:
        try:
            if use := next(iter(check()), None):
                return use
        except (Fault, OSError) as error:
            errors.append(describe_error(error))
    if errors:
        raise Fault(error_prefix + " ".join(dict.fromkeys(errors)))
    return None
