"""Which hosts fall at each step of a request, and the least that would have to be left out of it."""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import chain, repeat

from msgspec import Struct
from msgspec.structs import replace
from pyroaring import BitMap

from splice.model.company import Company, clash
from splice.model.forest import Forest
from splice.model.request import Request
from splice.model.tree import HAS_FREE
from splice.solver import effort
from splice.solver.candidates import DEADLINE, TooBroad, solve
from splice.solver.knobs import NOT_ALLOWED, Dissection, Knob, Question, Step, Variant, Ways, demand
from splice.solver.survey import Look, Survey
from splice.solver.tiers import best_tier

SAMPLE = 12  # of the hosts that fell at a step, how many are tried with a change that is not that step's own
MOST_KNOBS = 24
_GRACE = 0.045  # seconds beyond the allowance: beginning again in a copy of the process costs more than that
_SECONDS_EACH = 2e-6  # about what a tree costs a search


class Fallen(Struct):
    reason: str
    trees: BitMap
    nearest: BitMap  # some of them
    most: int | None = None
    step: Step | None = None


class Inquiry:
    """Puts questions about some of a forest's trees to the solver. Changes nothing."""

    def __init__(self, forest: Forest, trees: BitMap, began: float = 0) -> None:
        self.forest, self.trees = forest, trees
        self.free, self._enough = cache(self._free), cache(self._having_enough)
        self._began = began or time.monotonic()

    def about(self, forest: Forest, trees: BitMap) -> Inquiry:
        """One about another forest, which shares this one's time."""
        return Inquiry(forest, trees, self._began)

    def _tick(self, ahead: float = 0) -> None:
        now = time.monotonic()
        effort.expect(now + ahead - self._began - _GRACE)
        if now > self._began + DEADLINE:
            raise TooBroad("The explanation took too long.")

    def _fitting(self, way: Request, trees: BitMap) -> BitMap:
        self._tick(ahead=len(trees) * _SECONDS_EACH)
        way = replace(way, groups=tuple(replace(group, preferred=()) for group in way.groups))
        survey = Survey(way, self.forest)

        @cache
        def fits(own: Look, pool: Look | None) -> bool:
            grounds = survey.grounds(own, pool)
            return grounds is not None and all(map(best_tier, survey.plan.parts, grounds, repeat(self._tick)))

        listed = [self.forest.trees[number] for number in survey.shortlist() & trees]
        return BitMap([tree.number for tree, look in zip(listed, survey.looks(listed), strict=True) if fits(*look)])

    def _free(self, name: str) -> dict[int, int]:
        """By tree, at least as much of a class as one consumer can get from its own providers."""
        trees = self.forest.trees
        return {n: trees[n].stock[name].total for n in self.forest.having([HAS_FREE + name]) & self.trees}

    def _having_enough(self, name: str, amount: int) -> BitMap:
        return (
            self.trees if self.forest.shared(name) else BitMap([n for n, f in self.free(name).items() if f >= amount])
        )

    def _plausible(self, way: Request, among: BitMap) -> BitMap:
        for name, amount in demand(way).items():
            among = among and among & self._enough(name, amount)
        return among

    def all(self, ways: Ways, among: BitMap) -> BitMap:
        found = BitMap()
        for way in ways:
            if trees := self._plausible(way, among - found):
                found |= self._fitting(way, trees)
        return found

    def some(self, ways: Ways, among: BitMap) -> BitMap:
        """Empty only if none fits."""
        options = [(way, self._plausible(way, among)) for way in ways if way.groups]
        for part in (slice(4), slice(4, 64), slice(64, None)):
            for way, trees in options:
                if trees[part] and (found := self._fitting(way, trees[part])):
                    return found
        return BitMap()

    def highest(self, ways: Callable[[int], Ways], levels: range, among: BitMap) -> tuple[int, BitMap]:
        """The last level at which some tree fits, and such trees. None of them, if there is no such level."""
        found = cache(lambda level: self.some(ways(level), among))
        if levels and not found(levels[-1]):
            levels = (
                levels[: bisect_left(levels, True, key=lambda level: not found(level))]
                if found(levels[0])
                else range(0)
            )
        return (levels[-1], found(levels[-1])) if levels else (0, BitMap())


