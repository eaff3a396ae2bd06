"""Whether a domain's disks are the same on another host."""

import posixpath
from collections.abc import Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

from splice.agent.libvirt import nvram
from splice.agent.machine import Fault, Machine

_SHARED_TYPES = ("nfs", "nfs4", "ceph", "fuse.ceph-fuse", "fuse.glusterfs", "gfs2", "ocfs2", "lustre", "gpfs", "cifs")
_FIX = "Put it on shared storage, or if it is, name its folder in `shared_storage` under [libvirt]."


class Mount(NamedTuple):
    path: str
    is_shared: bool
    source: str = ""  # the device or export, with the directory of it that is mounted; empty if only configured


def list_mounts(machine: Machine, shared_directories: Sequence[str]) -> list[Mount]:
    """Return the host's mounts, and then `shared_directories`. A later entry hides an earlier one at its path."""
    mounts = []
    for line in machine.document("/proc/self/mountinfo").decode(errors="replace").splitlines():
        if fields := [field.replace("\\040", " ") for field in line.split()]:
            filesystem_type, source = fields[fields.index("-") + 1 :][:2]
            mounts.append(Mount(fields[4], filesystem_type in _SHARED_TYPES, f"{source}/{fields[3]}"))
    return mounts + [Mount(posixpath.normpath(directory), True) for directory in shared_directories]


def find_mount(mounts: Sequence[Mount], path: str) -> Mount | None:
    parents = (mount for mount in reversed(mounts) if path.startswith(mount.path.rstrip("/") + "/"))
    return max(parents, key=lambda mount: len(mount.path), default=None)


def check_shared(machine: Machine, folders: Sequence[str], domain: Element, host: str) -> None:
    """Raises unless every disk is on the network, or is here on storage that hosts share."""
    if domain.find("devices/tpm") is not None:
        raise Fault("Its TPM has state on its host, which cannot move.")
    if nvram.has_implicit_path(domain):
        raise Fault(
            f"Its UEFI variables are in the file {domain.findtext('name')}_VARS.fd of libvirt's nvram directory, which "
            "its XML does not name. Stop it, copy that file to shared storage, and add <nvram>PATH</nvram> to <os>."
        )
    paths = nvram.list_paths(domain)
    for source in (*domain.iterfind("devices/disk//source"), *domain.iterfind("devices/filesystem/source")):
        if not source.get("protocol") and (set(source.attrib) - {"index", "startupPolicy"}):
            path = source.get("file") or source.get("dev") or source.get("dir")
            if not path:
                raise Fault(
                    f"Splice cannot tell whether the disk {' '.join(source.attrib.values())} is shared. Give its path."
                )
            paths.append(path)
    mounts = list_mounts(machine, folders)
    for path in map(posixpath.normpath, filter(None, paths)):
        if not ((mount := find_mount(mounts, path)) and mount.is_shared):
            raise Fault(f"On {host}, {path} is not on shared storage. {_FIX}")
        if not machine.exists(path):
            raise Fault(f"{host} does not have {path}. Mount the shared storage there.")
