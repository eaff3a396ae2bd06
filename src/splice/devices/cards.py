"""Cards of several components, and the choice of components for a group."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import product

from msgspec.structs import replace

from splice.devices import bitstreams
from splice.devices.records import Deployable, Host
from splice.devices.state import State
from splice.ledger.budgets import budget_of
from splice.model import profile as specs
from splice.model.errors import Invalid
from splice.model.profile import Spec
from splice.solver.matching import may_fit

Places = frozenset[tuple[str, str]]  # each a class and a deployable


def link(tx: State, host: Host) -> None:
    """Give each component the top that its report names."""
    present = [each for d in tx.devices_of(host.uuid) if not d.missing for each in tx.deployables_of(d.uuid)]
    tops = {each.report.key: each.uuid for each in present if not (each.report.shapes or each.missing)}
    for each in present:
        if each.report.shapes and each.parent != (parent := tops.get(each.report.parent or "")):
            tx.deployables.put(replace(each, parent=parent))


def components(state: State, deployable: Deployable) -> list[Deployable]:
    """Of the card that this is the top, a component or the whole of."""
    return state.components_of(deployable.parent or deployable.uuid) or [deployable]


def nic_classes(state: State, deployable: Deployable) -> list[str]:
    """Those of its reported classes whose units are network functions."""
    report, nic = deployable.report, state.devices[deployable.device].report.kind == "nic"
    return [shape.resource_class for shape in report.shapes if nic or shape.resource_class == report.nic_class]


def all_nic_classes(state: State) -> set[str]:
    samples = (state.deployable_with_provider(provider.uuid) for provider in state.device_samples())
    return {name for deployable in samples if deployable for name in nic_classes(state, deployable)}


def _choices(
    state: State, named: Deployable, among: Sequence[Deployable], spec: Spec
) -> list[tuple[dict[str, Deployable], list[str]]]:
    """The ways to take a group's classes from these components that break the fewest of its traits, and those.

    `named` is one of the components, unless it is the top. A class that none has is left out.
    """
    options = {
        name: [named] if named in found else found
        for name in specs.amounts(spec)
        if (found := [each for each in among if name in dict(budget_of(state, each.provider).shapes)])
    }
    required, forbidden = specs.traits(spec, "required"), specs.traits(spec, "forbidden")
    if not (required or forbidden):
        return [(dict(zip(options, choice, strict=True)), []) for choice in product(*options.values())]
    own = set(state.providers[named.provider].traits).difference(*(state.providers[d.provider].traits for d in among))
    choices = []
    for choice in product(*options.values()):
        traits = own.union(*(state.providers[each.provider].traits for each in choice))
        faults = [name for name in required if name not in traits]
        faults += [f"no {name}" for name in forbidden if name in traits]
        choices.append((dict(zip(options, choice, strict=True)), faults))
    fewest = min(len(faults) for _, faults in choices)
    return [each for each in choices if len(each[1]) == fewest]


def places(state: State, named: Deployable, spec: Spec, taking: Collection[str]) -> list[Places]:
    """Where each unit of an ARQ could come from."""
    choices = _choices(state, named, components(state, named), spec)
    return [frozenset((name, choice[name].uuid) for choice, _ in choices if name in choice) for name in taking]


def choose(
    state: State,
    named: Deployable,
    among: Sequence[Deployable],
    spec: Spec,
    taking: Collection[str],
    consumer: str,
    lax: bool,
    later: Sequence[Sequence[Places]] = (),
) -> Mapping[str, Deployable]:
    """A component for each class of a group, such that its traits hold on those chosen (unless `lax`).

    Where the consumer has a claim that it has not bound, there. Of several, one that leaves a claim for each unit in
    the lists of `later`, of which the first matters most.
    """

    def merit(choice: Mapping[str, Deployable]) -> tuple[int, ...]:
        holds = [(hold, each.uuid) for each in among for hold in budget_of(state, each.provider).holds]
        own = {(hold.shape, uuid) for hold, uuid in holds if hold.claim == consumer}
        spare = Counter((hold.shape, uuid) for hold, uuid in holds if hold.claim == consumer != hold.user)
        claims = rooms = ready = 0
        for name, each in choice.items():
            bitstream = bitstreams.fitting(state, specs.wanted(spec), each)
            claims += (name, each.uuid) in (spare if name in taking else own)
            rooms += bool(budget_of(state, each.provider).space.room(name))
            ready += bool(bitstream) + bool(bitstream and bitstream == bitstreams.loaded(state, each))
        left = [count - (name in taking and choice[name].uuid == uuid) for (name, uuid), count in spare.items()]
        masks = [[sum(1 << n for n, key in enumerate(spare) if key in unit) for unit in units] for units in later]
        return claims, *(may_fit([(mask, 1) for mask in each if mask], left) for each in masks), rooms, ready

    choices = _choices(state, named, among, spec)
    lacking = [name for name in taking if name not in choices[0][0]] + ([] if lax else choices[0][1])
    if lacking:
        name = state.providers[named.provider].name
        raise Invalid(f"device_rp_uuid: its profile needs a device with {lacking[0]}, unlike {name}.")
    return max((choice for choice, _ in choices), key=merit) if choices[1:] else choices[0][0]
