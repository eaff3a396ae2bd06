"""Accelerator requests."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Annotated, Literal

from msgspec import Meta, Struct

from splice.api.accelerator.forms import as_uuid, base, links, when
from splice.api.limits import MAX_BATCH
from splice.api.routing import Call, Refusal
from splice.devices import arqs
from splice.devices.erasure import format_erase_warning
from splice.devices.lifecycle import ArqState
from splice.devices.records import Arq
from splice.model.errors import Forbidden, Invalid, NotFound
from splice.protocol import Handle
from splice.solver import effort

_BIND_FIELDS = ("hostname", "device_rp_uuid", "instance_uuid")
_RESOLVED = (ArqState.BOUND, ArqState.BIND_FAILED)


class NewArqs(Struct):
    device_profile_name: str


class Change(Struct):
    op: Literal["add", "remove"]
    path: str
    value: Annotated[str, Meta(max_length=255)] | None = None


Patches = Annotated[dict[str, Annotated[list[Change], Meta(max_length=8)]], Meta(max_length=MAX_BATCH)]


async def list_arqs(call: Call) -> object:
    instance, wanted = call.request.get_param("instance"), call.request.get_param("bind_state")
    if wanted and wanted != "resolved":
        raise Invalid(f"bind_state: {wanted!r} is not known. The only value is 'resolved'.")
    if instance is not None:
        instance = as_uuid(instance, "instance")
        if call.caller.service and call.services.openstack and not wanted:
            await call.services.openstack.events.stand_in(instance, call.caller)
        found = arqs.of_instance(call.state, instance, call.caller)
    else:
        found = call.state.arqs.all() if call.caller.admin else call.state.arqs_of_project(call.caller.project)
        effort.expect(len(found) * 8e-6)
    if not call.caller.service:
        found = [arq for arq in found if call.caller.may_access(arq.project, arq.user)]
    if wanted:
        resolved = [arq for arq in found if arqs.shown_state(arq, call.caller) in _RESOLVED]
        if instance and resolved != found:
            raise Refusal(423, f"Some accelerator requests of {instance} are still being bound. Ask again.")
        found = resolved
    return {"arqs": _shown(call, found)}


async def get_arq(call: Call, uuid: str) -> object:
    return _shown(call, [arqs.find(call.state, as_uuid(uuid, "uuid"), call.caller)])[0]


async def create_arqs(call: Call) -> object:
    return {"arqs": _shown(call, await call.write(arqs.create, call.decode(NewArqs).device_profile_name, call.caller))}


async def patch_arqs(call: Call, uuid: str | None = None) -> bytes:
    """The body names the ARQs, also when the path does."""
    patches = {as_uuid(key, "arq"): changes for key, changes in call.decode(Patches).items()}
    operations = {change.op for changes in patches.values() for change in changes}
    if len(operations) != 1 or not all(patches.values()):
        raise Invalid("op: give each accelerator request some changes, and make all 'add' (bind) or all 'remove'.")
    if uuid and as_uuid(uuid, "uuid") not in patches:
        raise Invalid(f"The path names {uuid}, but the body does not.")
    fields = {key: _fields(call, changes) for key, changes in patches.items()}
    _need_service(call, (arq.instance for key in patches if (arq := call.state.arqs.get(key))))
    if operations == {"add"}:
        await call.write(arqs.bind, {key: _target(each) for key, each in fields.items()}, call.caller)
    else:
        await call.write(arqs.unbind, list(patches), call.caller)
    return b"{}"  # Cyborg's `null` makes openstacksdk fail


async def delete_arqs(call: Call, uuid: str | None = None) -> None:
    listed, instance = uuid or call.request.get_param("arqs"), call.request.get_param("instance")
    if bool(listed) == bool(instance):
        raise Invalid("Give either ?arqs= with a list of uuids, or ?instance=.")
    if listed and listed.count(",") >= MAX_BATCH:
        raise Invalid(f"arqs: give at most {MAX_BATCH} in one request.")
    if not listed:
        _need_service(call, [instance])
        await call.write(arqs.delete_of_instance, as_uuid(instance, "instance"), call.caller)
    elif unknown := await call.write(arqs.delete, listed.lower().split(","), call.caller):
        raise NotFound(f"There is no accelerator request {', '.join(unknown)}.")


def _need_service(call: Call, instances: Iterable[str | None]) -> None:
    """The error advises deleting or shelving, so it names the drives of `instances` that the caller may see."""
    if call.caller.keystone and not call.caller.service:
        uuids = {instance.lower() for instance in instances if instance}
        arq_uuids = (arq.uuid for uuid in uuids for arq in arqs.of_instance(call.state, uuid, call.caller))
        raise Forbidden(arqs.NEEDS_SERVICE + format_erase_warning(call.state, arq_uuids, "Releasing its devices"))


def _fields(call: Call, changes: list[Change]) -> dict[str, str | None]:
    fields = {change.path.lstrip("/"): change.value for change in changes}
    if unknown := fields.keys() - {*_BIND_FIELDS, "project_id"}:
        raise Invalid(f"path: /{min(unknown)} cannot be changed. Use /{', /'.join(_BIND_FIELDS)}.")
    if "project_id" in fields:
        if call.version < 1:
            raise Refusal(406, "/project_id needs microversion 2.1.")
        if not call.caller.admin:
            raise Forbidden("Only an admin may give /project_id. Leave it out.")
    return fields


def _target(fields: dict[str, str | None]) -> arqs.Target:
    if missing := [name for name in _BIND_FIELDS if not fields.get(name)]:
        raise Invalid(f"A bind also needs /{' and /'.join(missing)}.")
    provider, instance = (as_uuid(fields[name], name) for name in _BIND_FIELDS[1:])
    return arqs.Target(str(fields["hostname"]), provider, instance, fields.get("project_id"))


def _shown(call: Call, found: list[Arq]) -> list[dict[str, object]]:
    url = f"{base(call)}/accelerator_requests/"
    return [
        {
            "uuid": arq.uuid,
            "state": arqs.shown_state(arq, call.caller),
            "device_profile_name": arq.profile,
            "device_profile_group_id": arq.group,
            "hostname": arq.hostname,
            "device_rp_uuid": arq.provider,
            "instance_uuid": arq.instance,
            "project_id": arq.project,
            "attach_handle_type": arq.handle.type if arq.handle else "",
            "attach_handle_uuid": arq.handle.uuid or arq.handle_uuid or arq.uuid if arq.handle else None,
            "attach_handle_info": _info(arq.handle) if arq.handle else {},
            "created_at": when(arq.created),
            "updated_at": when(arq.updated),
            "links": links(url + arq.uuid),
        }
        for arq in found
    ]


@lru_cache(512)  # hosts of one build have the same handles, but each mdev has a new one
def _info(handle: Handle) -> dict[str, str]:
    parts = re.split("[:.]", handle.address) if handle.address else ()
    info = dict(zip(("domain", "bus", "device", "function"), parts, strict=False))
    extra = {"asked_type": handle.mdev_type, "physical_network": handle.physical_network}
    return info | {key: value for key, value in extra.items() if value}


async def find_guest(call: Call, name: str) -> object:
    """`openstack accelerator arq bind` first asks Nova for the server, and with a fixed endpoint that comes here."""
    if call.services.openstack or not re.fullmatch(r"[0-9a-fA-F-]{32,36}", name):
        raise NotFound("Splice does not look servers up. Under Keystone use the catalog; without it, give a UUID.")
    return {"server": {"id": as_uuid(name, "server")}}
