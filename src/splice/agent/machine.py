"""The one way in which the agent reaches a machine, so that drivers run alike on Linux, a capture or the simulator."""

import contextlib
import errno
import fcntl
import mmap
import os
import re
import struct
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import pynvml

from splice.agent import namespaces, open_files
from splice.agent.blocking import DEFAULT_TIMEOUT, BlockingCalls, get_write_timeout
from splice.model.errors import SpliceError

BLOCK = 4096
ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_MDEV_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# Reading these takes the device's lock, which a blocked unbind holds.
_LOCKED_ATTRIBUTES = ("/driver_override", "/sriov_numvfs")
_ABSENT_ERRORS = (errno.ENOENT, errno.ENOTDIR, errno.ENODEV, errno.ESRCH)  # the last two while an object is removed
_KILL_TIMEOUT = 5
_EXHAUSTION_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class Fault(SpliceError):
    """The hardware, the kernel or a tool did not do what was asked."""


class Deferred(SpliceError):
    """The task has not failed. It continues after the agent's next scan and report."""


class Machine(Protocol):
    """Paths are absolute. Reading something that is absent gives nothing; any other failure raises `OSError`."""

    def read(self, path: str, offset: int = 0, size: int = 4096) -> bytes:
        """Part of an optional attribute, or nothing if it cannot be read. A safety check uses `document` instead."""

    def names(self, path: str) -> list[str]: ...
    def link(self, path: str) -> str: ...
    def exists(self, path: str) -> bool: ...
    def pause(self, seconds: float) -> None: ...

    def write(self, path: str, value: str, timeout: float | None = None) -> None:
        """Raises `TimeoutError` after `timeout` seconds, by default those of `get_write_timeout`."""

    def find_blocked_call(self, device: str) -> str | None:
        """The error of a call that timed out and is still blocked, by PCI address, mdev UUID or mdev parent."""

    def document(self, path: str) -> bytes:
        """A whole file, or nothing if it is absent. Raises if it is there and cannot be read."""

    def run(self, *command: str, timeout: float = 60, env: Mapping[str, str] | None = None) -> bytes:
        """A command's output. Raises `Fault` unless it succeeds."""

    def opened(self) -> Mapping[str, Sequence[str]]:
        """By device number or socket, the other processes that have it open. Raises if a process may be hidden."""

    def get_device_number(self, path: str) -> str:
        """What the kernel knows a device node as, such as "block/259:1". Empty if `path` is no such node."""

    def list_foreign_interfaces(self) -> list[namespaces.ForeignInterface]:
        """The interfaces in other network namespaces that depend on a device of this one."""

    def is_capture(self) -> bool:
        """Whether this is a copy of /sys, which has no processes, addresses or services to check."""

    def claimed(self, disk: str) -> bool:
        """Whether the kernel has given a block device to a file system, a volume or the like."""

    def read_block(self, disk: str, number: int, count: int = 1) -> bytes:
        """`count` blocks of `BLOCK` bytes from the medium, never from a cache. Short at the end of the disk."""

    def write_block(self, disk: str, number: int, data: bytes) -> None: ...

    def reset_bus(self, groups: Sequence[int], address: str) -> None:
        """Reset every function on the bus of `address`. All must be in the IOMMU `groups`, whose first is its own."""

    def control(self, node: str, request: int, value: int) -> None:
        """An ioctl whose argument points to an int."""

    def nvml(self) -> Any:
        """The functions of nvidia-ml-py."""


def text(machine: Machine, path: str) -> str:
    return machine.read(path).decode(errors="replace").strip()


def read_attribute(machine: Machine, path: str) -> str:
    """Like `text`, but raises `OSError` if the attribute exists and cannot be read."""
    return machine.document(path).decode(errors="replace").strip()


def number(machine: Machine, path: str) -> int | None:
    value = text(machine, path)
    return int(value) if value.isdecimal() else None


def target(machine: Machine, path: str) -> str:
    """The last name in a link's target."""
    return machine.link(path).rpartition("/")[2]


def boot_id(machine: Machine) -> str:
    return text(machine, "/proc/sys/kernel/random/boot_id")


