"""Commands to one NVMe controller that is bound to the host's driver, sent through nvme-cli.

nvme-cli 3 deprecates its `id-*`, `list-*` and `*-ns` commands, and version 2 lacks their replacements. Both have
`admin-passthru`, whose binary output is defined by the NVMe specification.
"""

import re
from enum import IntEnum
from tempfile import NamedTemporaryFile

from splice.agent.drive_record import Firmware, Namespace
from splice.agent.drivers import nvme_structures as structures
from splice.agent.drivers.nvme_structures import PAGE_SIZE, SANITIZE_RUNNING
from splice.agent.machine import Fault, Machine, number, text, wait
from splice.agent.safety import BLOCK_DEVICES, head_of
from splice.agent.scan import PCI

_ALL_NAMESPACES = 0xFFFFFFFF
_LOG_SIZE = 512
_SCAN_TIMEOUT_SECONDS = 30
_WRITE_PROTECTION_FEATURE = 0x84
_CRITICAL_WARNINGS = {
    1: "has run out of spare blocks",
    4: "is no longer reliable",
    8: "has become read-only",
    16: "has lost the power backup of its write cache",
}


class _Opcode(IntEnum):
    IDENTIFY = 0x06
    SET_FEATURES = 0x09
    NAMESPACE_MANAGEMENT = 0x0D
    NAMESPACE_ATTACHMENT = 0x15
    FORMAT = 0x80
    SANITIZE = 0x84


class _Cns(IntEnum):
    """Selects the data structure that Identify returns."""

    NAMESPACE = 0x00
    CONTROLLER = 0x01
    ATTACHED_NAMESPACE_IDS = 0x02
    ALLOCATED_NAMESPACE_IDS = 0x10
    NAMESPACE_CONTROLLER_IDS = 0x12
    PRIMARY_CAPABILITIES = 0x14
    SECONDARY_CONTROLLERS = 0x15


class _Log(IntEnum):
    HEALTH = 0x02
    FIRMWARE_SLOTS = 0x03
    SANITIZE_STATUS = 0x81


def attribute(machine: Machine, address: str, name: str) -> str:
    controllers = machine.names(f"{PCI}/{address}/nvme")
    return text(machine, f"{PCI}/{address}/nvme/{controllers[0]}/{name}") if controllers else ""


