"""Distinguishes a service's own 404 for a resource from the 404 of a proxy, a wrong endpoint or an unknown route.

Nova and Placement each have a JSON error format, and their message for a missing resource contains its UUID.
"""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct, field

from splice.openstack.service import Refused, Service


class _NovaFault(Struct):
    message: str


class _NovaNotFound(Struct):
    fault: _NovaFault = field(name="itemNotFound")


class _PlacementError(Struct):
    detail: str


class _PlacementErrors(Struct):
    errors: tuple[_PlacementError]


async def get_server(nova: Service, uuid: str) -> Any:
    """Return the response body for the server `uuid`, or None if Nova itself reports that it does not exist."""
    return await _call_if_exists(nova, "GET", f"/servers/{uuid}", uuid, _parse_nova_message)


async def call_provider(placement: Service, method: str, uuid: str, subpath: str = "") -> Any:
    """Return the response body, or None if Placement itself reports that the provider `uuid` does not exist."""
    path = f"/resource_providers/{uuid}{subpath}"
    return await _call_if_exists(placement, method, path, uuid, _parse_placement_message)


def _parse_nova_message(body: bytes) -> str:
    return msgspec.json.decode(body, type=_NovaNotFound).fault.message


def _parse_placement_message(body: bytes) -> str:
    return msgspec.json.decode(body, type=_PlacementErrors).errors[0].detail


async def _call_if_exists(
    service: Service, method: str, path: str, uuid: str, parse_message: Callable[[bytes], str]
) -> Any:
    try:
        return await service.call(method, path)
    except Refused as error:
        if error.answer != 404:
            raise
        try:
            message = parse_message(error.body)
        except ValueError:
            message = ""
        if uuid.lower() in message.lower():
            return None
        raise Refused(
            f"{str(error).rstrip('.')}. That is not {service.name}'s own response for a missing {uuid}, so nothing is "
            f"removed. Check {service.name}'s endpoint and any proxy in front of it.",
            404,
        ) from None
