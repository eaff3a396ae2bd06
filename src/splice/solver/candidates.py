"""The solver's one entry: `solve`."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from functools import cached_property
from itertools import chain, islice, permutations, zip_longest

from more_itertools import distinct_permutations, unique_everseen
from msgspec import Struct
from msgspec.structs import replace
from pyroaring import BitMap

from splice.model.errors import Invalid
from splice.model.forest import Forest
from splice.model.provider import Amounts, Provider
from splice.model.request import Request
from splice.model.standing import Bay
from splice.model.tree import Tree
from splice.solver import preference
from splice.solver.effort import rationed
from splice.solver.plan import Part, Pick, Plan
from splice.solver.policy import PATIENCE, Rank, Ranker, on_devices
from splice.solver.search import Ground
from splice.solver.survey import Look, Survey
from splice.solver.tiers import Tier, best_tier

CEILING = 50_000  # candidates in one answer
DEADLINE = 2.0  # seconds
MAX_NEEDS = 256  # groups with a suffix, and classes of the group without
_COMPARED = 128  # picks of one host, where the rules of a request forbid the one that the policy would like

Candidate = tuple[Tree, Pick]  # positions count through the tree's pool, then the tree


class TooBroad(Invalid):
    code = "placement.query.too_broad"


class Answer(Struct):
    """Valid until the forest next changes."""

    plan: Plan
    candidates: list[Candidate]

    def allocations(self, candidate: Candidate) -> list[tuple[str, Provider, Amounts]]:
        """For each need: its group's suffix, its provider, and what it takes there."""
        return [
            (suffix, provider, dict(need.resources))
            for suffix, provider, need in zip(self.plan.suffixes, chosen(candidate), self.plan.needs, strict=True)
        ]

    def claim(self, candidate: Candidate) -> dict[str, Amounts]:
        """What it takes of each provider in all."""
        taken: dict[str, Amounts] = {}
        for _, provider, amounts in self.allocations(candidate):
            for name, amount in amounts.items():
                own = taken.setdefault(provider.uuid, {})
                own[name] = own.get(name, 0) + amount
        return taken


def chosen(candidate: Candidate) -> list[Provider]:
    tree, pick = candidate
    providers = [*tree.pool.providers, *tree.providers]
    return [providers[position] for position in pick]


@rationed
def solve(forest: Forest, request: Request, limit: int | None, clock: Callable[[], float] = time.monotonic) -> Answer:
    """Find up to `limit` candidates, or all of them. Each can be claimed as the forest stands.

    Those that lose the least of the groups' preferences come first, and equally good ones in rounds of one from each
    host. Where devices are asked for, the policy orders the hosts and chooses the first candidate of each. Candidates
    that only swap the providers of equal groups come after all others. The search is in proportion to the candidates
    returned and the hosts passed over. Raises `TooBroad` rather than return more than `CEILING` or search for longer
    than `DEADLINE`. Changes nothing.
    """
    tick = _ready(forest, request, clock)
    survey, wanted = Survey(request, forest), min(limit or CEILING + 1, CEILING + 1)
    plan = survey.plan
    stream: Iterator[Candidate] = chain.from_iterable(_rounds(forest, survey, wanted, tick))
    if not request.nested or _may_repeat(forest, plan):
        stream = _sifted(stream, plan, tick)
    candidates = list(islice(stream, wanted))
    if len(candidates) > CEILING:
        raise TooBroad(f"There are more than {CEILING} candidates. Give a `limit` of at most that.")
    return Answer(plan, candidates)


@rationed
def best_of_each(
    forest: Forest, request: Request, trees: BitMap | None, clock: Callable[[], float] = time.monotonic
) -> Answer:
    """The best candidate of each of these trees that has any, in the order of `solve`."""
    tick = _ready(forest, request, clock)
    survey = Survey(request, forest)
    among = BitMap(forest.trees) if trees is None else trees
    return Answer(survey.plan, list(chain.from_iterable(_rounds(forest, survey, len(among) + 1, tick, among))))


def merit(forest: Forest, answer: Answer, candidate: Candidate) -> Rank:
    """Less is better. It compares candidates of requests that differ only in their traits."""
    (tree, pick), plan = candidate, answer.plan
    loss = sum(
        weight
        for wish in plan.parts[0].wishes
        for marks, weight in wish.likes
        if not any(
            (tree.pool.marks.get(mark, 0) | tree.marks.get(mark, 0) << len(tree.pool.ids)) >> pick[i] & 1
            for mark in marks
            for i in wish.needs
        )
    )
    return loss, *Ranker(plan, forest, on_devices(plan, forest)).rank(tree, pick), tree.number


