"""Devices, deployables and attributes."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Annotated, Any

from msgspec import Meta, Struct

from splice.api.accelerator.forms import as_uuid, base, links, when
from splice.api.routing import Call, encode
from splice.devices import attributes, bitstreams, hosts, programming
from splice.devices.records import Attribute, Deployable, Device
from splice.model.errors import Invalid, NotFound
from splice.solver import effort

_TYPES = {"gpu": "GPU", "fpga": "FPGA", "nic": "NIC", "qat": "QAT", "nvme": "SSD", "other": "AICHIP"}
Shown = dict[str, Any]


class NewAttribute(Struct, forbid_unknown_fields=True):
    deployable_id: Annotated[str, Meta(pattern=r"^[0-9]{1,18}\Z")] | int
    key: Annotated[str, Meta(min_length=1, max_length=255)]
    value: Annotated[str, Meta(max_length=65535)]


class Image(Struct):
    image_uuid: Annotated[str, Meta(pattern=r"\S", max_length=255)]


class Programming(Struct):
    value: list[Image] | Image


async def list_devices(call: Call) -> object:
    state, hostname = call.state, call.request.get_param("hostname")
    found = (
        [d for h in state.hosts_named(hostname) for d in state.devices_of(h.uuid)] if hostname else state.devices.all()
    )
    if kind := call.request.get_param("type", default="").upper():
        found = [device for device in found if _TYPES[device.report.kind] == kind]
    if vendor := call.request.get_param("vendor", default="").lower():
        found = [device for device in found if device.report.vendor_id.lower() == vendor]
    return {"devices": _filtered(call, (_device(call, device) for device in found), len(found) * 4e-6)}


async def get_device(call: Call, uuid: str) -> object:
    return _device(call, call.state.device(uuid))


async def disable_device(call: Call, uuid: str) -> None:
    await call.write(hosts.set_disabled, uuid, True)


async def enable_device(call: Call, uuid: str) -> None:
    await call.write(hosts.set_disabled, uuid, False)


async def list_deployables(call: Call) -> object:
    found = call.state.deployables.all()
    return {"deployables": _filtered(call, (_deployable(call, each) for each in found), len(found) * 1e-5)}


async def get_deployable(call: Call, uuid: str) -> object:
    return _deployable(call, _find_deployable(call, uuid))


async def program_deployable(call: Call, uuid: str) -> object:
    """It answers when the region is programmed."""
    deployable = _find_deployable(call, uuid)
    match call.decode(list[Programming]):
        case [Programming([Image(name)] | Image(name))]:
            await programming.load(call.state, deployable.uuid, name.strip())
            return _deployable(call, _find_deployable(call, uuid))
    raise Invalid('Give one bitstream: [{"op": "replace", "path": "/program", "value": [{"image_uuid": ID}]}].')


async def list_attributes(call: Call) -> object:
    number = call.request.get_param_as_int("deployable_id")
    state = call.state
    found = state.deployables.all() if number is None else list(filter(None, [state.deployable_numbered(number)]))
    shown = (_attribute(call, attribute) for each in found for attribute in attributes.of(state, each))
    return {"attributes": _filtered(call, shown, len(found) * 2e-5, "key")}


async def get_attribute(call: Call, uuid: str) -> object:
    return _attribute(call, attributes.find(call.state, as_uuid(uuid, "uuid")))


async def create_attribute(call: Call) -> object:
    new = call.decode(NewAttribute)
    return _attribute(call, await call.write(attributes.create, int(new.deployable_id), new.key, new.value))


async def delete_attribute(call: Call, uuid: str) -> None:
    await call.write(attributes.delete, as_uuid(uuid, "uuid"))


def _filtered(call: Call, shown: Iterator[Shown], seconds: float, *parameters: str) -> list[Shown]:
    """By these parameters, and by pairs of filters.field and filters.value. All of `shown` takes about `seconds`."""
    fields, values = (call.request.get_param_as_list(f"filters.{part}") or [] for part in ("field", "value"))
    if len(fields) != len(values) or len(fields) > 32:
        raise Invalid("Give one filters.value for each filters.field, and at most 32 of them.")
    given = [(name, value) for name in parameters if (value := call.request.get_param(name))]
    for number, (field, value) in enumerate((*given, *zip(fields, values, strict=True))):
        if field == "limit" and value.isdecimal():
            shown = islice(shown, limit := int(value[:18]))
            seconds = seconds if number else min(seconds, limit * 1e-5)
        else:
            shown = filter(partial(_has, field, value.lower()), shown)
    effort.expect(seconds)
    return list(shown)


def _has(field: str, value: str, shown: Shown) -> bool:
    if field not in shown:
        raise Invalid(f"filters.field: {field!r} is not one of limit, {', '.join(shown)}.")
    return str(shown[field]).lower() == value


def _find_deployable(call: Call, uuid: str) -> Deployable:
    if deployable := call.state.deployables.get(as_uuid(uuid, "uuid")):
        return deployable
    raise NotFound(f"There is no deployable {uuid}.")


def _device(call: Call, device: Device) -> Shown:
    card = device.report
    shown = {
        "id": device.number,
        "uuid": device.uuid,
        "type": _TYPES[card.kind],
        "vendor": card.vendor_id,
        "model": card.model or card.product_id,
        "std_board_info": encode({"product_id": card.product_id, "address": card.address}).decode(),
        "vendor_board_info": encode({"vendor": card.vendor, "numa_node": card.numa_node}).decode(),
        "hostname": call.state.hosts[device.host].name,
        "created_at": when(device.created),
        "updated_at": when(device.updated),
        "links": links(f"{base(call)}/devices/{device.uuid}"),
    }
    return shown | ({"status": "maintaining" if device.disabled else "enabled"} if call.version >= 3 else {})


def _deployable(call: Call, deployable: Deployable) -> Shown:
    device, provider = call.state.devices[deployable.device], call.state.providers[deployable.provider]
    top, bitstream = call.state.deployables.get(deployable.parent or ""), bitstreams.loaded(call.state, deployable)
    return {
        "id": deployable.number,
        "uuid": deployable.uuid,
        "name": provider.name,
        "parent_id": top.number if top else None,
        "root_id": top.number if top else None,
        "device_id": device.number,
        "num_accelerators": max((len(shape.placements) for shape in deployable.report.shapes), default=0),
        "attributes_list": encode([{key: value} for key, value in attributes.pairs(call.state, deployable)]).decode(),
        "rp_uuid": provider.uuid,
        "driver_name": device.report.driver,
        "bitstream_id": bitstream.id if bitstream else None,
        "created_at": when(deployable.created),
        "updated_at": when(device.updated),
        "links": links(f"{base(call)}/deployables/{deployable.uuid}"),
    }


def _attribute(call: Call, attribute: Attribute) -> Shown:
    return {
        "uuid": attribute.uuid,
        "deployable_id": call.state.deployables[attribute.deployable].number,
        "key": attribute.key,
        "value": attribute.value,
        "created_at": when(attribute.created),
        "updated_at": None,
        "links": links(f"{base(call)}/attributes/{attribute.uuid}"),
    }
