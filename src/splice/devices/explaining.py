"""The one answer to where a request fits, why not elsewhere, and what would change that."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import islice
from operator import and_

from more_itertools import takewhile_inclusive
from msgspec.structs import replace
from pyroaring import BitMap

from splice.devices import limits, offering, remedies, serving
from splice.devices.records import Host
from splice.devices.remedies import name_of
from splice.devices.state import State
from splice.explanation import Explanation, Fall, Fix, Miss
from splice.ledger.budgets import budget_of
from splice.model import vgpu
from splice.model.budget import union
from splice.model.errors import NoFit
from splice.model.profile import amounts
from splice.model.provider import DISABLED, OWNER, SHARES, Amounts
from splice.model.request import Request
from splice.model.tree import GUARDED, HAS_FREE
from splice.solver.candidates import TooBroad, solve
from splice.solver.knobs import Question, demand, variant
from splice.solver.refusal import Fallen, Funnel, Inquiry

MISSES, CHANGES = 3, 2
_MAX_RECHECKED_HOSTS = 100


def refusal(state: State, question: Question, only: Host | None, avoid: Host | None = None) -> NoFit:
    """For a question to which the solver has just found no answer."""
    explanation = explain(state, question, only, avoid, hopeless=True)
    return NoFit(explanation.text, explanation=explanation)


def explain(
    state: State, question: Question, only: Host | None = None, avoid: Host | None = None, hopeless: bool = False
) -> Explanation:
    """Its words name no consumer and no project. A fix has consumers' uuids, for the API to show or hide."""
    forest, wanted = state.forest, demand(question.ways[-1])
    forest.settle()
    trees = _trees_of(state, [only]) if only else BitMap(forest.trees) - _trees_of(state, [avoid] if avoid else [])
    # A tree that only shares, such as a pool of disks, is no host.
    pools = BitMap([n for n in forest.having([SHARES]) & trees if SHARES in forest.trees[n].providers[0].traits])
    inquiry, ways = Inquiry(forest, trees), question.ways if question.near is None else question.near
    closed = list(_closed(state, question.ways[-1], trees))
    funnel = Funnel(inquiry, question, trees.difference(pools, *[each.trees for each in closed]))
    fit, fixes, notes = None, list[Fix](), list[str]()
    try:
        funnel.run(hopeless)
        if not (fit := funnel.left or inquiry.all(ways, pools)):
            fixes += remedies.fixes(state, inquiry, ways, reduce(and_, map(demand, question.ways)))
            for words, number in islice(funnel.changes(), CHANGES):
                fixes.append(Fix("ask", words, name_of(state, forest.trees[number])))
    except TooBroad:
        notes.append("The search was cut short. Ask about one host, or about fewer groups.")
        if fit is None and funnel.left:
            funnel.fallen.append(Fallen("are not yet searched", funnel.left, funnel.left[:1]))
    fit = fit or BitMap()
    fixes.sort(key=lambda fix: fix.kind == "release")
    rejected = _list_rejected(state, question, fit)
    fit = fit.difference(BitMap(), *(each.trees for each in rejected))
    fallen = [*closed, *funnel.fallen, *rejected]
    falls = [Fall(len(f.trees), _agreed(f.reason, len(f.trees)), _first(state, f.nearest), f.most) for f in fallen]
    if not only and any(group.ours for group in question.ways[-1].groups):
        waiting = [host for host in state.closed_hosts(True) if not host.root]
    else:
        waiting = [only] if only and not trees else []
    if waiting:
        reason = _agreed("are in no provider tree yet", len(waiting))
        falls.insert(0, Fall(len(waiting), reason, waiting[0].name))
        notes.append(f"{waiting[0].name} offers nothing: {waiting[0].waiting or 'its agent has not reported yet'}.")
    misses = list(_misses(state, inquiry, fallen, wanted, fixes))
    if not fit:
        notes += [*question.notes, *_notes(state, question.ways[-1], trees, misses, fixes)]
    looked_at, example = sum(fall.hosts for fall in falls) + len(fit), _first(state, fit) if fit else None
    found = Explanation(question.subject, looked_at, len(fit), example, (*falls,), (*misses,), (*fixes,), (*notes,))
    return replace(found, text=_text(found, only, avoid))


