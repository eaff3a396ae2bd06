"""Where libvirt and Nova keep their files on this host, also when they run in containers."""

import re
from collections.abc import Iterator
from functools import cached_property

from splice.agent.config import Config
from splice.agent.machine import Fault, Machine, text

_LIBVIRT_DIRECTORIES = ("/etc/libvirt/qemu", "/run/libvirt/qemu")
_KOLLA_LIBVIRT_DIRECTORIES = (
    "/var/lib/docker/volumes/nova_libvirt_qemu/_data",
    "/var/lib/containers/storage/volumes/nova_libvirt_qemu/_data",
)
_NOVA_DIRECTORIES = ("/etc/nova", "/etc/nova/nova.conf.d", "/etc/nova/nova-compute.conf.d")
_KOLLA_NOVA_DIRECTORIES = ("/etc/kolla/nova-compute",)


class ServicePaths:
    """The configured paths, or else the standard ones, Kolla's, and those that the running services see."""

    def __init__(self, machine: Machine, config: Config) -> None:
        self._machine, self._config = machine, config

    @cached_property
    def libvirt_directories(self) -> list[str]:
        if self._config.libvirt_folders is not None:
            return self._require_any("libvirt_folders", list(self._config.libvirt_folders))
        roots = self._list_container_roots("libvirtd", "virtqemud")
        directories = [f"{root}{directory}" for root in ("", *roots) for directory in _LIBVIRT_DIRECTORIES]
        return [*directories, *_KOLLA_LIBVIRT_DIRECTORIES]

    @cached_property
    def nova_paths(self) -> list[str]:
        """Files, and directories of *.conf files."""
        if self._config.nova_config is not None:
            return self._require_any("nova_config", list(self._config.nova_config))
        paths = [*_NOVA_DIRECTORIES, *_KOLLA_NOVA_DIRECTORIES]
        for process in self._list_processes("nova-compute"):
            command = self._machine.read(f"{process}/cmdline", size=1 << 16).decode(errors="replace")
            for path in re.findall("\0--config-(?:file|dir)[=\0]([^\0]+)", command) or _NOVA_DIRECTORIES:
                paths.append(f"{process}/root{path}" if path.startswith("/") else f"{process}/cwd/{path}")
        return paths

    def _require_any(self, key: str, paths: list[str]) -> list[str]:
        if paths and not any(map(self._machine.exists, paths)):
            raise Fault(f"`{key}` names {', '.join(paths)}, which cannot be found. Correct or remove `{key}`.")
        return paths

    def _list_container_roots(self, *names: str) -> Iterator[str]:
        own_namespace = self._machine.link("/proc/self/ns/mnt")
        for process in self._list_processes(*names):
            if self._machine.link(f"{process}/ns/mnt") != own_namespace:
                yield f"{process}/root"

    def _list_processes(self, *names: str) -> list[str]:
        return [process for process, name in self._process_names.items() if name in names]

    @cached_property
    def _process_names(self) -> dict[str, str]:
        processes = (f"/proc/{pid}" for pid in self._machine.names("/proc") if pid.isdecimal())
        return {process: text(self._machine, f"{process}/comm") for process in processes}
