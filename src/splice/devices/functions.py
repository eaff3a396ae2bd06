"""Declaring functions: names for what a guest wants done, whichever device does it."""

import re
from collections.abc import Iterator, Sequence

from splice.devices import bitstreams, cards, offering
from splice.devices.erasure import format_erase_warning
from splice.devices.records import Function
from splice.devices.state import State
from splice.ledger import names
from splice.model import profile as specs
from splice.model.errors import Conflict, Invalid, NotFound, suggestion
from splice.model.profile import Spec
from splice.protocol import FunctionSpec


def class_of(name: str) -> str:
    return "CUSTOM_" + name.upper().replace("-", "_").removeprefix("CUSTOM_")


def find(state: State, name: str) -> Function:
    """By its name or its class."""
    if function := state.function_for(class_of(name)):
        return function
    hint = suggestion(name, state.functions.rows) or " `splice function list` shows them."
    raise NotFound(f"There is no function {name}.{hint}")


def declare(tx: State, spec: FunctionSpec, anew: bool = False) -> Function:
    """With `anew`, in place of the function of that name. Units that are bound stay as they are."""
    name, old = class_of(spec.name), tx.function_for(class_of(spec.name))
    if not re.fullmatch(r"CUSTOM_[A-Z0-9_]{1,248}", name) or not spec.name.isascii():
        raise Invalid(f"name: {spec.name[:60]!r} will not do. Use 1 to 248 letters, digits, '-' and '_'.")
    if old and not anew:
        raise Conflict(f"There is already a function {old.name}. Choose another name, or give --replace.")
    providers = tx.providers.all() if name in tx.classes and not old else ()
    if any(name in p.inventories or name in dict(p.budget.shapes if p.budget else ()) for p in providers):
        raise Conflict(f"A function {spec.name} would be the class {name}, which providers have. Choose another name.")
    groups = _groups(tx, spec)
    if old and (old.name, old.groups, old.description) == (spec.name, groups, spec.description):
        return old
    for each in (each for group in groups for each in specs.amounts(group)):
        if each == name or tx.function_for(each):
            raise Invalid(f"groups: {each} is a function. Name the class of a device, or rename that function.")
    if user := next((f for f in tx.functions.all() if any(name in specs.amounts(each) for each in f.groups)), None):
        raise Conflict(f"Function {user.name} takes {name} for a class of devices. Choose another name.")
    for profile in tx.profiles.all():
        if any(name in specs.amounts(group) and specs.wanted(group) for group in profile.groups):
            raise Conflict(f"Profile {profile.name} gives {name} a bitstream, and a function has its own. Delete it.")
    names.ensure(tx, tx.classes, name)
    for group in groups:
        ensure_names(tx, group)
    if old:
        tx.functions.drop(old)
    function = Function(spec.name, name, groups, tx.clock(), _gives(tx, groups[0]), spec.description)
    tx.functions.put(function)
    offering.refresh_classes(
        tx, {each for group in (*groups, *(old.groups if old else ())) for each in specs.amounts(group)}
    )
    return function


def ensure_names(tx: State, spec: Spec) -> None:
    """Nova's query would be refused for a name that Placement does not know. Bitstreams are fetched ahead."""
    for vocabulary, kind in ((tx.classes, "resources"), (tx.traits, "trait")):
        for each in specs.entries(spec, kind):
            names.ensure(tx, vocabulary, each)
    bitstreams.ask_glance(tx, specs.wanted(spec))


def _groups(tx: State, spec: FunctionSpec) -> tuple[Spec, ...]:
    if not (spec.groups or spec.bitstreams):
        raise Invalid("Give the function a bitstream, or a group such as resources:CUSTOM_QAT=1.")
    groups = list(specs.clean_groups(spec.groups, tx.classes.names(), tx.traits.names())) if spec.groups else []
    if spec.bitstreams:
        bare = [group for group in groups if "FPGA" in specs.amounts(group) and not specs.wanted(group)]
        groups += [] if bare else (bare := [{"resources:FPGA": "1"}])
        for group in bare:
            group["accel:bitstream_id"] = " ".join(dict.fromkeys(spec.bitstreams))
    for number, group in enumerate(groups):
        if set(specs.amounts(group).values()) != {1}:
            raise Invalid(f"groups[{number}]: a function is one unit of each class. Ask for more in a profile.")
        if groups[1:] and len(specs.amounts(group)) > 1:
            raise Invalid(f"groups[{number}] has several classes, so it must be the only group. Make two functions.")
        _check_bitstreams(tx, specs.wanted(group))
    return tuple(groups)


def _check_bitstreams(state: State, wanted: Sequence[str]) -> None:
    seen: dict[str, str] = {}
    for each in wanted:
        found = bitstreams.by_interface(state, [each])
        if not (found or state.has_glance):
            raise Invalid(f"There is no {bitstreams.spelt([each])}. Add it with `splice bitstream upload`.")
        for bitstream in found.values():
            if (other := seen.setdefault(interface := bitstream.interfaces[0], bitstream.id)) != bitstream.id:
                raise Invalid(f"Bitstreams {other} and {bitstream.id} are both for interface {interface}. Keep one.")


def doubts(state: State, function: Function) -> Iterator[str]:
    programmable = {region.resource_class for each in state.regions(True) if (region := each.report.region)}
    for group in function.groups:
        if specs.wanted(group) and programmable and programmable.isdisjoint(specs.amounts(group)):
            yield f"No {' or '.join(specs.amounts(group))} can be programmed, and its group names a bitstream."
    if not state.units_each(function.resource_class):
        yield f"No device serves {function.name} now: none has all the classes, traits and interface of a group."


def _gives(state: State, group: Spec) -> str | None:
    """Of several classes, the NIC's; failing that, the first that is not FPGA."""
    if len(classes := specs.amounts(group)) == 1:
        return None
    nics = cards.all_nic_classes(state)
    return min(classes, key=lambda name: (name not in nics, "NIC" not in name, name == "FPGA"))


def delete(tx: State, name: str) -> None:
    function = find(tx, name)
    if user := tx.named_by(function.resource_class):
        raise Conflict(f"Function {function.name} is in use by {user}. Delete that first.")
    holds = (hold for provider in tx.providers.all() if provider.budget for hold in provider.budget.holds)
    if count := sum(hold.shape == function.resource_class for hold in holds):
        arq_uuids = (unit.arq for unit in tx.units.all() if unit.arq and unit.shape == function.resource_class)
        warning = format_erase_warning(tx, arq_uuids)
        raise Conflict(f"Function {function.name} has {count} units held or being cleaned. Release them.{warning}")
    tx.functions.drop(function)
    offering.refresh_classes(tx, {each for group in function.groups for each in specs.amounts(group)})
    names.delete_class(tx, function.resource_class)
