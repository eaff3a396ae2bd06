"""A request, restated as needs that each take one provider, in parts that do not affect each other."""

from collections import Counter
from collections.abc import Hashable, Sequence
from functools import cached_property
from itertools import groupby

from msgspec import Struct
from msgspec.structs import replace

from splice.model.company import Company, agreeable
from splice.model.forest import Forest
from splice.model.provider import OWNER
from splice.model.request import Group, Request
from splice.model.tree import BEYOND_NOVA, GUARDED, HAS_FREE, IN_TREE, OF_ROOT, OF_TOP, ON_CARD, OURS

Pick = tuple[int, ...]  # a provider's position for each need
Masks = Sequence[int]  # by need: the positions that may serve it
ISOLATION = "isolation"  # behaves as a class of which every provider has one
PREFERENCE = "preference"
Likes = tuple[tuple[frozenset[str], int], ...]  # one mark of a set, or else this loss


class Bond(Struct, frozen=True):
    """What the needs of one group must offer between them."""

    suffix: str
    covers: tuple[frozenset[str], ...]  # one mark of each set is on some provider that gives resources


class Wish(Struct, frozen=True):
    """The needs of one group that has preferences."""

    needs: list[int]
    likes: Likes


class Need(Struct, frozen=True):
    """What one provider must offer. Equal needs can swap providers."""

    resources: tuple[tuple[str, int], ...]
    marks: frozenset[frozenset[str]]  # one mark of each set
    barred: frozenset[str]
    subtrees: tuple[int, ...]  # the request's subtree rules that it is under
    granular: bool
    likes: Likes = ()
    bond: Bond | None = None
    affinity: str = ""

    @property
    def component(self) -> bool:
        """Whether it takes one class on the card of a need without resources, which `mappings` names instead."""
        return bool(self.bond and self.bond.suffix and self.resources)


class Part(Struct, eq=False, dict=True, weakref=True):
    """Needs that must be placed together. Equal ones are adjacent, and positions count from the part's first."""

    needs: list[Need]
    repeats: list[bool]  # whether a need equals the one before
    contested: list[str]  # what several of the needs draw on
    draws: list[list[tuple[int, int]]]  # by need: (position in `contested`, amount)
    covers: list[tuple[list[int], frozenset[str]]]  # one of the marks must be on the provider of one of the needs
    subtrees: list[list[int]]
    cards: list[tuple[int, list[int]]]  # a need, and those that must be on its provider or that one's components
    affinities: list[tuple[str, list[int]]]  # each with the needs that must share such a link
    wishes: list[Wish]  # all are in the first part
    rivalry: bool  # whether the needs ask for different shapes of one budget
    companies: list[tuple[str, Company]]  # what the classes that they ask for may demand of each other
    lone: bool  # whether they may use only one provider of the tree

    @cached_property
    def plain(self) -> bool:
        """Whether any providers will do, if each is in its need's mask and none is used twice."""
        rules = self.covers, self.subtrees, self.cards, self.affinities, self.wishes, self.companies
        return not (any(rules) or self.lone or self.rivalry)


class Plan:
    def __init__(self, request: Request, forest: Forest) -> None:
        self.request = request
        asked = [(need, group.suffix) for group in request.groups for need in _needs(group, request, forest)]
        demand = Counter(name for need, _ in asked for name, _ in need.resources)
        rivals = forest.rivals_among(frozenset(demand))
        companies = [(name, company) for name in demand for company in forest.companies(name) if request.companies]
        choosy = {name for name, _ in companies}
        count = sum(amount for need, _ in asked for name, amount in need.resources if name in choosy)
        if count < 2 or agreeable([company for _, company in companies], count):
            choosy = set()

        def ties(need: Need) -> set[Hashable]:
            names = {name for name, _ in need.resources}
            found: set[Hashable] = {*names, *need.subtrees, *(each for each in rivals if each & names)}
            if choosy & names:
                found.add(Company)
            if need.granular and request.isolate:
                found.add(ISOLATION)
            if need.bond:
                found.add(need.bond)
            if need.affinity:
                found.add(("affinity", need.affinity))
            if need.likes:
                found.add(PREFERENCE)
            return found if request.nested else {*found, "lone"}

        suffixes: dict[Need, list[str]] = {}
        for need, suffix in asked:
            suffixes.setdefault(need, []).append(suffix)
        clusters: list[tuple[set[Hashable], list[Need]]] = []
        for need in suffixes:
            links, members = ties(need), [need]
            for other in [cluster for cluster in clusters if cluster[0] & links]:
                clusters.remove(other)
                links, members = links | other[0], other[1] + members
            clusters.append((links, members))

        self.parts: list[Part] = []
        self.suffixes: list[str] = []  # of each need's group, in the order of a pick
        for links, members in sorted(clusters, key=lambda cluster: PREFERENCE not in cluster[0]):
            # The most constrained go first, and the longest run of equals last, where it is counted and not searched.
            members.sort(key=lambda need: (not need.subtrees, len(suffixes[need])))
            needs = [need for need in members for _ in suffixes[need]]
            self.suffixes += [suffix for need in members for suffix in suffixes[need]]
            rivalry = any(each in links for each in rivals)
            self.parts.append(_part(needs, request, rivalry, companies if Company in links else []))
        self.needs = [need for part in self.parts for need in part.needs]
        runs = [list(run) for _, run in groupby(range(len(self.needs)), self.needs.__getitem__)]
        self.equal_runs = [(run[0], run[-1] + 1) for run in runs if len(run) > 1]


