"""From a request group as its asker wrote it to the one that the solver needs, and from the answer to units."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from splice.devices import bitstreams, serving
from splice.devices.records import Deployable
from splice.devices.state import State
from splice.model import profile as specs
from splice.model.profile import Spec
from splice.model.provider import Amounts, Provider
from splice.model.request import Group

# What a candidate loses by lacking each. A blank region is taken before one whose bitstream another guest may want.
RANK, LOADED, TRAIT, BLANK = 10**6, 10**3, 10, 1


def enrich(state: State, group: Group, spec: Spec | None) -> Group:
    """With all that its functions stand for, and the bitstream and preferences of `spec`, its group in a profile."""
    functions = [function for name in group.resources if (function := state.function_for(name))]
    if not (spec or functions):
        return group
    resources, required, forbidden = Counter(group.resources), list(group.required), set(group.forbidden)
    firm, preferred = [spec or {}], dict(group.preferred)
    for function in functions:
        preferred |= {serving.RANK.format(function.name, rank): RANK for rank in range(1, len(function.groups))}
        # Without a suffix the classes could come from different cards, so the bind claims the companions.
        if group.suffix and (more := serving.companions(state, function.resource_class)):
            resources.update(dict.fromkeys(specs.amounts(more), group.resources[function.resource_class]))
            required += [frozenset([name]) for name in specs.traits(more, "required")]
            forbidden.update(specs.traits(more, "forbidden"))
            firm.append(function.groups[0])
    for each in (spec or {}, *(each for function in functions for each in function.groups)):
        preferred |= dict.fromkeys(specs.traits(each, "preferred"), TRAIT)
        if wanted := specs.wanted(each):
            found = bitstreams.by_interface(state, wanted)
            # The second takes in the first, so that the best loses nothing and the solver can stop at it.
            loaded = frozenset(serving.LOADED.format(bitstream.sha256) for bitstream in found.values())
            preferred.update([(loaded, LOADED)] * bool(loaded) + [(loaded | {serving.BLANK}, BLANK)])
            if each in firm:
                required.append(frozenset(map(serving.PROGRAMMABLE.format, specs.amounts(each))))
                if found or not bitstreams.may_come(state, wanted):
                    absent = [f"a region for {bitstreams.spelt(wanted)}"]
                    required.append(frozenset(map(serving.FITS.format, found) if found else absent))
    marks = {"required": tuple(required), "forbidden": frozenset(forbidden), "preferred": tuple(preferred.items())}
    return replace(group, resources=dict(resources), affinity=specs.affinity(spec or {}), **marks)


def lacks(state: State, groups: Iterable[Spec], refused: bool = True) -> list[str]:
    """Why no device could serve these groups, where the cause is a bitstream. If `refused`, also how many could."""
    return list(dict.fromkeys(filter(None, (_lack(state, spec, refused) for spec in groups))))


def _lack(state: State, spec: Spec, refused: bool) -> str | None:
    functions = [function for name in specs.amounts(spec) if (function := state.function_for(name))]
    for each in (spec, *(function.groups[0] for function in functions if not function.groups[1:])):
        if wanted := specs.wanted(each):
            found, regions = bitstreams.by_interface(state, wanted), state.regions(True)
            if not regions:
                return f"No device can be programmed with {bitstreams.spelt(wanted)}: no host offers an FPGA region."
            if not (found or bitstreams.may_come(state, wanted)):
                return f"There is no {bitstreams.spelt(wanted)}. Add it with `splice bitstream upload`."
            fits = sum(not found.keys().isdisjoint(region.interfaces) for d in regions if (region := d.report.region))
            if refused and 0 < fits < len(regions) and each is spec:
                return f"Only {fits} of the {len(regions)} regions can take {bitstreams.spelt(wanted)}."
            if found and not fits:
                return f"No region has the interface that {bitstreams.spelt(wanted)} is built for, {min(found)}."
    return None


def units(
    state: State, shares: Iterable[tuple[str, Provider, Amounts]], asked: Mapping[str, Amounts]
) -> Iterator[tuple[str, str, Deployable, list[Deployable]]]:
    """For each ARQ that a candidate calls for: its suffix, class and deployable, and all that serve its group.

    `asked` has the amounts of groups before `enrich`, since what that added is held with another ARQ.
    """
    groups: dict[str, list[tuple[str, Deployable]]] = {}
    for suffix, provider, amounts in shares:
        if deployable := state.deployable_with_provider(provider.uuid):
            groups.setdefault(suffix, []).extend((name, deployable) for name, n in amounts.items() for _ in range(n))
    for suffix, found in groups.items():
        among = list({each.uuid: each for _, each in found}.values())
        for name, amount in (asked[suffix] if suffix in asked else Counter(name for name, _ in found)).items():
            yield from [(suffix, name, each, among) for other, each in found if other == name][:amount]