def under_quota(state: State, question: Question, found: Explanation, project: str) -> Explanation:
    """What a unit counts as depends on its provider, so this takes a real candidate if there is one."""
    ways = (question.near or question.ways) if found.fitting else ()
    steered = [replace(way, groups=groups) for way in ways if (groups := limits.steered(state, way.groups, project))]
    held: dict[str, Amounts] = {"": demand(question.ways[-1])}
    for way in (*steered, *ways):
        if (answer := solve(state.forest, way, 1)).candidates:
            held = answer.claim(answer.candidates[0])
            break
    excess = limits.excess(state, project, held)
    return replace(found, over_quota=excess, text=f"{found.text}\nBut: {excess}") if excess else found


def of_batch(refusal: NoFit, made: int, count: int) -> NoFit:
    """The refusal of one guest of several. A change for that one alone would not do, and its siblings are undone."""
    if not made:
        return refusal
    head, text = f"Only {made} of {count} fit, so none was made.", str(refusal).partition("\nIt would fit ")[0]
    fix = Fix("ask", f"with --count {made}")
    text = f"{head} {text}\nIt would fit {fix.change}."
    return NoFit(text, explanation=refusal.explanation and replace(refusal.explanation, fixes=(fix,), text=text))


def raw(state: State, request: Request, subject: str) -> Question:
    """A candidates query. Under Nova, its likeliest mistake is to ask for our devices without a profile."""
    ours = state.classes_offered() if state.forest.having([GUARDED]) else set()
    bare = [g for g in request.groups if not g.ours and frozenset([OWNER]) not in g.required and ours & {*g.resources}]
    if not bare:
        return Question(subject, [request])
    groups = [group for group in request.groups if group not in bare]
    for group in bare:
        devices = {name: n for name, n in group.resources.items() if name in ours}
        if rest := {name: n for name, n in group.resources.items() if name not in ours}:
            groups.append(replace(group, resources=rest))
        suffix = "profile" if rest or not group.suffix else group.suffix
        groups.append(
            replace(group, suffix=suffix, resources=devices, ours=True, required=() if rest else group.required)
        )
    names = " and ".join(sorted(ours.intersection(name for group in bare for name in group.resources)))
    note = f"Splice's {names} devices do not count as free here: Nova attaches them only through a device profile."
    profiled = variant(f"with {names} asked for by accel:device_profile", [replace(request, groups=(*groups,))])
    return Question(subject, [request], variants=[profiled], notes=[note])


def _list_rejected(state: State, question: Question, fitting: BitMap) -> list[Fallen]:
    """Apply `question.find_rejection`. Each call is a search, so a large fleet is checked until one host fits."""
    by_reason, has_match = defaultdict[str, BitMap](BitMap), False
    for index, number in enumerate(fitting):
        if not question.find_rejection or (has_match and index >= _MAX_RECHECKED_HOSTS):
            break
        if reason := question.find_rejection(state.forest.trees[number].providers[0].uuid):
            by_reason[reason].add(number)
        else:
            has_match = True
    return [Fallen(reason, trees, trees[:MISSES]) for reason, trees in by_reason.items()]


def _trees_of(state: State, hosts: Sequence[Host]) -> BitMap:
    return BitMap([tree.number for host in hosts if (tree := state.forest.by_root.get(host.root or ""))])


def _first(state: State, trees: BitMap) -> str:
    return name_of(state, state.forest.trees[trees[0]])


def _closed(state: State, request: Request, trees: BitMap) -> Iterator[Fallen]:
    """The hosts that are out of service for this request."""
    devices, guests = any(group.ours for group in request.groups), DISABLED in request.root_forbidden
    by_reason: dict[str, list[Host]] = {}
    for host in state.closed_hosts(True):
        runs = guests and host.places
        if (host.silent or host.drained) and (devices or runs):
            by_reason.setdefault("have a silent agent" if host.silent else "are drained", []).append(host)
        elif host.ailing and runs:
            by_reason.setdefault("are unable to run guests now; `splice host list` says why", []).append(host)
    for reason, hosts in sorted(by_reason.items()):
        if found := _trees_of(state, hosts) & trees:
            yield Fallen(reason, found, found[:MISSES])


