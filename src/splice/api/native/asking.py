"""Profiles and requests."""

from splice.api.native import paging, views
from splice.api.routing import Call
from splice.devices import profiles, requests
from splice.devices.records import Arq
from splice.model.page import Page
from splice.protocol import (
    ProfileSpec,
    ProfileView,
    RequestSpec,
    RequestView,
)


async def list_profiles(call: Call) -> Page[ProfileView]:
    return paging.page(call, call.state.profiles, paging.by_name, views.profile)


async def get_profile(call: Call, name: str) -> ProfileView:
    return views.profile(call.state.profile(name))


async def create_profile(call: Call, body: ProfileSpec) -> ProfileView:
    profile = await call.write(profiles.create, body.name, body.groups, body.description)
    return views.profile(profile, profiles.warnings(call.state, profile))


async def delete_profile(call: Call, name: str) -> None:
    await call.write(profiles.delete, [name])


async def list_requests(call: Call) -> Page[RequestView]:
    """The oldest first."""
    state = call.state

    def leads(arq: Arq) -> bool:
        return call.caller.may_access(arq.project, arq.user) and state.arqs_of_instance(arq.instance)[0] is arq

    def view(arq: Arq) -> RequestView:
        return views.request(state, state.arqs_of_instance(arq.instance))

    return paging.page(call, state.arqs, _request_key, view, leads)


async def get_request(call: Call, uuid: str) -> RequestView:
    return views.request(call.state, requests.find(call.state, uuid, call.caller))


async def create_request(call: Call, body: RequestSpec) -> RequestView:
    """Chooses a host, and claims and binds the devices of a profile there."""
    uuid = str(body.uuid) if body.uuid else None
    return views.request(call.state, await call.write(requests.create, body.profile, body.host, uuid, call.caller))


async def delete_request(call: Call, uuid: str) -> None:
    await call.write(requests.delete, uuid, call.caller)


def _request_key(arq: Arq) -> str | None:
    return f"{arq.created:018.6f} {arq.uuid}" if arq.native and not arq.guest else None
