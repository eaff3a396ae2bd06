"""Flavors, ports and instances."""

import time
from collections.abc import Callable, Mapping, Sequence
from types import NoneType
from typing import Any
from uuid import UUID

from splice import hosting
from splice.client.base import Base, part
from splice.client.paging import every
from splice.hosting import FlavorView, InstanceView, PortView, Progress
from splice.model.errors import NotFound, Unavailable


class Guests(Base):
    def create_flavor(
        self,
        name: str,
        vcpus: int,
        ram: int | str,
        disk: int | str = 0,
        properties: Mapping[str, str | int] | None = None,
        *,
        description: str | None = None,
        projects: Sequence[str] | None = None,
        disabled: bool = False,
    ) -> FlavorView:
        """`ram` is in MB and `disk` in GB, unless they have a unit as in "64G". With `projects` it is private."""
        allowed_projects = None if projects is None else tuple(projects)
        spec = hosting.FlavorSpec(
            name, vcpus, ram, disk, dict(properties or {}), description, allowed_projects, disabled
        )
        return self._call("POST", "/flavors", FlavorView, spec)

    def flavors(self) -> list[FlavorView]:
        return every(self._call, "/flavors", FlavorView)

    def flavor(self, name: str) -> FlavorView:
        return self._call("GET", f"/flavors/{part(name)}", FlavorView)

    def delete_flavor(self, name: str) -> None:
        self._call("DELETE", f"/flavors/{part(name)}", NoneType)

    def create_port(
        self,
        profile: str,
        name: str | None = None,
        mac: str | None = None,
        vlan: int | None = None,
        project: str | None = None,
    ) -> PortView:
        return self._call("POST", "/ports", PortView, hosting.PortSpec(profile, name, mac, vlan, project))

    def ports(self) -> list[PortView]:
        return every(self._call, "/ports", PortView)

    def port(self, name: str) -> PortView:
        return self._call("GET", f"/ports/{part(name)}", PortView)

    def delete_port(self, name: str) -> None:
        self._call("DELETE", f"/ports/{part(name)}", NoneType)

    def create_instances(
        self,
        name: str,
        flavor: str,
        xml: str | None = None,
        host: str | None = None,
        ports: Sequence[str] = (),
        count: int = 1,
        start: bool = False,
        project: str | None = None,
        uuid: UUID | None = None,
    ) -> list[InstanceView]:
        """Place all or none. Like every change of an instance, this returns while its host is still at work."""
        spec = hosting.InstanceSpec(name, flavor, xml, host, tuple(ports), count, start, project, uuid)
        return self._call("POST", "/instances", list[InstanceView], spec)

    def instances(self) -> list[InstanceView]:
        return every(self._call, "/instances", InstanceView)

    def instance(self, name: str) -> InstanceView:
        return self._call("GET", f"/instances/{part(name)}", InstanceView)

    def act(self, name: str, action: str, **change: Any) -> InstanceView:
        """Begin a start, stop, attach, detach, resize, move, confirm or revert, with the fields of `hosting.Change`."""
        return self._call("POST", f"/instances/{part(name)}/{part(action)}", InstanceView, hosting.Change(**change))

    def delete_instance(self, name: str) -> InstanceView:
        return self._call("DELETE", f"/instances/{part(name)}", InstanceView)

    def finish(
        self, instance: InstanceView, timeout: float = 600, show: Callable[[Progress], object] = lambda _: None
    ) -> InstanceView | None:
        """The instance once its operation has ended, or after `timeout` seconds. None once it is deleted.

        An operation outlasts a restart of the server, and so does this.
        """
        deadline, pause, shown = time.monotonic() + timeout, 0.005, None
        while instance.progress and time.monotonic() < deadline:
            if instance.progress != shown:
                show(shown := instance.progress)
            time.sleep(pause := min(pause * 1.3, 0.5))
            try:
                instance = self.instance(instance.uuid)
            except NotFound:
                return None
            except Unavailable:
                continue
        return None if instance.state == "deleted" else instance