class Funnel:
    def __init__(self, inquiry: Inquiry, question: Question, among: BitMap) -> None:
        choosy = any(map(inquiry.forest.companies, demand(question.ways[-1])))
        self._inquiry, self._parts, self.left = inquiry, Dissection(question, choosy), among
        self.fallen: list[Fallen] = []

    def run(self, hopeless: bool) -> None:
        """Fill `fallen`, and leave the trees that fit. If it is known that none does, the last step is spared."""
        inquiry, steps = self._inquiry, self._parts.steps
        for step in steps:
            if not self.left:
                break
            passed = BitMap() if hopeless and step is steps[-1] else inquiry.all(step.ways(step.top), self.left)
            if fell := self.left - passed:
                most, nearest = inquiry.highest(step.ways, range(1, step.top), fell)
                reason = step.reason + self._broken_rule(fell) if step.reason == NOT_ALLOWED else step.reason
                self.fallen.append(Fallen(reason, fell, nearest or fell[:4], most or None, step))
            self.left = passed

    def changes(self) -> Iterator[tuple[str, int]]:
        """Lazily, what to ask instead, and a tree where it fits. Dropping groups or several things is a last resort."""
        inquiry, parts, any_found = self._inquiry, self._parts, False
        knobs = parts.knobs[:MOST_KNOBS]
        hopeful = BitMap().union(*[each.nearest | each.trees[:SAMPLE] for each in self.fallen])

        def turning(knob: Knob) -> tuple[Variant, BitMap]:
            variant = Variant(knob.words, lambda n: parts.turned({knob: n}), range(knob.quantity, knob.top))
            return variant, BitMap().union(*[self._helped(each, knob) for each in self.fallen])

        for variant, among in chain(
            (turning(knob) for knob in knobs if not knob.quantity),
            zip(chain(parts.question.variants, parts.one_by_one()), repeat(hopeful)),
            (turning(knob) for knob in knobs if knob.quantity),
        ):
            level, found = inquiry.highest(variant.ways, variant.levels, among) if among else (0, among)
            if found:
                any_found = True
                yield variant.words(level), found[0]
        if not any_found:
            yield from self._several_changes(sorted(knobs, key=lambda knob: not knob.quantity), hopeful)

    def _helped(self, fallen: Fallen, knob: Knob) -> BitMap:
        assert fallen.step
        if knob is fallen.step.own:
            return fallen.trees
        return fallen.nearest | fallen.trees[:SAMPLE] if knob in fallen.step.others else BitMap()

    def _several_changes(self, knobs: list[Knob], among: BitMap) -> Iterator[tuple[str, int]]:
        """Turn every knob down, then each back up as far as it goes, the devices first."""
        inquiry, parts, levels = self._inquiry, self._parts, dict[Knob, int]()

        def at(knob: Knob, level: int) -> Ways:
            return parts.turned({each: n for each, n in (levels | {knob: level}).items() if n < each.top})

        for kept in [knob for knob in knobs if knob.quantity and not knob.low] or knobs[:1]:  # some devices stay
            levels = {knob: knob.low for knob in knobs} | {kept: kept.quantity}
            if found := inquiry.some(at(kept, kept.quantity), among):
                for knob in knobs:
                    level, better = inquiry.highest(partial(at, knob), range(levels[knob] + 1, knob.top + 1), among)
                    if better:
                        levels[knob], found = level, better
                yield ", and ".join(knob.words(n) for knob, n in levels.items() if n < knob.top), found[0]
                return

    def _broken_rule(self, trees: BitMap) -> str:
        forest = self._inquiry.forest
        root = forest.trees[trees[0]].providers[0].uuid
        for way in self._parts.turned({}):
            groups = tuple(replace(group, in_tree=root) if group.suffix else group for group in way.groups)
            answer = solve(forest, replace(way, groups=groups, companies=False), 1)
            units = Counter[tuple[str, Company]]()
            for _, provider, amounts in answer.allocations(answer.candidates[0]) if answer.candidates else ():
                for name, amount in amounts.items():
                    if provider.budget and (company := provider.budget.terms.company(name)):
                        units[name, company] += amount
            if rule := clash(units):
                return f": {rule}"
        return ""
