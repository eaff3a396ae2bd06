"""The snapshot that the solver reads: every tree, indexed, and brought up to date only where it changed."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping
from operator import attrgetter
from weakref import WeakValueDictionary

from pyroaring import BitMap

from splice.model.budget import Terms
from splice.model.company import Company
from splice.model.provider import OWNER, SHARES, Amounts, Consumer, Provider
from splice.model.standing import Policy, Standing, standing
from splice.model.tree import HAS_FREE, Pool, Tree

_ARRANGEMENT = attrgetter("root", "parent", "traits", "hints", "aggregates", "guarded", "detached")
_NONE = BitMap()
RECENT = 1024  # claims on devices, from which the policy learns what is asked for


class _Standings(dict[int, Standing]):
    """By tree number. Those of trees without devices are seldom needed, and worked out when they are."""

    def __init__(self, trees: Mapping[int, Tree]) -> None:
        self._trees = trees
        self.known, self.trees_with = BitMap(), dict[Standing, BitMap]()

    def __missing__(self, number: int) -> Standing:
        self[number] = found = standing(self._trees[number])
        self.known.add(number)
        self.trees_with.setdefault(found, BitMap()).add(number)
        return found

    def renew(self, tree: Tree) -> None:
        if old := self.pop(tree.number, None):
            self.known.remove(tree.number)
            self.trees_with[old].remove(tree.number)
            if not self.trees_with[old]:
                del self.trees_with[old]
        if OWNER in tree.marks:
            self.__missing__(tree.number)


def _terms(provider: Provider) -> object:
    return provider.budget and provider.budget.terms.companies


class Forest:
    """Tell it of each change, in any order, and call `settle` before reading its trees."""

    def __init__(self, providers: Mapping[str, Provider]) -> None:
        self.providers = providers
        self.used: dict[str, Amounts] = {}  # by provider
        self.trees: dict[int, Tree] = {}  # by number
        self.policy: Policy = "pack"
        self.standings = _Standings(self.trees)
        self.recent: OrderedDict[str, dict[str, Amounts]] = OrderedDict()  # allocations by consumer, even if gone
        self.arrivals = 0  # how many consumers have entered `recent`
        self.by_root: dict[str, Tree] = {}
        self.members: dict[str, dict[str, None]] = {}  # by root; current without `settle`
        self.rivals: Counter[frozenset[str]] = Counter()  # classes that are shapes of one budget
        self._terms: Counter[Terms] = Counter()  # of the budgets whose shapes have companies
        self.sharers: dict[str, set[str]] = {}  # by aggregate
        self._having: dict[str, BitMap] = {}  # tree numbers by mark
        self._sharing = BitMap()  # trees that hold a sharing provider
        self._pooled = BitMap()  # trees that are shared with
        self._pools: WeakValueDictionary[frozenset[str], Pool] = WeakValueDictionary()  # for as long as a tree has it
        self._no_pool = Pool(frozenset())
        self._arrangements = self._stockings = 0  # how often a tree that holds a sharing provider has changed
        self._stale: dict[str, bool] = {}  # by root: whether more than its stock changed
        self._changed: set[str] = set()  # the providers whose stock did
        self._numbers = itertools.count()

    def provider_changed(self, old: Provider | None, new: Provider | None) -> None:
        rearranged = not (old and new) or _ARRANGEMENT(old) != _ARRANGEMENT(new) or _terms(old) != _terms(new)
        for provider, sign in ((old, -1), (new, 1)):
            if provider is None or provider.detached:
                continue
            if (budget := provider.budget) and len(budget.shapes) > 1:
                self.rivals[frozenset(dict(budget.shapes))] += sign
            if budget and budget.terms.companies:
                self._terms[budget.terms] += sign
            self._stale[provider.root] = rearranged or self._stale.get(provider.root, False)
            if rearranged:
                self._enter(provider) if sign > 0 else self._leave(provider)
            else:
                self._changed.add(provider.uuid)

    def consumer_changed(self, old: Consumer | None, new: Consumer | None) -> None:
        for consumer, sign in ((old, -1), (new, 1)):
            for uuid, amounts in consumer.allocations.items() if consumer else ():
                usage = self.used.setdefault(uuid, {})
                for name, amount in amounts.items():
                    usage[name] = usage.get(name, 0) + sign * amount
                if not any(usage.values()):
                    del self.used[uuid]
                if provider := self.providers.get(uuid):
                    self._stale.setdefault(provider.root, False)
                    self._changed.add(uuid)
        if new and any(each is None or OWNER in each.traits for each in map(self.providers.get, new.allocations)):
            self.arrivals += new.uuid not in self.recent
            self.recent[new.uuid] = new.allocations
            if len(self.recent) > RECENT:
                self.recent.popitem(last=False)

    def settle(self) -> None:
        for root, rearranged in self._stale.items():
            if (tree := self.by_root.get(root)) is None:
                tree = Tree(next(self._numbers), self._no_pool)
            was_sharing, was_free = tree.number in self._sharing, tree.free()
            if rearranged:
                self._rearrange(root, tree)
            tree.restock(self.providers, self.used, self._changed)
            free = tree.free()
            self._reindex(tree, was_free - free, free - was_free)
            tree.summary = b""
            self.standings.renew(tree)
            if was_sharing or tree.number in self._sharing:
                self._arrangements += rearranged
                self._stockings += 1
        self._stale.clear()
        self._changed.clear()

    def fill(self, pool: Pool) -> Pool:
        """Bring a pool up to date. This waits for a query that needs it, because one provider may be in thousands."""
        if pool.arranged != self._arrangements:
            pool.arrange([self.providers[uuid] for uuid in sorted(pool.sharers)], self.providers)
        if pool.stocked != self._stockings:
            pool.restock(self.providers, self.used, pool.sharers)
        pool.arranged, pool.stocked = self._arrangements, self._stockings
        return pool

    def companies(self, name: str) -> list[Company]:
        """Those that a class has on any provider."""
        return list({company: None for terms, n in self._terms.items() if n and (company := terms.company(name))})

    def rivals_among(self, names: frozenset[str]) -> list[frozenset[str]]:
        """Those of these classes that are shapes of one budget."""
        return [shared for each, n in self.rivals.items() if n and len(shared := each & names) > 1]

    def has(self, mark: str) -> bool:
        return mark in self._having

    def root_of(self, uuid: str) -> str:
        """Empty if the provider is in no tree."""
        member = self.providers.get(uuid)
        return member.root if member and not member.detached else ""

    def shared(self, name: str) -> bool:
        """False only if no sharing provider has any of a class free."""
        return self.having([HAS_FREE + name]).intersect(self._sharing)

    def having(self, marks: Iterable[str]) -> BitMap:
        """The trees in which some provider has one of these marks."""
        return BitMap.union(_NONE, *[self._having.get(mark, _NONE) for mark in marks])

    def reaching(self, marks: Iterable[str]) -> BitMap:
        """At least the trees that have such a provider, or are shared with by one."""
        trees = self.having(marks)
        return trees | self._pooled if trees.intersect(self._sharing) else trees

    def _enter(self, provider: Provider) -> None:
        self.members.setdefault(provider.root, {})[provider.uuid] = None
        for aggregate in self._shared_through(provider):
            self.sharers.setdefault(aggregate, set()).add(provider.uuid)

    def _leave(self, provider: Provider) -> None:
        del self.members[provider.root][provider.uuid]
        for aggregate in self._shared_through(provider):
            self.sharers[aggregate].remove(provider.uuid)
            if not self.sharers[aggregate]:
                del self.sharers[aggregate]

    def _shared_through(self, provider: Provider) -> tuple[str, ...]:
        """The aggregates through which a provider shares. Their trees are marked for a new pool."""
        if SHARES not in provider.traits or provider.budget:  # a device is of no use to a guest on another host
            return ()
        for number in self.having(provider.aggregates):
            self._stale[self.trees[number].providers[0].uuid] = True
        return provider.aggregates

    def _rearrange(self, root: str, tree: Tree) -> None:
        members, marks = self.members.get(root, {}), tree.marks.keys()
        tree.arrange([self.providers[uuid] for uuid in members], self.providers)
        self._reindex(tree, marks - tree.marks, tree.marks - marks)
        sharers = frozenset(u for mark in self.sharers.keys() & tree.marks.keys() for u in self.sharers[mark])
        sharers = sharers.difference(members)
        tree.pool = self._pools.setdefault(sharers, Pool(sharers)) if sharers else self._no_pool
        for trees, belongs in ((self._pooled, bool(sharers)), (self._sharing, SHARES in tree.marks)):
            trees.add(tree.number) if belongs else trees.discard(tree.number)
        if members:
            self.trees[tree.number] = self.by_root[root] = tree
        else:
            self.trees.pop(tree.number, None)
            self.by_root.pop(root, None)
            self.members.pop(root, None)

    def _reindex(self, tree: Tree, lost: Iterable[str], gained: Iterable[str]) -> None:
        for mark in lost:
            self._having[mark].remove(tree.number)
            if not self._having[mark]:
                del self._having[mark]
        for mark in gained:
            if mark not in self._having:
                self._having[mark] = BitMap()
            self._having[mark].add(tree.number)