def _ready(forest: Forest, request: Request, clock: Callable[[], float]) -> Callable[[], None]:
    """Check the request and settle the forest. Return what the search must call at each step."""
    if sum(1 if group.suffix else len(group.resources) for group in request.groups) > MAX_NEEDS:
        raise Invalid(f"A request may have at most {MAX_NEEDS} groups.")
    if len(request.subtrees) + sum(len(group.required) for group in request.groups if not group.suffix) > MAX_NEEDS:
        raise Invalid(f"A request may have at most {MAX_NEEDS} subtree rules and traits without a suffix.")
    forest.settle()
    deadline = clock() + DEADLINE

    def tick() -> None:
        if clock() > deadline:
            raise TooBroad(f"The search took over {DEADLINE:g} s. Give a smaller `limit`, or ask for fewer groups.")

    return tick


class _Picks:
    """The picks of one tier, of all trees that look alike."""

    def __init__(self, tiers: list[Tier], grounds: list[Ground], first: Pick) -> None:
        self.tiers, self.grounds, self.loss = tiers, grounds, tiers[0].loss
        self.first = first

    def all(self) -> Iterator[Pick]:
        return _product([tier.picks for tier in self.tiers])

    @cached_property
    def worse(self) -> _Picks | None:
        if (tier := self.tiers[0].worse) is None:
            return None
        tiers = [tier, *self.tiers[1:]]
        return _Picks(tiers, self.grounds, sum([each.first for each in tiers], ()))


class _Solved(dict[tuple[Look, Look | None], _Picks | None]):
    """Solves a look when it is first asked for."""

    def __init__(self, survey: Survey, tick: Callable[[], None]) -> None:
        self._survey, self._tick = survey, tick
        self._searches: dict[tuple[Part, Ground], Tier | None] = {}

    def __missing__(self, looks: tuple[Look, Look | None]) -> _Picks | None:
        self[looks] = found = self._solve(self._survey.grounds(*looks))
        return found

    def _solve(self, grounds: list[Ground] | None) -> _Picks | None:
        if grounds is None:
            return None
        tiers = []
        first: Pick = ()
        for key in zip(self._survey.plan.parts, grounds, strict=True):
            if (tier := self._searches.get(key, False)) is False:
                tier = self._searches[key] = best_tier(*key, self._tick)
            if not isinstance(tier, Tier):
                return None
            tiers.append(tier)
            first += tier.first
        return _Picks(tiers, grounds, first)


class _Led:
    """Puts the policy's pick first."""

    def __init__(self, forest: Forest, plan: Plan, ranker: Ranker, tick: Callable[[], None]) -> None:
        self._standings, self._plan, self._ranker, self._tick = forest.standings, plan, ranker, tick
        self._known: dict[tuple[_Picks, Bay], _Picks] = {}

    def __call__(self, tree: Tree, found: _Picks) -> _Picks:
        if (led := self._known.get(key := (found, self._standings[tree.number].bay))) is None:
            self._tick()
            if self._ranker.spent > 2 * PATIENCE:
                return found
            first = self._ideal(tree, found) or self._ranker.best(tree, islice(found.all(), _COMPARED)) or found.first
            led = self._known[key] = found if first == found.first else _Picks(found.tiers, found.grounds, first)
        return led

    def _ideal(self, tree: Tree, found: _Picks) -> Pick | None:
        masks = [mask for ground in found.grounds for mask in ground.masks]
        for wish, places in zip(self._plan.parts[0].wishes, found.grounds[0].liked, strict=True):
            for place in places:  # keep to the tier, by meeting the preferences that its first pick meets
                for i in wish.needs:
                    masks[i] &= place if place >> found.first[i] & 1 else ~place
        if (ideal := self._ranker.ideal(tree, masks)) is None:
            return None
        pick: Pick = ()
        for part, ground, tier in zip(self._plan.parts, found.grounds, found.tiers, strict=True):
            needs = range(len(pick), len(pick) + len(tier.first))
            own = tuple([ideal.get(i, found.first[i]) for i in needs])
            if part.wishes:
                own = preference.in_order(part, own)
            if own != tier.first and not (part.plain and len(set(own)) == len(own)):
                only = tuple([1 << p if i in ideal else masks[i] for i, p in zip(needs, own, strict=True)])
                checked = best_tier(part, replace(ground, masks=only), self._tick)
                if not checked or checked.loss != tier.loss:
                    return None
                own = checked.first
            pick += own
        return pick


