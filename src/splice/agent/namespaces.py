"""The network interfaces in other network namespaces that depend on this one's devices. sysfs does not show them."""

import errno
import os
import socket
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from splice.agent.open_files import INIT_PID, is_ignorable_denial, list_process_ids, require_all_processes_visible

# From linux/netlink.h, rtnetlink.h, if_link.h and net_namespace.h.
_HEADER, _ATTRIBUTE = struct.Struct("=IHHII"), struct.Struct("=HH")
_NLM_F_REQUEST, _NLM_F_ACK, _NLM_F_DUMP, _NLM_F_DUMP_INTR, _NLMSG_ERROR, _NLMSG_DONE = 1, 4, 0x300, 0x10, 2, 3
_RTM_GETLINK, _RTM_GETNSID, _IFINFOMSG_SIZE, _RTGENMSG_SIZE = 18, 90, 16, 4
_IFLA_IFNAME, _IFLA_LINK, _IFLA_LINK_NETNSID, _IFLA_PARENT_DEV_NAME = 3, 5, 37, 56
_IFLA_LINKINFO, _IFLA_INFO_KIND = 18, 1
_NETNSA_NSID, _NETNSA_FD = 1, 3
# These tunnels have a socket in the link namespace and no lower interface, so IFLA_LINK is their own ifindex.
_UDP_TUNNEL_KINDS = (b"vxlan\0", b"geneve\0", b"bareudp\0", b"gtp\0")
_DUMP_ATTEMPTS = 10


class ForeignInterface(NamedTuple):
    name: str
    namespace: str  # a path that refers to it
    lower_index: int | None  # the ifindex, in this namespace, of the interface under a macvlan, ipvlan or VLAN
    parent_device: str  # the PCI address, for a physical port that was moved there (Linux 5.16 and later)


def list_foreign_interfaces() -> list[ForeignInterface]:
    require_all_processes_visible()
    with Path("/proc/self/ns/net").open("rb") as own_namespace, ThreadPoolExecutor(1) as executor:
        # setns() moves only the calling thread, which ends with the executor.
        return executor.submit(lambda: list(_scan_namespaces(own_namespace.fileno()))).result()


def _scan_namespaces(own_descriptor: int) -> Iterator[ForeignInterface]:
    """A namespace is kept alive by a process, or by a mount such as those of `ip netns`."""
    paths = [f"/proc/{pid}/ns/net" for pid in list_process_ids()]
    for pid in ("self", INIT_PID):  # they differ if the agent has its own mount namespace
        mounts = map(str.split, Path(f"/proc/{pid}/mountinfo").read_text(errors="replace").splitlines())
        paths += [f"/proc/{pid}/root{fields[4]}" for fields in mounts if fields[3].startswith("net:[")]
    seen_inodes = {os.fstat(own_descriptor).st_ino}
    for path in paths:
        try:
            with Path(path).open("rb", 0) as namespace:
                if (inode := os.fstat(namespace.fileno()).st_ino) in seen_inodes:
                    continue
                seen_inodes.add(inode)
                try:
                    os.setns(namespace.fileno(), os.CLONE_NEWNET)
                except OSError as error:
                    if error.errno == errno.EINVAL:  # it has just been unmounted
                        continue
                    message = f"Cannot enter the network namespace {path}: {error.strerror}. Run with CAP_SYS_ADMIN"
                    raise OSError(error.errno, message) from None
        except FileNotFoundError, ProcessLookupError:  # the process has exited
            continue
        except PermissionError:
            if is_ignorable_denial(path.split("/")[2]):
                continue
            raise
        yield from _list_interfaces(path.removeprefix("/proc/self/root"), own_descriptor)


def _list_interfaces(namespace: str, own_descriptor: int) -> Iterator[ForeignInterface]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as netlink:
        # The dump comes first, because it assigns the id by which this namespace knows the agent's.
        links = _send_request(netlink, _RTM_GETLINK, _NLM_F_DUMP, bytes(_IFINFOMSG_SIZE))
        query = bytes(_RTGENMSG_SIZE) + struct.pack("=HHI", 8, _NETNSA_FD, own_descriptor)
        own_id = _parse_attributes(_send_request(netlink, _RTM_GETNSID, _NLM_F_ACK, query)[0][_RTGENMSG_SIZE:])[
            _NETNSA_NSID
        ]
    for link in (_parse_attributes(message[_IFINFOMSG_SIZE:]) for message in links):
        kind = _parse_attributes(link.get(_IFLA_LINKINFO, b"")).get(_IFLA_INFO_KIND)
        is_upper = _IFLA_LINK in link and link.get(_IFLA_LINK_NETNSID) == own_id and kind not in _UDP_TUNNEL_KINDS
        name, parent = (os.fsdecode(link.get(key, b"").rstrip(b"\0")) for key in (_IFLA_IFNAME, _IFLA_PARENT_DEV_NAME))
        if is_upper or parent:
            yield ForeignInterface(
                name, namespace, struct.unpack("=I", link[_IFLA_LINK])[0] if is_upper else None, parent
            )


def _send_request(netlink: socket.socket, message_type: int, flags: int, payload: bytes) -> list[bytes]:
    """The payloads of the replies. The kernel flags a dump during which the list changed, and it is then repeated."""
    for _ in range(_DUMP_ATTEMPTS):
        netlink.send(_HEADER.pack(_HEADER.size + len(payload), message_type, _NLM_F_REQUEST | flags, 0, 0) + payload)
        replies = list(_receive_replies(netlink))
        if not any(reply_flags & _NLM_F_DUMP_INTR for reply_flags, _ in replies):
            return [reply for _, reply in replies[:-1]]
    raise OSError(errno.EAGAIN, f"The network interfaces changed during each of {_DUMP_ATTEMPTS} listings")


def _receive_replies(netlink: socket.socket) -> Iterator[tuple[int, bytes]]:
    """Flags and payload of each message, up to and including the final status."""
    while True:
        data, offset = netlink.recv(1 << 16), 0
        while offset < len(data):
            size, reply_type, reply_flags, _, _ = _HEADER.unpack_from(data, offset)
            yield reply_flags, data[offset + _HEADER.size : offset + size]
            if reply_type in (_NLMSG_ERROR, _NLMSG_DONE):
                if code := -struct.unpack_from("=i", data, offset + _HEADER.size)[0]:
                    raise OSError(code, f"Cannot list another namespace's interfaces: {os.strerror(code)}")
                return
            offset += size + -size % 4


def _parse_attributes(data: bytes) -> dict[int, bytes]:
    attributes, offset = {}, 0
    while offset < len(data):
        size, key = _ATTRIBUTE.unpack_from(data, offset)
        attributes[key] = data[offset + _ATTRIBUTE.size : offset + size]
        offset += size + -size % 4
    return attributes
