"""The solver's brute-force twin: try every assignment, and keep those that break no rule."""

import itertools
from collections import Counter

from splice.model.provider import COMPOSITE, OWNER, SHARES, STANDALONE


def solve(providers, consumers, request):
    """Each candidate, a frozenset of (suffix, provider uuid, class or None), with what it loses of the preferences.

    An entry without a class names the provider of a group with a suffix.
    """
    everyone = {p.uuid: p for p in providers if not p.detached}
    used = Counter()
    for consumer in consumers:
        for uuid, amounts in consumer.allocations.items():
            used.update({(uuid, name): amount for name, amount in amounts.items()})

    def ancestry(p):
        return [p.uuid, *(ancestry(everyone[p.parent]) if p.parent else [])]

    def has_room(p, amounts):
        if p.budget:
            return packs(p.budget, list(Counter(amounts).elements()))
        for name, amount in amounts.items():
            i = p.inventories.get(name)
            if not i or amount % i.step_size or not i.min_unit <= amount <= i.max_unit:
                return False
            if used[p.uuid, name] + amount > (i.total - i.reserved) * i.allocation_ratio:
                return False
        return True

    def placed(group, p):
        members = [p] if group.suffix else [p, everyone[p.root]]
        if not any(all(each & set(m.aggregates) for each in group.member_of) for m in members):
            return False
        if any(group.not_member_of & set(m.aggregates) for m in members):
            return False
        return not group.in_tree or (group.in_tree in everyone and everyone[group.in_tree].root == p.root)

    def owned(group, p):
        return bool(p.budget) if group.ours else not p.guarded or frozenset([OWNER]) in group.required

    def children(top):
        return [p for p in everyone.values() if p.parent == top.uuid]

    def ways(group, reach, root):
        names = list(group.resources)
        carded = bool(group.suffix) and len(names) > 1 and request.nested

        def traits(p):
            top = everyone.get(p.parent)
            if carded and p.root == root.uuid and top and COMPOSITE in top.traits:
                return {*p.traits, *set(top.traits).difference(*(each.traits for each in children(top)))}
            return set(p.traits)

        def gives(p):
            beyond = p.guarded and frozenset([OWNER]) in group.required and STANDALONE in p.traits
            return owned(group, p) and not beyond and not group.forbidden & traits(p)

        fit = [p for p in reach if placed(group, p) and owned(group, p)]
        for top in fit if group.suffix else [None]:
            parts = children(top) if carded and top.root == root.uuid and COMPOSITE in top.traits else []
            for way in itertools.product([top, *parts] if top else fit, repeat=len(names)):
                has = {trait for p in way or [top] for trait in traits(p)}
                if (
                    all(map(gives, way or [top]))
                    and all(each & has for each in group.required)
                    and all(has_room(p, {name: group.resources[name]}) for p, name in zip(way, names, strict=True))
                ):
                    entries = [(group, p, name) for p, name in zip(way, names, strict=True)]
                    loss = sum(
                        weight for t, weight in group.preferred if has.isdisjoint([t] if isinstance(t, str) else t)
                    )
                    yield entries + [(group, top, None)] * bool(top), loss

    found = {}
    for root in everyone.values():
        traits = set(root.traits)
        if root.parent or not request.root_required <= traits or request.root_forbidden & traits:
            continue
        aggregates = {a for p in everyone.values() if p.root == root.uuid for a in p.aggregates}
        reach = [
            p
            for p in everyone.values()
            if p.root == root.uuid or (SHARES in p.traits and not p.budget and aggregates & {*p.aggregates})
        ]
        for combination in itertools.product(*(list(ways(group, reach, root)) for group in request.groups)):
            entries = [entry for way, _ in combination for entry in way]
            at = {group.suffix: p for group, p, name in entries if name is None}
            if request.isolate and len({p.uuid for p in at.values()}) < len(at):
                continue
            if not all(
                any(all(at[top].uuid in ancestry(at[other]) for other in rule) for top in rule)
                for rule in request.subtrees
            ):
                continue
            if not all(
                any(hint in q.hints and hint.startswith(one.affinity.split(":")[0] + ":") for hint in p.hints)
                for (one, p, name), (other, q, too) in itertools.product(entries, repeat=2)
                if name and too and one.affinity and one.affinity == other.affinity
            ):
                continue
            amounts = {}
            for group, p, name in entries:
                if name:
                    amounts.setdefault(p.uuid, Counter())[name] += group.resources[name]
            if not request.nested and len({everyone[p.uuid].root for _, p, _ in entries}) < len(
                {p.uuid for _, p, _ in entries}
            ):
                continue
            choosy = [
                company
                for uuid, each in amounts.items()
                for name in each.elements()
                for company, shapes in (everyone[uuid].budget.terms.companies if everyone[uuid].budget else ())
                if name in shapes
            ]
            if len({each.kin for each in choosy}) > 1 or any(each.most < len(choosy) for each in choosy):
                continue
            if all(has_room(everyone[uuid], each) for uuid, each in amounts.items()):
                candidate = frozenset((group.suffix, p.uuid, name) for group, p, name in entries)
                loss = sum(loss for _, loss in combination)
                found[candidate] = min(loss, found.get(candidate, loss))
    return found


def packs(budget, units):
    together, terms = [*units, *(hold.shape for hold in budget.holds)], budget.terms
    if terms.modes and not any(set(together) <= set(mode) for mode in terms.modes):
        return False
    if any(sum(shape in shapes for shape in together) > most for most, shapes in terms.caps):
        return False
    taken = [budget.offline, *(hold.slots for hold in budget.holds)]
    options = [[s for s in dict(budget.shapes).get(shape, ()) if not any(s & t for t in taken)] for shape in units]
    return any(not any(a & b for a, b in itertools.combinations(way, 2)) for way in itertools.product(*options))