def _rounds(
    forest: Forest, survey: Survey, wanted: int, tick: Callable[[], None], only: BitMap | None = None
) -> Iterator[Iterable[Candidate]]:
    """With `only`, no more than the first candidate of each of those trees."""
    plan = survey.plan
    shortlist = survey.shortlist() if only is None else survey.shortlist() & only
    solved, unseen = _Solved(survey, tick), preference.floors(plan, forest, shortlist)
    waiting: defaultdict[int, dict[int, _Picks]] = defaultdict(dict)  # by loss, then by tree
    devices, done = on_devices(plan, forest), []
    ranker = Ranker(plan, forest, devices) if devices or plan.request.ranked else None
    lead = _Led(forest, plan, ranker, tick) if ranker and devices else None
    while unseen or waiting:
        loss = min([*unseen, *waiting])
        hosts, late, seen = list[tuple[Tree, _Picks]](), waiting.pop(loss, {}), 0
        due = unseen.pop(loss, BitMap()) | BitMap(late)
        numbers = iter(ranker.order(due, tick) if ranker else due)
        # Each batch is as large as the share of hosts that fitted so far suggests.
        while trees := [forest.trees[n] for n in islice(numbers, _batch(wanted - len(hosts), seen, len(hosts)))]:
            tick()
            seen, before = seen + len(trees), len(hosts)
            for tree, found in zip(trees, map(solved.__getitem__, survey.looks(trees)), strict=True):
                if found := late.get(tree.number, found) if late else found:
                    if found.loss != loss:
                        waiting[found.loss][tree.number] = found
                    else:
                        hosts.append((tree, lead(tree, found) if lead else found))
            yield [(tree, found.first) for tree, found in hosts[before:]]
        if only is not None:
            continue
        yield from _in_turn(hosts, lambda found: filter(found.first.__ne__, found.all()))
        done.append(hosts)
        for tree, found in hosts if plan.parts[0].wishes else ():
            if worse := found.worse:
                waiting[worse.loss][tree.number] = worse
    for hosts in done if (runs := plan.equal_runs) else ():
        yield from _in_turn(
            hosts, lambda found: chain.from_iterable(islice(_shuffles(p, runs), 1, None) for p in found.all())
        )


def _in_turn(hosts: list[tuple[Tree, _Picks]], stream: Callable[[_Picks], Iterator[Pick]]) -> Iterator[list[Candidate]]:
    """Rounds of each host's next pick."""
    columns: dict[_Picks, int] = {}
    live = [(tree, columns.setdefault(found, len(columns))) for tree, found in hosts]
    for row in zip_longest(*map(stream, columns), fillvalue=()):
        if () in row:
            live = [each for each in live if row[each[1]]]
        yield [(tree, row[column]) for tree, column in live]


def _batch(missing: int, seen: int, fitted: int) -> int:
    return max(missing * (seen + 1) // (fitted + 1) if fitted else max(missing, seen), seen // 8, 1)


def _product(parts: Sequence[Iterator[Pick]]) -> Iterator[Pick]:
    """Unlike itertools.product, reads no more of its inputs than it needs."""
    if len(parts) == 1:
        yield from copy(parts[0])
        return
    for head in _product(parts[:-1]):
        yield from map(head.__add__, copy(parts[-1]))


def _shuffles(pick: Pick, runs: Sequence[tuple[int, int]]) -> Iterator[Pick]:
    """Each order of the positions within each run, starting with `pick` itself."""
    start, stop = runs[0]
    head, run, tail = pick[:start], pick[start:stop], pick[stop:]
    orders = permutations(run) if len(set(run)) == len(run) else distinct_permutations(run)
    shuffled = (head + order + tail for order in orders)
    return chain.from_iterable(_shuffles(each, runs[1:]) for each in shuffled) if runs[1:] else shuffled


def _may_repeat(forest: Forest, plan: Plan) -> bool:
    """Whether sharing providers alone might serve the request, and so be found from several trees."""
    return all(forest.shared(name) for need in plan.needs for name, _ in need.resources)


def _sifted(candidates: Iterable[Candidate], plan: Plan, tick: Callable[[], None]) -> Iterator[Candidate]:
    def identity(candidate: Candidate) -> tuple[bytes, ...]:
        tick()
        ids = candidate[0].pool.ids + candidate[0].ids
        return tuple([ids[position] for position in candidate[1]])

    for candidate in unique_everseen(candidates, identity):
        roots = {} if plan.request.nested else {provider.uuid: provider.root for provider in chosen(candidate)}
        if len(set(roots.values())) == len(roots):
            yield candidate