def _needs(group: Group, request: Request, forest: Forest) -> list[Need]:
    place, outside = set(group.member_of), set(group.not_member_of)
    if not group.suffix:  # the provider meets every member_of, or else its root does
        place = {own.union(OF_ROOT + name for name in roots) for own in place for roots in place}
        outside.update(OF_ROOT + name for name in group.not_member_of)
    if group.in_tree:
        place.add(frozenset([IN_TREE + forest.root_of(group.in_tree)]))
    marks, barred = {frozenset([OURS])} if group.ours else set(), set(group.forbidden)
    if not group.ours and frozenset([OWNER]) not in group.required and forest.has(GUARDED):
        barred.add(GUARDED)
    if frozenset([OWNER]) in group.required and forest.has(BEYOND_NOVA):
        barred.add(BEYOND_NOVA)
    resources = sorted(group.resources.items())
    subtrees = tuple(number for number, suffixes in enumerate(request.subtrees) if group.suffix in suffixes)
    likes = tuple((frozenset([mark]) if isinstance(mark, str) else mark, weight) for mark, weight in group.preferred)
    whole = Need(tuple(resources), frozenset(marks | place), frozenset(barred | outside), subtrees, bool(group.suffix))
    whole = replace(whole, affinity=group.affinity)
    if len(resources) > 1 and not group.suffix:
        bond = Bond("", group.required) if group.required or likes else None
        return [replace(whole, resources=(each,), likes=likes, bond=bond) for each in resources]
    if len(resources) > 1 and request.nested and all(forest.has(HAS_FREE + ON_CARD + n) for n, _ in resources):
        bond = Bond(group.suffix, tuple(map(_or_of_top, group.required)))
        likes = tuple((_or_of_top(each), weight) for each, weight in likes)
        part = Need((), frozenset(marks), _or_of_top(group.forbidden) | barred, (), False, likes, bond, group.affinity)
        top = replace(whole, resources=(), barred=frozenset(outside | (barred & {GUARDED})), bond=bond)
        return [top, *(replace(part, resources=(each,)) for each in resources)]
    return [replace(whole, marks=whole.marks.union(group.required), likes=likes)]


def _or_of_top(traits: frozenset[str]) -> frozenset[str]:
    return traits.union(OF_TOP + trait for trait in traits)


def _part(needs: list[Need], request: Request, rivalry: bool, companies: list[tuple[str, Company]]) -> Part:
    bonded: dict[Bond, list[int]] = {}  # the needs that take resources
    for i, need in enumerate(needs):
        if need.bond and need.resources:
            bonded.setdefault(need.bond, []).append(i)
    wishes = [Wish(each, needs[each[0]].likes) for each in bonded.values() if needs[each[0]].likes]
    wants = [[*need.resources, *[(ISOLATION, 1)] * (need.granular and request.isolate)] for need in needs]
    contested = [name for name, n in Counter(name for want in wants for name, _ in want).items() if n > 1]
    rules = [[i for i, need in enumerate(needs) if number in need.subtrees] for number in range(len(request.subtrees))]
    affinities: dict[str, list[int]] = {}
    for i, need in enumerate(needs):
        if need.affinity and need.resources:
            affinities.setdefault(need.affinity, []).append(i)
    return Part(
        needs=needs,
        repeats=[i > 0 and need == needs[i - 1] for i, need in enumerate(needs)],
        contested=contested,
        draws=[[(contested.index(name), amount) for name, amount in want if name in contested] for want in wants],
        covers=[(each, cover) for bond, each in bonded.items() for cover in bond.covers],
        subtrees=[rule for rule in rules if len(rule) > 1],
        cards=[(i, bonded[need.bond]) for i, need in enumerate(needs) if need.bond and not need.resources],
        affinities=list(affinities.items()),
        wishes=wishes + [Wish([i], need.likes) for i, need in enumerate(needs) if need.likes and not need.bond],
        rivalry=rivalry,
        companies=companies,
        lone=not request.nested,
    )
