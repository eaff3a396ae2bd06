"""Setting quotas, and looking ahead to what they allow."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from splice.devices import serving
from splice.devices.state import State
from splice.ledger.quotas import DEFAULT, Quota
from splice.model import profile, vgpu
from splice.model.errors import Invalid, NotFound
from splice.model.kinds import DEFAULT_CLASSES
from splice.model.provider import Amounts, Consumer
from splice.model.request import Group, Request
from splice.solver.knobs import demand


def change(tx: State, project: str, limits: Mapping[str, int | None], unset: Sequence[str] | None) -> list[str]:
    """Return the classes that were set. If `unset` is None, all others go."""
    given, classes = dict[str, int | None](), tx.classes.names()
    for typed, limit in limits.items():
        try:
            profile.check_symbol(name := profile.resource_class(typed.strip()), classes, "resource class")
        except Invalid as error:
            raise Invalid(f"{typed}: {error}") from None
        if given.setdefault(name, limit) != limit:
            raise Invalid(f"{name} is given twice, with different limits. Keep one.")
    kept = dict(old.limits) if unset is not None and (old := tx.quotas.table.get(project)) else {}
    for name in dict.fromkeys(map(profile.resource_class, unset or ())):
        if name not in kept:
            raise NotFound(f"Project {project} has no limit of its own on {name}. `splice quota show` lists them.")
        del kept[name]
    quota = Quota(project, dict(sorted((kept | given).items())))
    tx.quotas.table.put(quota) if quota.limits else tx.quotas.table.drop(quota)
    return list(given)


def delete(tx: State, project: str) -> None:
    if (quota := tx.quotas.table.get(project)) is None:
        raise NotFound(f"Project {project} has no quota of its own. `splice quota list` shows those that have.")
    tx.quotas.table.drop(quota)


def steered(state: State, groups: Sequence[Group], project: str | None) -> tuple[Group, ...] | None:
    """The groups, kept off those first choices of their functions that a project has no quota for. None if none is."""
    if not (project and state.functions.rows and state.quotas.limits(project)):
        return None
    barred = {}
    for name, amount in demand(Request(tuple(groups))).items():
        if function := state.function_for(name):
            asked = ({"": dict.fromkeys(profile.amounts(spec), amount)} for spec in function.groups)
            if first := next((rank for rank, each in enumerate(asked) if not excess(state, project, each)), 0):
                barred[name] = serving.RANK.format(function.name, first)
    kept = (replace(g, forbidden=g.forbidden.union(barred[n] for n in g.resources if n in barred)) for g in groups)
    return tuple(kept) if barred else None


def excess(state: State, project: str, held: dict[str, Amounts]) -> str | None:
    """Why a project may not have a new consumer that holds this of each provider."""
    return state.quotas.excess(project, state.quotas.charge([Consumer("", project, "", held)]))


def doubts(state: State, project: str, names: Iterable[str]) -> Iterator[str]:
    """A limit on a mistyped class or project would limit nothing."""
    limits, used = state.quotas.limits(project), state.quotas.used(project)
    if not (project == DEFAULT or state.nova_roots or state.foreign_placement or known(state, project)):
        yield f"No token or consumer has the project {project} now."
    for name in names:
        if name not in state.classes and name not in DEFAULT_CLASSES.values():
            yield f"No provider has {name} now.{vgpu.nearest(name, state.classes.names())}"
        if name in limits and used[name] > limits[name]:
            yield f"Project {project} has {used[name]} {name} already. It keeps them, and gets no more."


def known(state: State, project: str) -> bool:
    return any(token.project == project for token in state.tokens.all()) or bool(state.quotas.used(project))
