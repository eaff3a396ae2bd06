"""Device profiles."""

import logging
from typing import Annotated, Any
from uuid import UUID

from msgspec import Meta, Struct

from splice.api.accelerator.forms import base, links, when
from splice.api.routing import Call, Refusal
from splice.devices import profiles
from splice.model.errors import Invalid
from splice.model.profile import Profile

log = logging.getLogger(__name__)


class NewProfile(Struct, forbid_unknown_fields=True):
    name: str
    groups: list[dict[str, Any]]
    description: Annotated[str, Meta(max_length=65535)] | None = None
    uuid: UUID | None = None


async def list_profiles(call: Call) -> object:
    names = call.request.get_param("name")
    found = map(call.state.profile_named, dict.fromkeys(names.split(","))) if names else call.state.profiles.all()
    return {"device_profiles": [_shown(call, profile) for profile in found if profile]}


async def get_profile(call: Call, name: str) -> object:
    profile = call.state.profile(name)
    if name != profile.uuid and call.version < 2:
        raise Refusal(406, "Getting a device profile by name needs microversion 2.2. Use its uuid, or ?name=.")
    return {"device_profile": _shown(call, profile)}


async def create_profile(call: Call) -> object:
    given: NewProfile | list[NewProfile] = call.decode(NewProfile | list[NewProfile])  # type: ignore[arg-type]
    if isinstance(given, list) and len(given) != 1:
        raise Invalid(f"Send one device profile in each request, not {len(given)}.")
    new = given[0] if isinstance(given, list) else given
    uuid = str(new.uuid) if new.uuid else None
    profile = await call.write(profiles.create, new.name, new.groups, new.description, uuid)
    if warnings := profiles.warnings(call.state, profile):  # upstream's clients show neither, so log them as well
        log.warning("Profile %s: %s", profile.name, " ".join(warnings))
        call.response.set_header("Warning", ", ".join(f'299 - "{text}"' for text in warnings[:10]))
    return _shown(call, profile) | ({"warnings": warnings} if warnings else {})


async def delete_profiles(call: Call, name: str | None = None) -> None:
    names = name or call.request.get_param("value") or call.request.get_param("name")
    if not names:
        raise Invalid("Name the device profiles to delete, in the path or as ?value=a,b.")
    await call.write(profiles.delete, names.split(","))


def _shown(call: Call, profile: Profile) -> dict[str, object]:
    return {
        "uuid": profile.uuid,
        "name": profile.name,
        "description": profile.description,
        "groups": profiles.for_nova(profile, call.services.serves_placement) if call.caller.service else profile.groups,
        "created_at": when(profile.created),
        "updated_at": None,
        "links": links(f"{base(call)}/device_profiles/{profile.uuid}"),
    }
