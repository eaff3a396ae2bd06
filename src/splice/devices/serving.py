"""Which functions a deployable can serve, as shapes of its budget and hints for the solver."""

from collections.abc import Collection, Iterator
from itertools import product

from msgspec.structs import replace

from splice.devices import bitstreams, cards
from splice.devices.records import Deployable, Function
from splice.devices.state import State
from splice.ledger.budgets import budget_of
from splice.model import profile as specs
from splice.model.budget import Shapes, Terms
from splice.model.profile import Spec
from splice.model.provider import OWNER

# Hints. An explanation may show them, so they read as what a device lacks.
PROGRAMMABLE, BLANK = "a programmable {}", "a blank region"
FITS, LOADED, RANK = "a region with interface {}", "bitstream {} loaded", "{} as choice {} or better"


def way(state: State, deployable: Deployable, function: Function, traits: Collection[str]) -> tuple[int, str] | None:
    """The rank of the first group by which a deployable serves a function, and the class that it then gives."""
    if _has(deployable, function.resource_class):
        return None
    for rank, spec in enumerate(function.groups):
        classes, wanted = list(specs.amounts(spec)), specs.wanted(spec)
        given = function.gives or classes[0]
        card = cards.components(state, deployable) if function.gives else ()
        options = [[each for each in ([deployable] if name == given else card) if _has(each, name)] for name in classes]
        for choice in product(*options):
            found = set(traits).union(*(_traits_of(state, each) for each in choice))
            regions = [each for name, each in zip(classes, choice, strict=True) if is_region(each, name)]
            if (
                found.issuperset(specs.traits(spec, "required"))
                and found.isdisjoint(specs.traits(spec, "forbidden"))
                and (not wanted or any(bitstreams.fitting(state, wanted, each) for each in regions))
            ):
                return rank, given
    return None


def _traits_of(state: State, deployable: Deployable) -> set[str]:
    """By its last report, which its provider may not show yet, and by the operator."""
    provider = state.providers[deployable.provider]
    return set(provider.traits).difference(provider.reported_traits).union(deployable.report.traits, [OWNER])


def _has(deployable: Deployable, resource_class: str) -> bool:
    return any(shape.resource_class == resource_class for shape in deployable.report.shapes)


def is_region(deployable: Deployable, resource_class: str) -> bool:
    return (region := deployable.report.region) is not None and region.resource_class == resource_class


def _way_of(state: State, deployable: Deployable, name: str) -> tuple[Spec, str]:
    function = state.function_for(name)
    found = function and way(state, deployable, function, state.providers[deployable.provider].reported_traits)
    return (function.groups[found[0]], found[1]) if function and found else ({}, name)


def base(state: State, deployable: Deployable, name: str) -> str:
    """The class that a function's stands for on a deployable. Any other stands for itself."""
    return _way_of(state, deployable, name)[1]


def wanted(state: State, deployable: Deployable, name: str) -> tuple[str, ...]:
    """The bitstreams that go with a function's class on a deployable."""
    return specs.wanted(_way_of(state, deployable, name)[0])


def companions(state: State, name: str) -> Spec:
    """What is held and demanded with a unit of a function that stands for a group of several classes."""
    if not ((function := state.function_for(name)) and function.gives):
        return {}
    return {key: value for key, value in function.groups[0].items() if key != f"resources:{function.gives}"}


def demand(state: State, spec: Spec, name: str) -> tuple[Spec, list[str]]:
    """A group with all that its functions stand for, and the classes that its ARQ for one class holds."""
    spec = {f"resources:{name}": "1"} | spec
    for each in specs.amounts(spec) if state.functions.rows else ():
        spec |= companions(state, each)
    return spec, [name, *specs.amounts(companions(state, name))]


def offer(state: State, deployable: Deployable, traits: Collection[str]) -> tuple[Shapes, Terms, list[str]]:
    """The shapes, terms and hints of a deployable that is reported with these traits."""
    shapes = {shape.resource_class: shape.placements for shape in deployable.report.shapes}
    terms, hints = deployable.report.terms, list(_region_hints(deployable))
    for function in sorted(state.functions.rows.values(), key=lambda function: function.name):
        name = function.resource_class
        if found := way(state, deployable, function, traits):
            shapes[name], terms = shapes[found[1]], _also(terms, found[1], name)
            hints += [RANK.format(function.name, rank) for rank in range(found[0] + 1, len(function.groups))]
        elif held := tuple(h.slots for h in budget_of(state, deployable.provider).holds if h.shape == name):
            shapes.setdefault(name, held)  # no longer served here, which must not withhold the other slots
    return tuple(shapes.items()), terms, hints


def _region_hints(deployable: Deployable) -> Iterator[str]:
    if region := deployable.report.region:
        yield from (
            PROGRAMMABLE.format(region.resource_class),
            LOADED.format(region.loaded) if region.loaded else BLANK,
        )
        yield from map(FITS.format, region.interfaces)


def _also(terms: Terms, old: str, new: str) -> Terms:
    """The same terms for a second name of a shape."""

    def both(names: tuple[str, ...]) -> tuple[str, ...]:
        return (*names, new) if old in names else names

    caps, companies = [(n, both(names)) for n, names in terms.caps], [(c, both(names)) for c, names in terms.companies]
    return replace(terms, modes=tuple(map(both, terms.modes)), caps=tuple(caps), companies=tuple(companies))