class Controller:
    """`timeout` limits each command that changes the medium, in seconds."""

    def __init__(self, machine: Machine, address: str, timeout: float = 60) -> None:
        if not wait(machine, lambda: attribute(machine, address, "state") == "live", 60):
            raise Fault(f"The NVMe controller {address} did not come up. The kernel's log says why.")
        name = machine.names(f"{PCI}/{address}/nvme")[0]
        self.machine, self.address, self.timeout = machine, address, timeout
        self._directory, self._node = f"{PCI}/{address}/nvme/{name}", f"/dev/{name}"
        self.identity = self.read_identity()

    def _read_page(self, command: str, size: int, *options: str) -> bytes:
        page = self.machine.run("nvme", command, self._node, *options, "--raw-binary")
        if len(page) != size:
            raise Fault(f"`nvme {command}` returned {len(page)} bytes from {self.address}, not {size}.")
        return page

    def _run_identify(self, cns: _Cns, nsid: int = 0, controller_id: int = 0) -> bytes:
        fields = f"--opcode={_Opcode.IDENTIFY}", f"--namespace-id={nsid}", f"--cdw10={controller_id << 16 | cns}"
        return self._read_page("admin-passthru", PAGE_SIZE, *fields, f"--data-len={PAGE_SIZE}", "--read")

    def _read_log(self, log: _Log) -> bytes:
        return self._read_page("get-log", _LOG_SIZE, f"--log-id={log}", f"--log-len={_LOG_SIZE}")

    def _submit_command(self, opcode: _Opcode, action: str, nsid: int, cdw10: int, data: bytes = b"") -> None:
        """Run an admin command that returns no data. `action` describes it in an error."""
        options = [f"--opcode={opcode}", f"--namespace-id={nsid}", f"--cdw10={cdw10}", self._timeout_option]
        with NamedTemporaryFile(buffering=0) as file:
            if data:
                file.write(data)
                options += [f"--data-len={len(data)}", f"--input-file={file.name}", "--write"]
            try:
                self.machine.run("nvme", "admin-passthru", self._node, *options, timeout=self.timeout + 60)
            except Fault as error:
                raise Fault(f"Cannot {action} on {self.address}: {error}") from None

    @property
    def _timeout_option(self) -> str:
        return f"--timeout={min(int(self.timeout * 1000), 2**32 - 1)}"

    # The controller.

    def read_identity(self) -> structures.ControllerIdentity:
        return structures.decode_controller(self._run_identify(_Cns.CONTROLLER))

    def read_firmware(self) -> Firmware:
        return structures.decode_firmware(self.identity.firmware_revision, self._read_log(_Log.FIRMWARE_SLOTS))

    def read_write_count(self) -> int:
        return structures.decode_health(self._read_log(_Log.HEALTH)).write_count

    def read_critical_warning(self) -> str | None:
        flags = structures.decode_health(self._read_log(_Log.HEALTH)).critical_warning
        warnings = (warning for bit, warning in _CRITICAL_WARNINGS.items() if flags & bit)
        return next((f"{self.address} says that it {warning}." for warning in warnings), None)

    # Namespaces.

    def _list_namespace_ids(self, cns: _Cns) -> list[int]:
        nsids = page = structures.decode_namespace_ids(self._run_identify(cns))
        while len(page) == structures.MAX_NAMESPACE_IDS:
            page = structures.decode_namespace_ids(self._run_identify(cns, nsid=page[-1]))
            nsids = nsids + page
        return nsids

    def list_attached_ids(self) -> list[int]:
        return self._list_namespace_ids(_Cns.ATTACHED_NAMESPACE_IDS)

    def list_allocated_ids(self) -> list[int]:
        """Return every namespace of the drive, attached or not."""
        if not self.identity.has_namespace_management:
            return self.list_attached_ids()
        return self._list_namespace_ids(_Cns.ALLOCATED_NAMESPACE_IDS)

    def list_controller_ids(self, nsid: int) -> set[int]:
        """Return the controllers that namespace `nsid` is attached to."""
        if not self.identity.has_namespace_management:
            return {self.identity.controller_id}
        return structures.decode_controller_ids(self._run_identify(_Cns.NAMESPACE_CONTROLLER_IDS, nsid))

    def read_namespace_page(self, nsid: int = _ALL_NAMESPACES) -> bytes:
        """Return Identify Namespace. By default it has the capabilities that are common to all namespaces."""
        return self._run_identify(_Cns.NAMESPACE, nsid)

    def read_namespaces(self) -> tuple[Namespace, ...]:
        """Return the attached namespaces."""
        nsids = self.list_attached_ids()
        return tuple(structures.decode_namespace(nsid, self.read_namespace_page(nsid)) for nsid in nsids)

    def create_namespace(self, namespace: Namespace) -> None:
        """The drive chooses its id. It is not attached."""
        action = f"create a namespace of {namespace.size_bytes} bytes"
        self._submit_command(_Opcode.NAMESPACE_MANAGEMENT, action, 0, 0, structures.encode_namespace(namespace))

    def delete_namespace(self, nsid: int) -> None:
        self._submit_command(_Opcode.NAMESPACE_MANAGEMENT, f"delete namespace {nsid}", nsid, 1)

    def attach_namespace(self, nsid: int) -> None:
        controllers = structures.encode_controller_id(self.identity.controller_id)
        self._submit_command(_Opcode.NAMESPACE_ATTACHMENT, f"attach namespace {nsid}", nsid, 0, controllers)

    def detach_namespace(self, nsid: int, controller_id: int) -> None:
        controllers = structures.encode_controller_id(controller_id)
        self._submit_command(_Opcode.NAMESPACE_ATTACHMENT, f"detach namespace {nsid}", nsid, 1, controllers)

    def clear_write_protection(self, nsid: int) -> None:
        if structures.decode_write_protection(self.read_namespace_page(nsid)):
            action = f"clear the write protection of namespace {nsid}, which may last until a power cycle or for ever,"
            self._submit_command(_Opcode.SET_FEATURES, action, nsid, _WRITE_PROTECTION_FEATURE)

    def set_format(self, namespace: Namespace) -> None:
        """Give the namespace with this id the format of `namespace`. This is no secure erase, and needs no disk."""
        index = structures.get_format_index(namespace.flbas)
        cdw10 = namespace.flbas & 31 | (namespace.dps & 15) << 5 | index >> 4 << 12
        self._submit_command(_Opcode.FORMAT, f"restore the format of namespace {namespace.nsid}", namespace.nsid, cdw10)

    # Block devices.

    def rescan_namespaces(self) -> None:
        self.machine.run("nvme", "ns-rescan", self._node)

    def _list_disks(self) -> dict[int, str]:
        names = filter(re.compile(r"nvme\d+(c\d+)?n\d+").fullmatch, self.machine.names(self._directory))
        disks = {number(self.machine, f"{self._directory}/{name}/nsid") or 0: head_of(name) for name in names}
        return {nsid: name for nsid, name in disks.items() if self.machine.exists(f"/dev/{name}")}

    def wait_for_scan(self) -> bool:
        """Return whether the kernel has a disk for exactly the attached namespaces, waiting for its scan to end."""
        nsids = set(self.list_attached_ids())
        return wait(self.machine, lambda: self._list_disks().keys() == nsids, _SCAN_TIMEOUT_SECONDS)

    def disks(self) -> dict[int, str]:
        """By namespace, its block device. The number in a disk's name is not that of its controller."""
        if not self.wait_for_scan():
            raise Fault(f"The kernel made no disk for some namespace of {self.address}. Its log says why.")
        return self._list_disks()

    def get_disk_size(self, disk: str) -> int:
        """Return the size in bytes as the kernel knows it, which is 0 for a format that it cannot use."""
        return (number(self.machine, f"{BLOCK_DEVICES}/{disk}/size") or 0) * 512

    def wait_for_disks(self) -> dict[Namespace, str]:
        """Return the disk of each attached namespace, once each disk covers the whole of its namespace."""
        names = self.disks()
        disks = {namespace: names[namespace.nsid] for namespace in self.read_namespaces()}

        def find_mismatch() -> str | None:
            return next((disk for ns, disk in disks.items() if self.get_disk_size(disk) != ns.size_bytes), None)

        if not wait(self.machine, lambda: not find_mismatch(), _SCAN_TIMEOUT_SECONDS):
            raise Fault(
                f"/dev/{find_mismatch()} has a format that the kernel cannot use. Change it with `nvme format`."
            )
        return disks

    # Erasing.

    def format_securely(self, namespace: Namespace, disk: str) -> None:
        settings = {
            "ses": 2 if self.identity.has_crypto_format else 1,  # drives accept a crypto erase that they cannot do
            "lbaf": structures.get_format_index(namespace.flbas),
            "ms": namespace.flbas >> 4 & 1,
            "pi": namespace.dps & 7,
            "pil": namespace.dps >> 3 & 1,
        }
        options = [*(f"--{name}={value}" for name, value in settings.items()), self._timeout_option, "--force"]
        self.machine.run("nvme", "format", f"/dev/{disk}", *options, timeout=self.timeout + 60)

    def start_sanitize(self, action: int) -> None:
        passes = ["--owpass=1"] if action == 3 else []  # the default for an overwrite is sixteen
        self.machine.run("nvme", "sanitize", self._node, f"--sanact={action}", *passes)

    def read_sanitize_status(self) -> structures.SanitizeStatus:
        return structures.decode_sanitize_status(self._read_log(_Log.SANITIZE_STATUS))

    def wait_for_sanitize(self) -> int:
        """Return the status of the last sanitize operation, once it has ended."""

        def has_ended() -> bool:
            status = self.read_sanitize_status()
            if status.is_verifying_media:  # a tenant can request this state, which lasts until the host ends it
                self._submit_command(_Opcode.SANITIZE, "exit media verification", 0, 5)
            return status.status != SANITIZE_RUNNING

        if not wait(self.machine, has_ended, self.timeout):
            raise Fault(f"{self.address} was still sanitizing after {self.timeout:g} s. Raise `clean_timeout`.")
        return self.read_sanitize_status().status

    # Virtual functions.

    def list_secondary_controllers(self) -> list[structures.SecondaryController]:
        def read_page(first_id: int) -> list[structures.SecondaryController]:
            page = self._run_identify(_Cns.SECONDARY_CONTROLLERS, controller_id=first_id)
            return structures.decode_secondary_controllers(page)

        controllers = page = read_page(0)
        while len(page) == structures.MAX_SECONDARY_CONTROLLERS:
            page = read_page(page[-1].controller_id + 1)
            controllers = controllers + page
        return controllers

    def get_secondary_controller(self, vf_index: int) -> structures.SecondaryController:
        for controller in self.list_secondary_controllers():
            if controller.vf_number == vf_index + 1:
                return controller
        raise Fault(f"{self.address} lists no controller for its VF {vf_index}.")

    def assign_resources(self, controller_id: int, vf_count: int) -> None:
        """Give an offline secondary controller one of `vf_count` equal shares of the queues and interrupts."""
        page = self._run_identify(_Cns.PRIMARY_CAPABILITIES, controller_id=self.identity.controller_id)
        for resource in structures.decode_flexible_resources(page):
            share = min(resource.max_per_controller, resource.assignable_count // vf_count)
            self._manage_secondary(controller_id, f"--rt={resource.resource_type}", f"--nr={share}", "--act=8")

    def set_online(self, controller_id: int) -> None:
        self._manage_secondary(controller_id, "--act=9")

    def _manage_secondary(self, controller_id: int, *options: str) -> None:
        self.machine.run("nvme", "virt-mgmt", self._node, f"--cntlid={controller_id}", *options)
