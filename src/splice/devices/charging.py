"""Which quotas a unit of a device counts against.

An operator may give a device any resource class, and a function gives it another. Neither gets it past the limit
on what the hardware is.
"""

from splice.devices import serving
from splice.devices.records import Deployable, Device
from splice.devices.state import State
from splice.ledger.budgets import budget_of
from splice.model import vgpu
from splice.model.kinds import DEFAULT_CLASSES

_MEDIATING_DRIVERS = ("mdev", "nvidia")


def list_charged_classes(state: State, provider_uuid: str, resource_class: str) -> set[str]:
    """Return the classes that a unit of `resource_class` counts as. An empty `provider_uuid` means any provider."""
    if not (provider_uuid or state.function_for(resource_class)):
        samples = (each.uuid for each in state.device_samples() if resource_class in each.inventories)
        provider_uuid = next(samples, "")
    if (deployable := state.deployable_with_provider(provider_uuid)) is None:
        return {resource_class}
    base_class = _get_base_class(state, deployable, resource_class)
    return {resource_class, base_class, _get_default_class(state, deployable, base_class)}


def invalidate_usage_on_change(state: State) -> None:
    """Keep the cached usage equal to what a restart would compute, when an input of `list_charged_classes` changes."""

    def invalidate_deployable(old: Deployable | None, new: Deployable | None) -> None:
        if old and new and old.report.nic_class == new.report.nic_class and _get_layout(old) == _get_layout(new):
            return
        if deployable := new or old:
            state.quotas.invalidate(state.consumers_on(deployable.provider))

    def invalidate_device(old: Device | None, new: Device | None) -> None:
        if old and new and (old.report.kind, old.report.driver) != (new.report.kind, new.report.driver):
            for deployable in state.deployables_of(new.uuid):
                state.quotas.invalidate(state.consumers_on(deployable.provider))

    state.deployables.watchers.append(invalidate_deployable)
    state.devices.watchers.append(invalidate_device)
    state.functions.watchers.append(lambda *_: state.quotas.invalidate_all())


def _get_layout(deployable: Deployable) -> dict[str, tuple[int, ...]]:
    return {shape.resource_class: shape.placements for shape in deployable.report.shapes}


def _get_base_class(state: State, deployable: Deployable, resource_class: str) -> str:
    """Return the class by which the host knows the units of `resource_class`.

    A function may have been replaced since its units were claimed, so their slots decide before its definition.
    """
    layout = _get_layout(deployable)
    if resource_class in layout:
        return resource_class
    holds = budget_of(state, deployable.provider).holds
    held_slots = {hold.slots for hold in holds if hold.shape == resource_class}
    candidates = [name for name, placements in layout.items() if held_slots.issubset(placements)]
    defined_class = serving.base(state, deployable, resource_class)
    return defined_class if defined_class in candidates or not candidates else candidates[0]


def _get_default_class(state: State, deployable: Deployable, base_class: str) -> str:
    report = state.devices[deployable.device].report
    if base_class == deployable.report.nic_class:
        return DEFAULT_CLASSES["nic"]
    is_vgpu_class = base_class == vgpu.PLAIN or base_class.startswith(vgpu.PREFIX)
    if is_vgpu_class or (report.kind == "gpu" and report.driver in _MEDIATING_DRIVERS):
        return vgpu.PLAIN
    return DEFAULT_CLASSES.get(report.kind, base_class)