def _misses(
    state: State, inquiry: Inquiry, fallen: Sequence[Fallen], wanted: Counter[str], fixes: Sequence[Fix]
) -> Iterator[Miss]:
    """The hosts that came furthest, and then the others that a fix names."""
    numbers = list(islice((number for each in reversed(fallen) for number in each.nearest), MISSES))
    for name in [fix.host for fix in fixes if fix.host]:
        provider = state.provider_named(name)
        roots = [host.root for host in state.hosts_named(name)] or [provider.uuid if provider else None]
        numbers += [tree.number for root in roots if (tree := state.forest.by_root.get(root or ""))]
    for number in dict.fromkeys(numbers):
        tree, free = state.forest.trees[number], {name: inquiry.free(name).get(number, 0) for name in wanted}
        for name in wanted:  # a function of several classes goes only as far as the others do
            free[name] = min(free.get(n, free[name]) for n in (name, *amounts(serving.companions(state, name))))
        for reason in [each.reason for each in fallen if number in each.trees][:1]:
            yield Miss(name_of(state, tree), tree.providers[0].uuid, _agreed(reason, 1), free)


def _notes(
    state: State, request: Request, trees: BitMap, misses: Sequence[Miss], fixes: Sequence[Fix]
) -> Iterator[str]:
    """What no change that Splice could try would mend."""
    forest, wanted = state.forest, demand(request)
    for name, amount in wanted.items():
        there = state.units_each(name) or forest.having([HAS_FREE + name])
        if not (there or any(name in provider.inventories for provider in forest.providers.values())):
            advice = "check the name, or select such devices in an agent's configuration"
            yield f"No host has any {name}: {advice}.{vgpu.nearest(name, state.classes_offered())}"
        elif not (fixes or forest.shared(name)) and trees:
            size = remedies.Sizes()
            sizes = (size(forest.trees[number], name) for number in trees)
            if (most := max(takewhile_inclusive(amount.__gt__, sizes))) < amount:
                which = f"{_first(state, trees)} has no" if len(trees) == 1 else "none of these hosts has"
                none = f"{which} {name}." if len(trees) == 1 else f"None of these hosts has any {name}."
                yield f"Even when empty, {which} more than {most} {name}." if most else none
    for traits in {each for group in request.groups for each in group.required} if not fixes else ():
        if not forest.having(traits):
            yield f"No provider has {' or '.join(sorted(traits))}."
    if misses and (host := state.host_with_root(misses[0].provider)):
        willing = replace(host, drained=False, silent=False)
        for deployable in offering.deployables_of(state, host):
            device, report = state.devices[deployable.device], deployable.report
            blocked = union(each.slots for each in report.obstacles) & offering.offline(state, deployable, False)
            broken = blocked or offering.hindrance(state, replace(device, disabled=False), willing)
            if broken and any(name in wanted for name, _ in budget_of(state, deployable.provider).shapes):
                name = state.name_of(device)  # the host's own words may name another project's guest
                yield f"A device of {host.name} is withheld. An admin can see why with `splice device show {name}`."
                return


def _agreed(reason: str, count: int) -> str:
    verb, _, rest = reason.partition(" ")
    return f"{'has' if verb == 'have' else 'is'} {rest}" if count == 1 else reason


def _text(found: Explanation, only: Host | None, avoid: Host | None) -> str:
    if only:
        lines = [f"{only.name} {'fits' if found.fitting else 'does not fit'} {found.subject}."]
        lines += [f"  It {fall.reason}{f' (it has {fall.most})' if fall.most else ''}" for fall in found.falls]
    else:
        some = "1 host fits" if found.fitting == 1 else f"{found.fitting} hosts fit"
        such = f", such as {found.example}" if found.fitting > 1 else f": {found.example}" if found.fitting else ""
        head = some if found.fitting else f"No {'other ' * bool(avoid)}host fits"
        lines = [f"{head} {found.subject} ({found.looked_at} looked at){such}."]
        width = max((len(str(fall.hosts)) for fall in found.falls), default=0)
        for fall in found.falls:
            most = f" (most: {fall.nearest}, with {fall.most})" if fall.most else ""
            lines.append(f"  {fall.hosts:>{width}}  {fall.reason}{most}")
    for fix in found.fixes:
        lines += [
            f"It would fit {fix.change}{'. An admin can run:' if fix.commands else '.'}",
            *(f"  {each}" for each in fix.commands),
        ]
    return "\n".join([*lines, *found.notes])
