"""Identifies a domain's disks, NVRAM and MAC addresses, so that the server can tell which two domains share one."""

import posixpath
from collections.abc import Iterable, Iterator, Sequence
from xml.etree.ElementTree import Element

from msgspec.structs import replace

from splice.agent.libvirt.hypervisor import Hypervisor
from splice.agent.libvirt.storage import Mount, find_mount
from splice.agent.machine import Machine
from splice.domain_resources import VOLUME_PREFIX, is_global_block_device, list_resources, normalize_path
from splice.hosting import DomainResource

_MAX_SYMLINKS = 40  # as in Linux


def identify_resources(
    machine: Machine, hypervisor: Hypervisor, mounts: Sequence[Mount], domains: Iterable[Element]
) -> tuple[DomainResource, ...]:
    """Return the resources of `domains`, each under every name by which another domain may refer to it."""
    resources = dict.fromkeys(resource for domain in domains for resource in list_resources(domain))
    resources |= dict.fromkeys(filter(None, [_resolve_volume(hypervisor, resource) for resource in resources]))
    return tuple(dict.fromkeys(alias for resource in resources for alias in _list_aliases(machine, mounts, resource)))


def _resolve_volume(hypervisor: Hypervisor, resource: DomainResource) -> DomainResource | None:
    """Return a storage pool's volume under its path or network name, or None for any other resource."""
    if not resource.name.startswith(VOLUME_PREFIX):
        return None
    pool_name, _, volume_name = resource.name.removeprefix(VOLUME_PREFIX).partition("/")
    if (volume := hypervisor.find_volume(pool_name, volume_name)) is None:
        return None
    if volume.path.startswith("/"):
        return replace(resource, name=normalize_path(volume.path), is_global=is_global_block_device(volume.path))
    # An RBD volume's path is POOL/IMAGE, as in <source protocol='rbd' name=...>.
    return replace(resource, name=f"{volume.pool_type}:{volume.path}", is_global=True)


def _list_aliases(machine: Machine, mounts: Sequence[Mount], resource: DomainResource) -> Iterator[DomainResource]:
    if not resource.name.startswith("/"):
        yield resource
        return
    real_path = _resolve_symlinks(machine, resource.name)
    for path in (resource.name, real_path):
        mount = find_mount(mounts, path)
        is_global = bool(mount and mount.is_shared) or (resource.is_global and path == resource.name)
        yield replace(resource, name=path, is_global=is_global)
    # Two hosts may mount one export at different paths.
    mount = find_mount([mount for mount in mounts if mount.source], real_path)
    if mount and mount.is_shared and (":" in mount.source or mount.source.startswith("//")):
        name = posixpath.normpath(f"{mount.source}/{posixpath.relpath(real_path, mount.path)}")
        yield replace(resource, name=name, is_global=True)


def _resolve_symlinks(machine: Machine, path: str) -> str:
    """Return `path` without symbolic links, or unchanged if they form a loop."""
    resolved, pending, link_count = "/", path.split("/"), 0
    while pending:
        candidate = normalize_path(posixpath.join(resolved, pending.pop(0)))
        if not (target := machine.link(candidate)):
            resolved = candidate
        elif (link_count := link_count + 1) > _MAX_SYMLINKS:
            return path
        else:
            resolved, pending = "/" if target.startswith("/") else resolved, target.split("/") + pending
    return resolved
