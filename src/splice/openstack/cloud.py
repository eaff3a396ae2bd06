"""The services of the cloud that this server lives in, and what Nova and Neutron say of guests."""

import asyncio
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import msgspec
from msgspec import UNSET, Struct, UnsetType, field

from splice.model.errors import Invalid, Unavailable
from splice.openstack import not_found, settings
from splice.openstack.service import Service, log_in


class Server(Struct):
    """A field is unset if policy hides it, or if the server's cell is down."""

    id: str
    status: str
    tenant_id: str | None = None
    flavor: dict[str, Any] = {}
    task: str | UnsetType | None = field(default=UNSET, name="OS-EXT-STS:task_state")
    node: str | UnsetType | None = field(default=UNSET, name="OS-EXT-SRV-ATTR:hypervisor_hostname")

    @property
    def settled(self) -> bool:
        """Whether Nova is doing nothing to it, and has told us all that we judge by."""
        known = self.node is not UNSET and "extra_specs" in self.flavor
        return known and self.task is None and self.status not in ("BUILD", "UNKNOWN")

    @property
    def profile(self) -> str | None:
        return self.flavor.get("extra_specs", {}).get("accel:device_profile")  # type: ignore[no-any-return]


class Port(Struct):
    id: str
    device_id: str
    binding: dict[str, Any] = field(name="binding:profile")  # required, so that hiding it is an error and not an answer


class Cloud:
    def __init__(
        self, keystone: settings.Keystone, nova: settings.Nova, neutron: settings.Endpoint, placement: str | None
    ) -> None:
        if keystone.cafile and not Path(keystone.cafile).is_file():
            raise Invalid(f"keystone.cafile: there is no file {keystone.cafile}.")
        kind = "v3applicationcredential" if keystone.application_credential_id else "password"
        given = msgspec.structs.asdict(keystone)
        if keystone.application_credential_id:  # it carries its own user and project
            given = {name: value for name, value in given.items() if name.startswith(("auth_url", "application_"))}
        session = log_in(kind, given, verify=keystone.cafile or True, timeout=keystone.timeout)
        interfaces = [keystone.interface] if isinstance(keystone.interface, str) else list(keystone.interface)
        where: dict[str, Any] = {"interface": interfaces, "region_name": keystone.region_name}
        self.keystone = Service(session, "Keystone", "identity", min_version="3", **where)
        self.nova = Service(session, "Nova", "compute", "2.82", endpoint_override=nova.endpoint_override, **where)
        self.neutron = Service(session, "Neutron", "network", endpoint_override=neutron.endpoint_override, **where)
        self.glance = Service(session, "Glance", "image", min_version="2", max_version="2.latest", **where)
        self.placement = Service(session, "Placement", "placement", "1.28", endpoint_override=placement, **where)

    async def check_sight(self) -> None:
        """Raise unless silence means absence. To anyone but an admin, another project's server is a 404."""
        body = await self.nova.call("GET", "/servers?all_tenants=1&limit=1")
        _parse_field(self.nova, body, "servers", list[Any])
        if "admin" not in (await asyncio.to_thread(self.nova.login)).role_names:
            raise Unavailable("Splice cannot tell which servers exist. Give its Keystone user the admin role.")

    async def server(self, uuid: str) -> Server | None:
        """None proves nothing until `check_sight` has passed."""
        body = await not_found.get_server(self.nova, uuid)
        return None if body is None else _parse_field(self.nova, body, "server", Server)

    async def servers(self) -> list[Server]:
        return msgspec.convert(await pages(self.nova, "/servers/detail", "servers", all_tenants=1), list[Server])

    async def accelerator_ports(self, **filters: str) -> list[Port]:
        found = await pages(self.neutron, "/v2.0/ports", "ports", fields=Port.__struct_encode_fields__, **filters)
        try:
            return [port for port in msgspec.convert(found, list[Port]) if port.binding.get("arq_uuid")]
        except msgspec.ValidationError:
            raise Unavailable("Neutron hides binding:profile from Splice. Give its user the admin role.") from None

    async def sriov_interfaces(self) -> set[tuple[str, str]]:
        """The host and name of each interface that Neutron makes a provider for."""
        agents = await pages(self.neutron, "/v2.0/agents", "agents", agent_type="NIC Switch agent")
        key = "resource_provider_bandwidths"
        return {(each["host"], name) for each in agents for name in each["configurations"].get(key, ())}


def _parse_field[T](service: Service, body: Any, key: str, expected_type: type[T]) -> T:
    """Return `body[key]`. A 2xx response without it, such as a proxy's empty page, is an error and not an absence."""
    try:
        return msgspec.convert(body[key], expected_type)
    except KeyError, TypeError, msgspec.ValidationError:
        raise Unavailable(
            f"{service.name}'s response has no valid {key!r} field. Check its endpoint and any proxy in front of it."
        ) from None


async def pages(service: Service, path: str, what: str, **query: object) -> list[Any]:
    found: list[Any] = []
    while True:
        page = await service.call("GET", f"{path}?{urlencode(query, doseq=True)}")
        found += _parse_field(service, page, what, list[Any])
        if not page[what] or not (
            "next" in page or any(each["rel"] == "next" for each in page.get(f"{what}_links", ()))
        ):
            return found
        query["marker"] = found[-1]["id"]
