"""A host, a device, and what operators do to them."""

from typing import Literal

from splice.api.dashboard import picture
from splice.api.dashboard.visit import Visit
from splice.api.native import fleet, history, views
from splice.chronicle import Span
from splice.devices.history import ENDED
from splice.model.page import Page

Done = Literal["drain", "resume", "disable", "enable", "clean"]
_ACTIONS = {
    "drain": fleet.drain_host,
    "resume": fleet.resume_host,
    "disable": fleet.disable_device,
    "enable": fleet.enable_device,
    "clean": fleet.clean_device,
}


async def show_host(visit: Visit, name: str, *, done: Done | None = None) -> bytes:
    past, host = await _recent(visit, 10, host=name), visit.state.host(name)
    devices = visit.state.devices_of(host.uuid) if visit.may("GET /devices") else []
    drawn, view = picture.draw(visit, host, devices), views.host(visit.state, host)
    return visit.page("host", host=view, drained=host.drained, picture=drawn, past=past, done=done)


async def show_device(visit: Visit, name: str, *, done: Done | None = None) -> bytes:
    visit.state.device(name)
    past, device = await _recent(visit, 25, device=name), visit.state.device(name)
    drawn = picture.draw(visit, visit.state.hosts[device.host], [device])
    parts = visit.state.deployables_of(device.uuid)
    dirty = drawn.rows[0].view.state == "quarantined" or any(o.dirty for p in parts for o in p.report.obstacles)
    return visit.page("device", record=device, picture=drawn, dirty=dirty, past=past, done=done)


async def act(visit: Visit, name: str) -> None:
    """The path is that of the native API."""
    _, kind, *_, verb = visit.call.request.path.removeprefix(visit.call.prefix).split("/")
    await _ACTIONS[verb](visit.call, name)
    visit.go_to(visit.url(kind, name, done=verb))


async def _recent(visit: Visit, limit: int, host: str = "", device: str = "") -> Page[Span] | None:
    if not visit.may("GET /history"):
        return None
    return await history.list_history(visit.call, host=host, device=device, limit=limit, marker=ENDED)
