"""Records as the native API shows them."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any
from xml.etree import ElementTree

from msgspec.structs import replace

from splice import hostdev
from splice.devices import bitstreams, census, erasure, health, offering, stock
from splice.devices.lifecycle import ArqState
from splice.devices.records import Arq, Deployable, Device, Host, Token
from splice.devices.state import State
from splice.instances import hypervisors
from splice.instances.state import GuestState
from splice.ledger.budgets import budget_of
from splice.model.profile import Profile
from splice.protocol import (
    Binding,
    DeviceView,
    FailedDevice,
    Handle,
    HostView,
    ProfileView,
    RequestView,
    TokenView,
    UnitView,
)


def profile(record: Profile, warnings: Iterable[str] = ()) -> ProfileView:
    return ProfileView(record.uuid, record.name, record.description, record.groups, when(record.created), (*warnings,))


def token(record: Token, secret: str | None = None) -> TokenView:
    expires = when(record.expires) if record.expires else None
    return TokenView(record.name, record.project, record.roles, when(record.created), expires, secret)


def request(state: State, arqs: Sequence[Arq]) -> RequestView:
    first, states = arqs[0], {arq.state for arq in arqs}
    units = [unit for arq in arqs for unit in state.units_of(arq.uuid)]
    failed_devices = health.list_failed_devices(state, [arq.uuid for arq in arqs])
    details = [arq.failure for arq in arqs] + [f"{each.name} has failed: {each.reason}" for each in failed_devices]
    details += [unit.detail for unit in units]
    details += [f"a device has moved from {unit.moved_from}: update the domain" for unit in units if unit.moved_from]
    if state.leaving(True) and any(state.devices[state.deployables[u.deployable].device].missing for u in units):
        details.insert(0, "one of its devices has gone missing")
    return RequestView(
        uuid=first.instance or "",
        profile=first.profile,
        project=first.project,
        host=state.hosts[units[0].host].name if units else first.hostname,
        state="failed" if ArqState.BIND_FAILED in states else "bound" if states == {ArqState.BOUND} else "preparing",
        detail=next(filter(None, details), None),
        bindings=tuple(map(binding, arqs)),
        created_at=when(first.created),
        drives=tuple(erasure.list_drive_names(state, (arq.uuid for arq in arqs))),
        failed_devices=failed_devices,
    )


def binding(arq: Arq) -> Binding:
    xml = _hostdev_xml(arq.handle) if arq.handle else None
    return Binding(arq.uuid, arq.group, arq.resource_class, arq.state.value, arq.handle, xml or None)


@lru_cache(512)  # hosts of one build have the same handles, but each mdev has a new one
def _hostdev_xml(handle: Handle) -> str:
    elements = hostdev.elements(handle)
    for element in elements:
        ElementTree.indent(element)
    return "\n".join(ElementTree.tostring(each, "unicode") for each in elements).replace('"', "'").replace(" />", "/>")


def host(state: GuestState, record: Host) -> HostView:
    status = census.host_status(record)
    devices = census.cards_of(state, record.uuid)
    failures = [(each, failure) for each in devices if (failure := health.get_failure(state, each))]
    failed_devices = tuple(FailedDevice(state.name_of(each), failure.reason) for each, failure in failures)
    detail = health.get_host_failure(record) or record.waiting
    if record.silent:
        detail = record.problem or "its agent has not been heard from"
    if failed_devices and not detail:
        detail = f"{len(failed_devices)} of its {len(devices)} devices failed"
    free, total = stock.counts(state, offering.deployables_of(state, record))
    return HostView(
        record.uuid, record.name, status, detail, record.root, len(devices), free, total,
        room=hypervisors.room(state, record),
        failed_devices=failed_devices,
    )  # fmt: skip


def device(state: State, record: Device) -> DeviceView:
    card, parts, owner = record.report, state.deployables_of(record.uuid), state.hosts[record.host]
    units = [unit for part in parts for unit in _units(state, part)]
    free, total = stock.counts(state, parts)
    failure = health.get_failure(state, record)
    detail = offering.hindrance(state, record)
    if failure:
        unit_details = [unit.detail for unit in units if unit.detail and unit.state == "bound"]
        detail = unit_details[0] if unit_details and failure.cause == "bound_unit" else failure.reason
    if not detail and any(state.providers[part.provider].detached for part in parts):
        detail = owner.waiting or "its provider was deleted, and returns with its root"
    obstacle = next((each.reason for part in parts for each in part.report.obstacles), None)
    loaded = [bitstream.id for part in parts if (bitstream := bitstreams.loaded(state, part))]
    tops = [state.providers[top.provider].name for part in parts if (top := state.deployables.get(part.parent or ""))]
    parts = [part for part in parts if part.report.shapes]
    return DeviceView(
        record.uuid, state.name_of(record), owner.name, card.address, card.kind, card.vendor_id,
        card.product_id, card.vendor, card.model, card.numa_node, card.root_port, card.switch,
        state=census.card(state, record).condition,
        detail=detail or next((unit.detail for unit in units if unit.detail), obstacle),
        free=free,
        total=total,
        traits=tuple(sorted({trait for part in parts for trait in state.providers[part.provider].traits})),
        providers=tuple(part.provider for part in parts),
        units=tuple(units),
        region=tuple(each for part in parts if part.report.region for each in part.report.region.interfaces),
        bitstream=next(iter(loaded), None),
        card=next(iter(tops), None),
        failure=failure.reason if failure else None,
        last_cleaning=card.last_cleaning,
        holds_data=record.holds_data,
    )  # fmt: skip


def redact_device_detail(state: State, record: Device, view: DeviceView) -> DeviceView:
    """Return `view` without the agent's text about units, which may name another project's guest."""
    return replace(view, detail=view.failure or offering.hindrance(state, record))


def _units(state: State, deployable: Deployable) -> Iterable[UnitView]:
    records = {unit.slots: unit for unit in state.units_on(deployable.uuid)}
    for hold in budget_of(state, deployable.provider).holds:
        if unit := records.get(hold.slots):
            status: Any = unit.state.value
            yield UnitView(hold.shape, status, hold.user or hold.claim, unit.handle, unit.detail)
        else:
            yield UnitView(hold.shape, "claimed", hold.claim, None, None)


def when(seconds: float) -> datetime:
    return datetime.fromtimestamp(int(seconds), UTC)