def wait(machine: Machine, condition: Callable[[], object], seconds: float) -> bool:
    """Whether `condition` came true in about this time."""
    delay = 0.02
    while not (met := bool(condition())) and seconds > 0:
        machine.pause(delay)
        seconds, delay = seconds - delay, min(delay * 1.5, 5)
    return met


def describe_error(error: Fault | OSError) -> str:
    """A sentence about a read or a check that failed, with the next step."""
    if not isinstance(error, OSError):
        return str(error)
    if not error.filename:
        return f"{(error.strerror or str(error)).rstrip('.')}."
    advice = " Run as root." if isinstance(error, PermissionError) else ""
    return f"Cannot read {error.filename}: {error.strerror}.{advice}"


def identify_devices(path: str, value: str = "") -> set[str]:
    """The devices that writing `value` to the sysfs attribute `path` locks. `path` has its links resolved."""
    if ADDRESS.fullmatch(value):  # bind, unbind or drivers_probe
        return {value}
    if mdev := re.search(rf"([^/]+)/(?:({_MDEV_UUID.pattern})/|mdev_supported_types/)", path):
        return {mdev[1], mdev[2] or value}
    return set(ADDRESS.findall(path)[-1:])


def _direct(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_DIRECT | os.O_SYNC)


class Linux:
    """This machine, or with `sysfs` a captured /sys and nothing else."""

    def __init__(self, sysfs: Path | None = None) -> None:
        self._sysfs, self._calls = sysfs, BlockingCalls()

    def _at(self, path: str) -> str:
        if self._sysfs is None:
            return path
        return f"{self._sysfs}{path[4:]}" if path.startswith("/sys/") else ""

    def read(self, path: str, offset: int = 0, size: int = 4096) -> bytes:
        if path.endswith(_LOCKED_ATTRIBUTES):
            read = partial(self._read, path, offset, size)
            return self._calls.run_call(read, f"Reading {path}", identify_devices(path), DEFAULT_TIMEOUT)
        return self._read(path, offset, size)

    def _read(self, path: str, offset: int, size: int) -> bytes:
        try:
            descriptor = os.open(self._at(path), os.O_RDONLY | os.O_NONBLOCK)
            try:
                return os.pread(descriptor, size, offset)
            finally:
                os.close(descriptor)
        except OSError as error:
            if error.errno in _EXHAUSTION_ERRORS:  # these say nothing about the attribute
                raise
            return b""

    def document(self, path: str) -> bytes:
        try:
            with open(self._at(path), "rb", 0) as file:  # noqa: PTH123 (Path("") would be the working folder)
                return file.read()
        except OSError as error:
            if error.errno not in _ABSENT_ERRORS:
                raise OSError(error.errno, error.strerror, path) from None
            return b""

    def names(self, path: str) -> list[str]:
        try:
            return sorted(os.listdir(self._at(path)))  # noqa: PTH208
        except OSError as error:
            if error.errno not in _ABSENT_ERRORS:
                raise
            return []

    def link(self, path: str) -> str:
        try:
            return os.readlink(self._at(path))  # noqa: PTH115
        except OSError as error:
            if error.errno not in (*_ABSENT_ERRORS, errno.EINVAL):  # EINVAL: it is not a link
                raise
            return ""

    def exists(self, path: str) -> bool:
        try:
            os.lstat(self._at(path))
        except OSError as error:
            if error.errno not in _ABSENT_ERRORS:
                raise
            return False
        return True

    def is_capture(self) -> bool:
        return self._sysfs is not None

    def write(self, path: str, value: str, timeout: float | None = None) -> None:
        devices, description = identify_devices(os.path.realpath(path), value), f"Writing {value!r} to {path}"
        self._calls.run_call(
            partial(self._write, path, value), description, devices, timeout or get_write_timeout(path)
        )

    def find_blocked_call(self, device: str) -> str | None:
        return self._calls.find_blocked(device)

    def _write(self, path: str, value: str) -> None:
        descriptor = os.open(path, os.O_WRONLY)
        try:
            os.write(descriptor, f"{value}\n".encode())
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None
        finally:
            os.close(descriptor)

    def pause(self, seconds: float) -> None:
        time.sleep(seconds)

    def run(self, *command: str, timeout: float = 60, env: Mapping[str, str] | None = None) -> bytes:
        pipe, environment = subprocess.PIPE, {**os.environ, **(env or {})}
        try:
            child = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, env=environment, process_group=0
            )
        except OSError as error:
            package = "iproute2" if command[0] == "ip" else "it"
            raise Fault(f"Cannot run {command[0]}: {error.strerror}. Install {package} on this host.") from None
        try:
            output, complaint = child.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, 9)  # its children too, which could otherwise go on writing to the device
            # SIGKILL does not interrupt a sysfs write. The pipes close when the last of those processes has exited.
            devices = set(ADDRESS.findall(line := " ".join(command)))
            with contextlib.suppress(TimeoutError):
                self._calls.run_call(child.communicate, f"`{line}`", devices, _KILL_TIMEOUT)
            raise Fault(f"`{line}` did not finish in {timeout:g} s.") from None
        if child.returncode:
            said = (complaint or output).decode(errors="replace").strip()[-400:]
            raise Fault(f"`{' '.join(command)}` failed with status {child.returncode}. {said}".strip())
        return output

    def opened(self) -> Mapping[str, Sequence[str]]:
        return {} if self.is_capture() else open_files.scan_open_files()

    def get_device_number(self, path: str) -> str:
        return open_files.get_device_number(self._at(path))

    def list_foreign_interfaces(self) -> list[namespaces.ForeignInterface]:
        return [] if self.is_capture() else namespaces.list_foreign_interfaces()

    def nvml(self) -> Any:
        return pynvml

    def control(self, node: str, request: int, value: int) -> None:
        def send_request() -> None:
            with Path(self._at(node)).open("r+b", 0) as device:
                fcntl.ioctl(device, request, struct.pack("i", value))

        numbers = Path(self._at(node)).stat().st_rdev
        devices = identify_devices(os.path.realpath(f"/sys/dev/char/{os.major(numbers)}:{os.minor(numbers)}"))
        self._calls.run_call(send_request, f"The ioctl {request:#x} on {node}", devices, DEFAULT_TIMEOUT)

    def claimed(self, disk: str) -> bool:
        try:
            os.close(os.open(self._at(disk), os.O_RDONLY | os.O_EXCL | os.O_NONBLOCK))
        except OSError as error:
            if error.errno == errno.EBUSY:
                return True
            if error.errno not in (errno.ENXIO, errno.ENOMEDIUM) and not self.is_capture():  # those have no medium
                raise Fault(f"Cannot open {disk}: {error.strerror}. Run as root, with the host's /dev.") from None
        return False

    def read_block(self, disk: str, number: int, count: int = 1) -> bytes:
        with open(disk, "rb", 0, opener=_direct) as file, mmap.mmap(-1, count * BLOCK) as aligned:
            return aligned[: os.preadv(file.fileno(), [aligned], number * BLOCK)]

    def write_block(self, disk: str, number: int, data: bytes) -> None:
        with open(disk, "r+b", 0, opener=_direct) as file, mmap.mmap(-1, BLOCK) as aligned:
            aligned.write(data)
            os.pwrite(file.fileno(), aligned, number * BLOCK)

    def reset_bus(self, groups: Sequence[int], address: str) -> None:
        reset, description = partial(self._reset_bus, groups, address), f"Resetting the bus of {address}"
        self._calls.run_call(reset, description, {address}, get_write_timeout("reset"))

    def _reset_bus(self, groups: Sequence[int], address: str) -> None:
        set_iommu, set_container, get_device, hot_reset = (0x3B64 + n for n in (2, 4, 6, 13))  # linux/vfio.h
        with contextlib.ExitStack() as stack:
            container, *members = (
                stack.enter_context(Path(f"/dev/vfio/{name}").open("r+b", 0)).fileno() for name in ("vfio", *groups)
            )
            for member in members:
                fcntl.ioctl(member, set_container, struct.pack("i", container))
            fcntl.ioctl(container, set_iommu, 3)  # VFIO_TYPE1v2_IOMMU
            device = fcntl.ioctl(members[0], get_device, bytearray(f"{address}\0".encode()))
            stack.callback(os.close, device)
            count = len(members)
            fcntl.ioctl(device, hot_reset, struct.pack(f"III{count}i", 12 + 4 * count, 0, count, *members))
