"""Hosts and devices."""

from functools import partial

from msgspec.structs import replace

from splice.api.native import paging, views
from splice.api.routing import Call
from splice.devices import hosts, units
from splice.devices.records import Device, Host
from splice.instances import operations
from splice.model.page import Page
from splice.protocol import (
    DeviceView,
    HostView,
)


async def list_hosts(call: Call) -> Page[HostView]:
    return paging.page(call, call.state.hosts, _host_key, partial(views.host, call.state))


async def get_host(call: Call, name: str) -> HostView:
    return views.host(call.state, call.state.host(name))


async def drain_host(call: Call, name: str) -> HostView:
    return views.host(call.state, await call.write(hosts.set_drained, name, True))


async def resume_host(call: Call, name: str) -> HostView:
    return views.host(call.state, await call.write(hosts.set_drained, name, False))


async def reset_host(call: Call, name: str) -> HostView:
    return views.host(call.state, await call.write(hosts.reset, name))


async def retire_host(call: Call, name: str, *, force: bool = False) -> None:
    await call.write(operations.retire_host, name, force)


async def list_devices(call: Call, *, host: str | None = None) -> Page[DeviceView]:
    """By host, then by address."""
    state, marker = call.state, paging.marker(call)
    owners = paging.ordered(call, state.hosts, _host_key, marker.partition("\t")[0])
    if host:
        owners = iter([(paging.by_name(one := state.host(host)), one)])
    keyed = (
        pair
        for key, owner in owners
        for pair in sorted((f"{key}\t{each.report.address} {each.uuid}", each) for each in state.devices_of(owner.uuid))
    )
    return paging.cut(call, ((key, _device(call, each)) for key, each in keyed if key > marker))


async def get_device(call: Call, name: str) -> DeviceView:
    return _device(call, call.state.device(name))


async def disable_device(call: Call, name: str) -> DeviceView:
    return _device(call, await call.write(hosts.set_disabled, name, True))


async def enable_device(call: Call, name: str) -> DeviceView:
    return _device(call, await call.write(hosts.set_disabled, name, False))


async def clean_device(call: Call, name: str) -> DeviceView:
    return _device(call, await call.write(units.clean, name))


async def forget_device(call: Call, name: str) -> None:
    await call.write(hosts.forget, name)


def _device(call: Call, record: Device) -> DeviceView:
    """A host's own words may name any project's guest, so only an admin reads them, or learns who holds what."""
    view, state = views.device(call.state, record), call.state
    if call.caller.admin:
        return view

    def own(uuid: str | None) -> str | None:
        return uuid if (consumer := state.consumers.get(uuid or "")) and call.caller.owns(consumer.project) else None

    shown = tuple(replace(unit, consumer=own(unit.consumer), detail=None) for unit in view.units)
    return views.redact_device_detail(state, record, replace(view, units=shown))


def _host_key(host: Host) -> str | None:
    return None if host.retired else paging.by_name(host)
