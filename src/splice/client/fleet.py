"""Hosts and devices."""

from types import NoneType

from splice.client.base import Base, part
from splice.client.paging import every
from splice.protocol import DeviceView, HostView


class Fleet(Base):
    def hosts(self) -> list[HostView]:
        return every(self._call, "/hosts", HostView)

    def host(self, name: str) -> HostView:
        return self._call("GET", f"/hosts/{part(name)}", HostView)

    def drain_host(self, name: str) -> HostView:
        return self._call("POST", f"/hosts/{part(name)}/drain", HostView)

    def resume_host(self, name: str) -> HostView:
        return self._call("POST", f"/hosts/{part(name)}/resume", HostView)

    def reset_host(self, name: str) -> HostView:
        return self._call("POST", f"/hosts/{part(name)}/reset", HostView)

    def retire_host(self, name: str, force: bool = False) -> None:
        self._call("DELETE", f"/hosts/{part(name)}?force={force}", NoneType)

    def devices(self, host: str | None = None) -> list[DeviceView]:
        return every(self._call, f"/devices?host={part(host)}" if host else "/devices", DeviceView)

    def device(self, name: str) -> DeviceView:
        return self._call("GET", f"/devices/{part(name)}", DeviceView)

    def disable_device(self, name: str) -> DeviceView:
        return self._call("POST", f"/devices/{part(name)}/disable", DeviceView)

    def enable_device(self, name: str) -> DeviceView:
        return self._call("POST", f"/devices/{part(name)}/enable", DeviceView)

    def clean_device(self, name: str) -> DeviceView:
        return self._call("POST", f"/devices/{part(name)}/clean", DeviceView)

    def forget_device(self, name: str) -> None:
        self._call("DELETE", f"/devices/{part(name)}", NoneType)
