"""Warnings about flavors that are valid, but probably not what their author meant."""

from collections.abc import Iterator

from splice.devices import limits
from splice.hosting import FlavorSpec
from splice.instances import specs
from splice.instances.records import Flavor
from splice.instances.state import GuestState
from splice.model import profile, sizes, vgpu
from splice.model.tree import HAS_FREE

_MIN_RAM_MB, _MIN_GPU_RAM_MB = 128, 1024  # a plain number below these is more likely to be in GB


def list_input_warnings(state: GuestState, spec: FlavorSpec, flavor: Flavor) -> Iterator[str]:
    """`flavor` was created from `spec`."""
    if flavor.ram < _MIN_GPU_RAM_MB and not sizes.has_unit(spec.ram):
        has_gpu = _has_gpu(state, flavor)
        if has_gpu or flavor.ram < _MIN_RAM_MB:
            yield (
                f"ram is {flavor.ram} MB, which is very little{' for a guest with a GPU' * has_gpu}. "
                f'Did you mean "{flavor.ram}G"? If not, write "{flavor.ram}M".'
            )
    for key in flavor.properties:
        if ":" not in key and key != specs.GROUP_POLICY:
            yield f"{key} is only stored. If Nova chose hosts by it, give them a trait and require that instead."


def list_fleet_warnings(state: GuestState, flavor: Flavor) -> Iterator[str]:
    """Name the classes, traits and projects of `flavor` that the server does not have now."""
    keys = (match for key in flavor.properties if (match := specs.GROUP_KEY.fullmatch(key)))
    labels = {key[3]: HAS_FREE * (key[1] == "resources") + key[3] for key in keys}
    state.forest.settle()
    for name, label in sorted(labels.items()):
        if not (state.units_each(name) or state.forest.having([label])):
            yield f"No host offers {name} now.{vgpu.nearest(name, state.classes_offered())}"
    if flavor.projects == ():
        yield "It is private and has no `projects`, so no instance can have it."
    if unknown_projects := [project for project in flavor.projects or () if not limits.known(state, project)]:
        yield f"No token or consumer has the project {', '.join(unknown_projects)} now."


def _has_gpu(state: GuestState, flavor: Flavor) -> bool:
    matches = filter(None, map(specs.GROUP_KEY.fullmatch, flavor.properties))
    classes = {match[3] for match in matches if match[1] == "resources" and int(flavor.properties[match[0]])}
    if profile_name := flavor.properties.get(specs.PROFILE):
        classes |= {name for group in state.profile_groups(profile_name) for name in profile.amounts(group)}
    return any("GPU" in label for name in classes for label in (name, *state.device_traits(name)))
