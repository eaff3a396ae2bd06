"""Which processes of this host have a device or a socket open."""

import contextlib
import ctypes
import errno
import os
import re
import stat
import struct
from collections import defaultdict
from pathlib import Path

# The inode numbers of the initial namespaces are constants of the kernel (include/linux/proc_ns.h).
_HOST_NAMESPACES = frozendict({"pid": "pid:[4026531836]", "user": "user:[4026531837]"})
_CAP_DAC_OVERRIDE, _CAP_SYS_PTRACE = 1 << 1, 1 << 19
_AT_FDCWD, _AT_STATX_DONT_SYNC, _STATX_TYPE = -100, 0x4000, 1
_STATX = struct.Struct("=28xH98xII120x")  # stx_mode, stx_rdev_major and stx_rdev_minor
_StatxBuffer = ctypes.c_char * _STATX.size
_NODE_TYPES = frozendict({stat.S_IFCHR: "char", stat.S_IFBLK: "block"})
_BAR_FILE = re.compile(r"/([0-9a-f]{4,}:[0-9a-f:.]{7})/resource\d(?:_wc)?$")
# Some platforms shield init even from root. It runs no workload, so it is the one process that may be unreadable.
INIT_PID = "1"
_libc = ctypes.CDLL(None, use_errno=True)


def get_device_number(path: str, directory: int = _AT_FDCWD) -> str:
    """Such as "char/226:128", as under /sys/dev. Empty if `path` is absent or is not a device node."""
    buffer = _StatxBuffer()
    # A plain stat() would block on a file whose NFS server is down.
    if _libc.statx(directory, os.fsencode(path), _AT_STATX_DONT_SYNC, _STATX_TYPE, buffer):
        if (code := ctypes.get_errno()) in (errno.EACCES, errno.EPERM, errno.ENOMEM, errno.ENOSYS):
            raise OSError(code, os.strerror(code), path)
        return ""
    mode, major, minor = _STATX.unpack(buffer)
    return f"{node_type}/{major}:{minor}" if (node_type := _NODE_TYPES.get(stat.S_IFMT(mode))) else ""


def is_device_path(path: str) -> bool:
    """Whether a file that root may not examine could be a device node. FUSE and root-squashed NFS deny others too."""
    return path.startswith("/dev/")


def require_all_processes_visible() -> None:
    """Raises `PermissionError` if /proc may hide a process or its files. CAP_SYS_PTRACE also overrides `hidepid`."""
    for name, expected in _HOST_NAMESPACES.items():
        if str(Path("/proc/self/ns", name).readlink()) != expected:
            label = "PID" if name == "pid" else name
            raise PermissionError(
                errno.EPERM,
                f"A private {label} namespace hides the host's processes. Run as root in the host's namespace",
            )
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    if ~int(status["CapEff"], 16) & (_CAP_DAC_OVERRIDE | _CAP_SYS_PTRACE):
        raise PermissionError(
            errno.EPERM, "Other processes' files are hidden. Run as root, with CAP_SYS_PTRACE and CAP_DAC_OVERRIDE"
        )


def list_process_ids() -> list[str]:
    return [name for name in os.listdir("/proc") if name.isdecimal()]  # noqa: PTH208 (names are all that is needed)


def is_ignorable_denial(pid: str) -> bool:
    """Whether EACCES under /proc/`pid` hides nothing. Linux also returns it for a process that has just exited."""
    return pid == INIT_PID or not Path("/proc", pid).exists()


def scan_open_files() -> dict[str, list[str]]:
    """The other processes that have a file open, as "process PID (NAME)".

    The keys are device numbers, "socket:[INODE]", and "bar/ADDRESS" for the sysfs files that map a function's BARs.
    """
    require_all_processes_visible()
    processes: dict[str, list[str]] = defaultdict(list)
    for pid in list_process_ids():
        try:
            if int(pid) != os.getpid() and (files := _list_process_files(pid)):
                name = Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
                for file in files:
                    processes[file].append(f"process {pid} ({name})")
        except FileNotFoundError, ProcessLookupError:  # it has exited
            continue
        except PermissionError as error:
            if not is_ignorable_denial(pid):
                message = (
                    f"The open files of process {pid} are hidden from root. "
                    "Let the agent read them in the host's security policy (SELinux, AppArmor), or stop that process"
                )
                raise PermissionError(error.errno, message) from None
    return dict(processes)


def _list_process_files(pid: str) -> set[str]:
    """Once the main thread has exited, only the other threads show the descriptor table."""
    if (files := _list_thread_files(pid)) is not None:
        return files
    for thread_id in set(os.listdir(f"/proc/{pid}/task")) - {pid}:  # noqa: PTH208
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if files := _list_thread_files(thread_id):
                return files
    return set()


def _list_thread_files(thread_id: str) -> set[str] | None:
    """None if the thread has no descriptors. They are resolved relative to their directory, which is faster."""
    directory = os.open(f"/proc/{thread_id}/fd", os.O_RDONLY | os.O_DIRECTORY)
    try:
        names = os.listdir(directory)  # noqa: PTH208
        return {_identify_file(directory, name) for name in names} - {""} if names else None
    except PermissionError:
        if is_ignorable_denial(thread_id):
            return None
        raise
    finally:
        os.close(directory)


def _identify_file(directory: int, name: str) -> str:
    """The key in `scan_open_files` of the descriptor `name`. Empty for any other kind of file."""
    try:
        link = os.readlink(name, dir_fd=directory)
    except FileNotFoundError:  # it has been closed
        return ""
    if not link.startswith("/"):
        return link if link.startswith("socket:") else ""
    if "/resource" in link and (match := _BAR_FILE.search(link)):
        return f"bar/{match[1]}"
    try:
        return get_device_number(name, directory)  # a container may have the node at any path
    except PermissionError:
        if is_device_path(link):
            raise
        return ""
