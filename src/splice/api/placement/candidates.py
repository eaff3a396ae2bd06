"""GET /allocation_candidates. An answer is megabytes, so it is joined from templates and pre-encoded trees."""

from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter

from splice.api.placement import queries
from splice.api.placement.caching import stamp
from splice.api.routing import Call, encode
from splice.model.forest import Forest
from splice.model.provider import Amounts, Provider
from splice.model.tree import Tree
from splice.solver.candidates import Answer, chosen, solve
from splice.solver.plan import Pick, Plan


async def list_candidates(call: Call) -> bytes:
    request, limit = queries.candidates_request(call)
    forest = call.state.forest
    answer = solve(forest, request, limit)
    stamp(call)
    requests = _requests(answer, call.version)
    summaries = _tree_summaries(forest, answer) if call.version >= 29 else _old_summaries(forest, answer, call.version)
    # One join copies each part once. Its separator is right for all but these three seams.
    requests, summaries = requests or [b""], summaries or [b""]
    requests[0] = b'{"allocation_requests":[' + requests[0]
    summaries[0] = b'"provider_summaries":{' + summaries[0]
    requests[-1] += b"]"
    summaries[-1] += b"}}"
    return b",".join(requests + summaries)


def _requests(answer: Answer, version: int) -> list[bytes]:
    templates: dict[Pick, tuple[bytes, list[int]]] = {}  # by which needs share a provider
    forms: dict[Pick, tuple[bytes, Callable[[Sequence[bytes]], object]]] = {}
    requests = []
    for tree, pick in answer.candidates:
        if (form := forms.get(pick)) is None:
            firsts = tuple(map(pick.index, pick))
            if firsts not in templates:
                templates[firsts] = _template(answer.plan, firsts, version)
            template, blanks = templates[firsts]
            form = forms[pick] = template, itemgetter(*[pick[need] for need in blanks])
        requests.append(form[0] % form[1](tree.pool.ids + tree.ids))
    return requests


def _template(plan: Plan, firsts: Pick, version: int) -> tuple[bytes, list[int]]:
    """An allocation request with blanks for the uuids, and for each blank the need whose provider fills it.

    Class names and suffixes are drawn from alphabets that JSON and `%` leave alone.
    """
    allocations: dict[int, Amounts] = {}
    mappings: dict[str, dict[int, None]] = {}
    for need, suffix, first in zip(plan.needs, plan.suffixes, firsts, strict=True):
        if not need.component:
            mappings.setdefault(suffix, {})[first] = None
        for name, amount in need.resources:
            amounts = allocations.setdefault(first, {})
            amounts[name] = amounts.get(name, 0) + amount
    resources, blanks = map(encode, allocations.values()), list(allocations)
    if version < 12:
        items = [b'{"resource_provider":{"uuid":"%b"},"resources":' + each + b"}" for each in resources]
        return b'{"allocations":[' + b",".join(items) + b"]}", blanks
    text = b'{"allocations":{' + b",".join([b'"%b":{"resources":' + each + b"}" for each in resources]) + b"}"
    if version >= 34:
        text += b',"mappings":' + encode({suffix: ["%b"] * len(needs) for suffix, needs in mappings.items()})
        blanks += [need for needs in mappings.values() for need in needs]
    return text + b"}", blanks


def _tree_summaries(forest: Forest, answer: Answer) -> list[bytes]:
    """Of every provider in each tree that gives resources."""
    giving = [number for number, need in enumerate(answer.plan.needs) if need.resources]
    trees: dict[Tree, None] = {}
    for tree, pick in answer.candidates:
        if pooled := tree.pool.providers:
            for number in giving:
                position = pick[number]
                trees[forest.by_root[pooled[position].root] if position < len(pooled) else tree] = None
        else:
            trees[tree] = None
    return [tree.summary or _summarize(forest, tree) for tree in trees]


def _summarize(forest: Forest, tree: Tree) -> bytes:
    summaries = {
        provider.uuid: {
            "resources": _resources(forest, provider, provider.inventories),
            "traits": provider.traits,
            "parent_provider_uuid": provider.parent,
            "root_provider_uuid": provider.root,
        }
        for provider in tree.providers
    }
    tree.summary = encode(summaries)[1:-1]
    return tree.summary


def _old_summaries(forest: Forest, answer: Answer, version: int) -> list[bytes]:
    """Before 1.29: only of the providers that are named."""
    asked = {name for need in answer.plan.needs for name, _ in need.resources}
    summaries = {}
    for provider in {p.uuid: p for candidate in answer.candidates for p in chosen(candidate)}.values():
        shown = provider.inventories if version >= 27 else asked.intersection(provider.inventories)
        traits = {"traits": provider.traits} if version >= 17 else {}
        summaries[provider.uuid] = {"resources": _resources(forest, provider, shown), **traits}
    return [encode(summaries)[1:-1]]


def _resources(forest: Forest, provider: Provider, names: Iterable[str]) -> dict[str, dict[str, int]]:
    used = forest.used.get(provider.uuid, {})
    return {name: {"capacity": provider.inventories[name].capacity, "used": used.get(name, 0)} for name in names}
