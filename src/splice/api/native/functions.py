"""Functions and bitstreams."""

from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from splice.api.auth.policy import ADMIN, MANAGER, READER
from splice.api.native import paging, views
from splice.api.native.signature import Text
from splice.api.routing import Call, Route
from splice.devices import bitstreams, functions, profiles, programming
from splice.devices.records import Bitstream, Function
from splice.devices.state import State
from splice.model.bitstream import plain
from splice.model.errors import Conflict, Invalid, NotFound
from splice.model.page import Page
from splice.protocol import BitstreamView, DeviceView, FunctionSpec, FunctionView, LoadSpec, Name

_BYTES = "application/octet-stream"


async def list_functions(call: Call) -> Page[FunctionView]:
    return paging.page(call, call.state.functions, paging.by_name, lambda function: _function(call, function))


async def get_function(call: Call, name: str) -> FunctionView:
    return _function(call, functions.find(call.state, name))


async def create_function(call: Call, body: FunctionSpec, *, replace: bool = False) -> FunctionView:
    function = await call.write(functions.declare, body, replace)
    return _function(
        call, function, [*profiles.warnings(call.state, function), *functions.doubts(call.state, function)]
    )


async def delete_function(call: Call, name: str) -> None:
    await call.write(functions.delete, name)


async def list_bitstreams(call: Call) -> Page[BitstreamView]:
    return paging.page(call, call.state.bitstreams, _by_id, lambda bitstream: _bitstream(call.state, bitstream))


async def get_bitstream(call: Call, name: str) -> BitstreamView:
    return _bitstream(call.state, bitstreams.find(call.state, name))


async def put_bitstream(
    call: Call, name: str, *, sha256: Text = "", function_id: Text = "", function_name: Text = ""
) -> BitstreamView:
    """The body is a .gbs or .xclbin file. It is checked against `sha256`, and the other two replace what it says."""
    try:
        msgspec.convert(name, Name)
    except msgspec.ValidationError:
        raise Invalid(f"{name[:60]!r} will not do as an id. Use 1 to 255 letters, digits, '.', '-' and '_'.") from None
    new = await bitstreams.receive(call.state, name, call.request.stream, ("sha256", sha256) if sha256 else None)
    labels = {"function_id": plain(function_id), "function_name": function_name.strip()}
    try:
        stored = await call.write(programming.add, replace(new, **{k: text for k, text in labels.items() if text}))
    except Conflict:
        await call.state.store.blobs.drop(new.uuid)
        raise
    if stored.uuid != new.uuid:
        await call.state.store.blobs.drop(new.uuid)
    return _bitstream(call.state, stored)


async def delete_bitstream(call: Call, name: str) -> None:
    await call.state.store.blobs.drop((await call.write(programming.delete, name)).uuid)


async def program_device(call: Call, name: str, body: LoadSpec) -> DeviceView:
    """Load a bitstream into a free region. It answers when that is done."""
    device = call.state.device(name)
    parts = sorted(call.state.deployables_of(device.uuid), key=lambda each: not each.report.region)
    if not parts:
        raise Conflict(f"{name} offers nothing to program. `splice device show` says why.")
    await programming.load(call.state, parts[0].uuid, body.bitstream)
    return views.device(call.state, call.state.device(device.uuid))


async def download_bitstream(call: Call, name: str) -> None:
    """A host gets only what one of its own tasks names."""
    if not any(unit.host == call.caller.host for unit in call.state.units_loading(name)):
        raise NotFound(f"This host has no task with bitstream {name}.")
    call.response.content_type = _BYTES
    call.response.stream = call.state.store.blobs.read(call.state.bitstreams[name].uuid)


def _by_id(bitstream: Bitstream) -> str:
    return bitstream.id


def _function(call: Call, function: Function, warnings: Iterable[str] = ()) -> FunctionView:
    name, groups = function.resource_class, function.groups if call.caller.admin else ()
    devices = sum(count for classes, count in call.state.forest.rivals.items() if name in classes)
    created = views.when(function.created)
    return FunctionView(function.name, name, function.description, groups, devices, created, (*warnings,))


def _bitstream(state: State, record: Bitstream) -> BitstreamView:
    regions = [region for each in state.regions(True) if (region := each.report.region)]
    return BitstreamView(
        record.id, "glance" if record.answers else "upload", record.sha256, record.size, record.interfaces,
        record.function_id, record.function_name,
        fits=sum(not set(record.interfaces).isdisjoint(region.interfaces) for region in regions),
        loaded=sum(region.loaded == record.sha256 for region in regions),
        created_at=views.when(record.created),
    )  # fmt: skip


_FUNCTION_READ, _FUNCTION_UPDATE = ("splice:function:read", READER), ("splice:function:update", ADMIN)
_BITSTREAM_READ, _BITSTREAM_UPDATE = ("splice:bitstream:read", MANAGER), ("splice:bitstream:update", ADMIN)
ROUTES = (
    Route("GET", "/functions", list_functions, _FUNCTION_READ),
    Route("POST", "/functions", create_function, _FUNCTION_UPDATE, 201),
    Route("GET", "/functions/{name}", get_function, _FUNCTION_READ),
    Route("DELETE", "/functions/{name}", delete_function, _FUNCTION_UPDATE, 204),
    Route("GET", "/bitstreams", list_bitstreams, _BITSTREAM_READ),
    Route("GET", "/bitstreams/{name}", get_bitstream, _BITSTREAM_READ),
    Route("PUT", "/bitstreams/{name}", put_bitstream, _BITSTREAM_UPDATE, max_body=0),
    Route("DELETE", "/bitstreams/{name}", delete_bitstream, _BITSTREAM_UPDATE, 204),
    Route("POST", "/devices/{name}/program", program_device, ("splice:device:update", ADMIN)),
    Route("GET", "/agent/bitstreams/{name}", download_bitstream, ("splice:agent", "role:host"), media=_BYTES),
)
