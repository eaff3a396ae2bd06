"""Profiles and requests."""

import time
from collections.abc import Mapping, Sequence
from types import NoneType
from uuid import UUID

from splice import protocol
from splice.client.base import Base, part
from splice.client.paging import every
from splice.protocol import ProfileView, RequestView


class Requests(Base):
    def create_profile(
        self, name: str, groups: Sequence[Mapping[str, str | int]], description: str | None = None
    ) -> ProfileView:
        spec = protocol.ProfileSpec(name, [dict(group) for group in groups], description)
        return self._call("POST", "/profiles", ProfileView, spec)

    def profiles(self) -> list[ProfileView]:
        return every(self._call, "/profiles", ProfileView)

    def profile(self, name: str) -> ProfileView:
        return self._call("GET", f"/profiles/{part(name)}", ProfileView)

    def delete_profile(self, name: str) -> None:
        self._call("DELETE", f"/profiles/{part(name)}", NoneType)

    def create_request(self, profile: str, host: str | None = None, uuid: UUID | None = None) -> RequestView:
        """Choose, claim and bind. Give a `uuid` to be able to ask again safely after a lost answer."""
        return self._call("POST", "/requests", RequestView, protocol.RequestSpec(profile, host, uuid))

    def wait(self, request: RequestView, timeout: float = 300) -> RequestView:
        """The request once its host has prepared it or failed to, or as it stands after `timeout` seconds."""
        deadline, pause = time.monotonic() + timeout, 0.01
        while request.state == "preparing" and time.monotonic() < deadline:
            time.sleep(pause := min(pause * 1.5, 1))
            request = self.request(request.uuid)
        return request

    def requests(self) -> list[RequestView]:
        return every(self._call, "/requests", RequestView)

    def request(self, uuid: str) -> RequestView:
        return self._call("GET", f"/requests/{part(uuid)}", RequestView)

    def delete_request(self, uuid: str) -> None:
        self._call("DELETE", f"/requests/{part(uuid)}", NoneType)
