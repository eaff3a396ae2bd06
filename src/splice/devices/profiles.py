"""Creating and deleting profiles, and what Nova is told of them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from splice.devices import cards, functions, wishes
from splice.devices.erasure import format_erase_warning
from splice.devices.records import Function
from splice.devices.state import State, new_uuid
from splice.model import profile as specs
from splice.model import vgpu
from splice.model.errors import Conflict, Invalid
from splice.model.profile import MARKER, Profile, Spec
from splice.model.provider import OWNER, Provider, beyond_nova


def create(
    tx: State, name: str, groups: Sequence[Mapping[str, object]], description: str | None, uuid: str | None = None
) -> Profile:
    specs.check_name(name)
    cleaned = specs.clean_groups(groups, tx.classes.names(), tx.traits.names())
    check_legal(tx, cleaned)
    if tx.profile_named(name):
        raise Conflict(f"A device profile with name {name} already exists. Choose another, or delete that one.")
    if uuid and tx.profiles.get(uuid):
        raise Conflict(f"A device profile with uuid {uuid} already exists. Leave the uuid out to get a new one.")
    for number, spec in enumerate(cleaned):
        if specs.wanted(spec) and (function := next(filter(tx.function_for, specs.amounts(spec)), None)):
            raise Invalid(
                f"groups[{number}]: {function} is a function, which has its own bitstreams. Remove the accel key."
            )
        functions.ensure_names(tx, spec)
    return tx.profiles.put(Profile(uuid or new_uuid(), name, cleaned, tx.clock(), description))


def check_legal(state: State, groups: Iterable[Spec]) -> None:
    """Refuse groups whose vGPUs no host could give to one guest."""
    amounts = sum((Counter(specs.amounts(spec)) for spec in groups), Counter[str]())
    if reason := vgpu.never_legal(amounts, {name: state.forest.companies(name) for name in amounts}):
        raise Invalid(f"groups: NVIDIA does not allow these vGPUs together: {reason}.")


def delete(tx: State, wanted: Sequence[str]) -> None:
    for profile in [tx.profile(name) for name in wanted]:
        if arq_uuids := [arq.uuid for arq in tx.arqs.rows.values() if arq.profile == profile.name]:
            raise Conflict(
                f"Device profile {profile.name} is in use by {len(arq_uuids)} accelerator requests. Delete them first."
                + format_erase_warning(tx, arq_uuids)
            )
        if user := tx.profile_user(profile.name):
            raise Conflict(f"Device profile {profile.name} is in use by {user}. Delete that first.")
        tx.profiles.drop(profile)


def warnings(state: State, profile: Profile | Function) -> list[str]:
    """What is legal in a profile or a function but probably a mistake, given the devices that there are now."""
    devices, nics = state.device_samples(), cards.all_nic_classes(state)
    return list(dict.fromkeys(text for spec in profile.groups for text in _doubts(state, spec, devices, nics)))


def _doubts(state: State, spec: Spec, devices: list[Provider], nics: set[str]) -> Iterator[str]:
    classes = state.classes_offered()
    traits = {trait for provider in devices for trait in provider.traits}
    for known, kind in ((classes, "resources"), (traits, "trait")):
        for name in specs.entries(spec, kind):
            if name not in known:
                yield f"No device has {name} now.{vgpu.nearest(name, known)}"
    for provider in devices:
        if provider.guarded and specs.amounts(spec).keys() & provider.inventories.keys():  # noqa: SIM102
            if reason := beyond_nova(provider.traits, state.providers[provider.root].traits):
                yield f"Nova is not offered devices such as {provider.name}: {reason}."
    if (whole := whole_devices(state, spec)) and state.nova_roots:
        yield f"Nova takes a group from one device, and none has {whole} units. For Nova, write {whole} groups of 1."
    yield from wishes.lacks(state, [spec], refused=False)
    if "accel:bitstream_id" in spec and "accel:function_id" in spec:
        yield "accel:function_id has no effect beside accel:bitstream_id."
    if nic := _nic_on_any_network(state, spec, traits, nics):
        yield (
            f"{nic} is a NIC, and its group names no physnet, so its guest may get one on any network: Nova does not "
            "ask for a port's. Add trait:CUSTOM_PHYSNET_NAME=required."
        )


def _nic_on_any_network(state: State, spec: Spec, traits: set[str], nics: set[str]) -> str | None:
    if named := [function for name in specs.amounts(spec) if (function := state.function_for(name))]:
        own = {key: value for key, value in spec.items() if key.startswith("trait:")}
        found = (_nic_on_any_network(state, each | own, traits, nics) for f in named for each in f.groups)
        return next(filter(None, found), None)
    for name in specs.traits(spec, "required"):
        if name.startswith("CUSTOM_PHYSNET") or name.replace("CUSTOM_", "CUSTOM_PHYSNET_", 1) in traits:
            return None
    return next((name for name in specs.amounts(spec) if name in nics or name.startswith("CUSTOM_NIC")), None)


def whole_devices(state: State, spec: Spec) -> int | None:
    """The number of devices that a group means, if it asks for several of a class of which each device has one."""
    (name, amount), *others = specs.amounts(spec).items()
    return amount if amount > 1 and not others and state.units_each(name) == 1 else None


def for_nova(profile: Profile, marked: bool) -> tuple[Spec, ...]:
    """The groups, with what keeps Nova's query on our providers and tells us which profile it stands for."""
    marker = {f"trait:{MARKER}{profile.uuid.replace('-', '').upper()}": "forbidden"} if marked else {}
    return tuple(spec | {f"trait:{OWNER}": "required"} | marker for spec in profile.groups)
