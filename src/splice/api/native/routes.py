"""The route table and the form of errors."""

from collections.abc import Sequence
from typing import ClassVar

from msgspec.structs import replace

from splice.api.auth.policy import ADMIN, MANAGER, READER
from splice.api.auth.policy import REQUESTER as REQUESTER
from splice.api.native import (
    access,
    agents,
    asking,
    explaining,
    fleet,
    functions,
    guests,
    history,
    openapi,
    openstack,
    quotas,
)
from splice.api.native.signature import Signature
from splice.api.routing import Api, Call, Route
from splice.instances.actions import ACTIONS
from splice.model.errors import SpliceError

_AGENT = ("splice:agent", "role:host")
_HOST_READ, _HOST_UPDATE = ("splice:host:read", MANAGER), ("splice:host:update", ADMIN)
_DEVICE_READ, _DEVICE_UPDATE = ("splice:device:read", MANAGER), ("splice:device:update", ADMIN)
_FLAVOR_READ, _FLAVOR_UPDATE = ("splice:flavor:read", READER), ("splice:flavor:update", ADMIN)
_PORT_READ = ("splice:port:read", READER)
_INSTANCE_READ, _INSTANCE_UPDATE = ("splice:instance:read", READER), ("splice:instance:update", f"rule:{REQUESTER}")
_INSTANCE_CREATE = ("splice:instance:create", ADMIN)  # a domain's XML can name any file of its host
_TOKENS = ("splice:token:manage", ADMIN)


async def get_openapi(call: Call) -> bytes:
    """This document."""
    return openapi.document(NativeApi.routes)


class NativeApi(Api):
    routes: ClassVar[Sequence[Route]] = (
        Route("GET", "/openapi.json", get_openapi, None),
        Route("GET", "/profiles", asking.list_profiles, ("splice:profile:read", READER)),
        Route("POST", "/profiles", asking.create_profile, ("splice:profile:create", ADMIN), 201),
        Route("GET", "/profiles/{name}", asking.get_profile, ("splice:profile:read", READER)),
        Route("DELETE", "/profiles/{name}", asking.delete_profile, ("splice:profile:delete", ADMIN), 204),
        Route("GET", "/requests", asking.list_requests, ("splice:request:read", READER)),
        Route("POST", "/requests", asking.create_request, ("splice:request:create", f"rule:{REQUESTER}"), 201),
        Route("GET", "/requests/{uuid}", asking.get_request, ("splice:request:read", READER)),
        Route("DELETE", "/requests/{uuid}", asking.delete_request, ("splice:request:delete", f"rule:{REQUESTER}"), 204),
        Route("GET", "/hosts", fleet.list_hosts, _HOST_READ),
        Route("GET", "/hosts/{name}", fleet.get_host, _HOST_READ),
        Route("DELETE", "/hosts/{name}", fleet.retire_host, _HOST_UPDATE, 204),
        Route("POST", "/hosts/{name}/drain", fleet.drain_host, _HOST_UPDATE),
        Route("POST", "/hosts/{name}/resume", fleet.resume_host, _HOST_UPDATE),
        Route("POST", "/hosts/{name}/reset", fleet.reset_host, _HOST_UPDATE),
        Route("GET", "/devices", fleet.list_devices, _DEVICE_READ),
        Route("GET", "/devices/{name}", fleet.get_device, _DEVICE_READ),
        Route("DELETE", "/devices/{name}", fleet.forget_device, _DEVICE_UPDATE, 204),
        Route("POST", "/devices/{name}/disable", fleet.disable_device, _DEVICE_UPDATE),
        Route("POST", "/devices/{name}/enable", fleet.enable_device, _DEVICE_UPDATE),
        Route("POST", "/devices/{name}/clean", fleet.clean_device, _DEVICE_UPDATE),
        Route("GET", "/flavors", guests.list_flavors, _FLAVOR_READ),
        Route("POST", "/flavors", guests.create_flavor, _FLAVOR_UPDATE, 201),
        Route("GET", "/flavors/{name}", guests.get_flavor, _FLAVOR_READ),
        Route("DELETE", "/flavors/{name}", guests.delete_flavor, _FLAVOR_UPDATE, 204),
        Route("GET", "/ports", guests.list_ports, _PORT_READ),
        Route("POST", "/ports", guests.create_port, guests.PORT_UPDATE, 201),
        Route("GET", "/ports/{name}", guests.get_port, _PORT_READ),
        Route("DELETE", "/ports/{name}", guests.delete_port, guests.PORT_UPDATE, 204),
        Route("GET", "/instances", guests.list_instances, _INSTANCE_READ),
        Route("POST", "/instances", guests.create_instances, _INSTANCE_CREATE, 202, max_body=4 * 2**20),
        Route("GET", "/instances/{name}", guests.get_instance, _INSTANCE_READ),
        Route("DELETE", "/instances/{name}", guests.delete_instance, _INSTANCE_UPDATE, 202),
        *(
            Route("POST", "/instances/{name}/" + each, guests.act_on_instance, _INSTANCE_UPDATE, 202)
            for each in ACTIONS
        ),
        *functions.ROUTES,
        *explaining.ROUTES,
        *quotas.ROUTES,
        *history.ROUTES,
        Route("GET", "/tokens", access.list_tokens, _TOKENS),
        Route("POST", "/tokens", access.create_token, _TOKENS, 201),
        Route("DELETE", "/tokens/{name}", access.delete_token, _TOKENS, 204),
        *openstack.ROUTES,
        Route("POST", "/agent/enrol", agents.enrol, ("splice:host:enrol", f"role:enrol or {ADMIN}"), 204),
        Route("PUT", "/agent/report", agents.put_report, _AGENT, 204, max_body=8 * 2**20),
        Route("PUT", "/agent/guests", agents.put_guests, _AGENT, 204, max_body=32 * 2**20),
        Route("GET", "/agent/work", agents.get_work, _AGENT),
        Route("POST", "/agent/outcomes", agents.post_outcomes, _AGENT, 204, max_body=8 * 2**20),
    )

    def adapt(self, route: Route) -> Route:
        return replace(route, handler=Signature(route))

    def refuse(self, call: Call, error: SpliceError) -> object:
        return explaining.problem(call, error)


async def get_health(call: Call) -> object:
    """Every call first reads the database's counter, so an answer shows that the database works too."""
    return {"status": "ok"}


class HealthApi(NativeApi):
    routes = (Route("GET", "/", get_health, None),)
