"""What Nova's filter and weigher ask: which hosts suit some profile groups best. Cyborg has no such route."""

from typing import Annotated

from msgspec import Meta, Struct
from pyroaring import BitMap

from splice.api.auth.policy import ADMIN
from splice.api.routing import Call, Route
from splice.devices import wishes
from splice.devices.state import State
from splice.model import profile as specs
from splice.model.errors import Invalid
from splice.model.provider import MAX_INT
from splice.model.request import Group, Request
from splice.model.tree import Tree
from splice.solver.candidates import best_of_each, merit


class Question(Struct):
    groups: Annotated[dict[str, tuple[str, int]], Meta(min_length=1, max_length=256)]  # by suffix: profile and number
    hosts: Annotated[list[str], Meta(max_length=100_000)]  # as Nova names its compute nodes
    isolate: bool = False
    resources: Annotated[dict[str, Annotated[int, Meta(ge=1, le=MAX_INT)]], Meta(max_length=64)] = {}  # of the host


async def rank_hosts(call: Call) -> object:
    state, asked = call.state, call.decode(Question)
    groups = [_group(state, suffix, *each) for suffix, each in asked.groups.items()]
    if asked.resources and call.services.serves_placement:  # the policy weighs the CPUs that devices are left with
        groups.append(Group("", asked.resources))
    request = Request(tuple(groups), asked.isolate)
    state.forest.settle()
    names = {tree.number: name for name in asked.hosts if (tree := _tree(state, name))}
    answer, ranked = best_of_each(state.forest, request, BitMap(names)), []
    ranks: dict[object, int] = {}  # hosts that are equally good share one, which leaves them to Nova's own weighers
    for candidate in answer.candidates:
        rank = ranks.setdefault(merit(state.forest, answer, candidate)[:-1], len(ranks))
        shares = zip(answer.plan.needs, answer.allocations(candidate), strict=True)
        mappings = {suffix: [provider.uuid] for need, (suffix, provider, _) in shares if suffix and not need.component}
        ranked.append({"host": names[candidate[0].number], "rank": rank, "mappings": mappings})
    return {"hosts": ranked}


def _group(state: State, suffix: str, name: str, number: int) -> Group:
    groups = state.profile(name).groups
    if not suffix or not 0 <= number < len(groups):
        raise Invalid(f"groups: {suffix!r} must be a suffix, and name one of the {len(groups)} groups of {name}.")
    return wishes.enrich(state, specs.as_group(groups[number], suffix), groups[number])


def _tree(state: State, name: str) -> Tree | None:
    """Beside a stock Placement the root here is our own, and has the agent's name for the host."""
    if root := state.provider_named(name):
        return state.forest.by_root.get(root.uuid)
    return next((state.forest.by_root.get(host.root or "") for host in state.hosts_named(name)), None)


ROUTES = (
    Route("POST", "/v2/host_ranking", rank_hosts, ("splice:host:rank", f"role:service or {ADMIN}"), max_body=2**23),
)
