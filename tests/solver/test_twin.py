"""On random worlds that keep changing, the solver equals its twin, and the ledger accepts all that it offers."""

import asyncio
import random
from collections import Counter
from contextlib import suppress

import pytest
from more_itertools import unique_everseen
from msgspec.structs import replace

from splice.ledger import allocations, budgets, inventories, names, providers
from splice.ledger.allocations import Claim
from splice.ledger.state import Ledger
from splice.model.budget import Budget, Terms
from splice.model.company import Company
from splice.model.errors import SpliceError
from splice.model.provider import COMPOSITE, OWNER, SHARES, STANDALONE, Inventory
from splice.model.request import Group, Request
from splice.solver.candidates import solve
from splice.store.database import Database
from splice.store.store import Store
from tests.solver import twin

CLASSES = ["VCPU", "VGPU", "FPGA"]
TRAITS = ["HW_CPU_X86_AVX2", "HW_NUMA_ROOT", OWNER]
AGGREGATES = ["a", "b", "c"]
LINKS = ["nvlink:a", "nvlink:b", "nvlink:c", "switch:a", "switch:b", "numa:0", "nic:"]
AFFINITIES = ["nvlink", "nvlink", "switch", "numa", "numa:other"]
BUDGETS = [
    (("VGPU", (1, 2, 4, 8)), ("FPGA", (3, 12))),
    (("VGPU", (1, 2, 4)), ("FPGA", (7,))),
    (("VCPU", (1, 2, 4, 8)), ("VGPU", (3, 12)), ("FPGA", (6,))),
    (("VGPU", (1, 2)),),
]


def some(rng, items, chance):
    return [item for item in items if rng.random() < chance]


def random_terms(rng):
    modes = rng.choice([(), (), (("VGPU",), ("VCPU", "FPGA")), (("VGPU", "VCPU"), ("FPGA",))])
    caps = tuple((rng.randint(1, 3), tuple(some(rng, CLASSES, 0.7))) for _ in range(rng.randint(0, 2)))
    companies = tuple((Company(rng.choice("xxy"), rng.choice([1, 2, 3, 9])), (n,)) for n in some(rng, CLASSES, 0.7))
    return Terms(modes, caps, companies)


def dress(tx, rng, uuid):
    sharing = rng.random() < 0.12
    providers.set_traits(tx, uuid, some(rng, TRAITS, 0.45) + [SHARES] * sharing + some(rng, [COMPOSITE], 0.25))
    providers.set_aggregates(tx, uuid, some(rng, AGGREGATES, 0.7 if sharing else 0.3), None)
    if not tx.providers[uuid].budget:
        units = [1] * 8 + [2]
        stock = {
            name: Inventory(
                rng.choice([1, 1, 2, 3, 4, 9]), 0, rng.choice(units), rng.choice([2, 3, 99]), rng.choice(units),
                rng.choice([1.0, 1.0, 1.5]),
            )
            for name in some(rng, CLASSES, 0.65)
        }  # fmt: skip
        inventories.replace_all(tx, uuid, stock)


def change(tx, rng, serial):
    known = [p.uuid for p in tx.providers.all() if not p.detached]
    draw = rng.uniform(0.1 * (len(known) > 7), 1) if len(known) > 6 else 0
    if draw < 0.1:
        parent = rng.choice(known) if known and rng.random() < 0.75 else None
        provider = providers.create(tx, f"p{serial}", f"p{serial}", parent)
        if rng.random() < 0.4:
            tx.providers.put(replace(provider, budget=Budget(()), guarded=rng.random() < 0.3))
            traits, terms = some(rng, [STANDALONE], 0.3), random_terms(rng) if rng.random() < 0.7 else Terms()
            offline, hints = rng.choice([0, 0, 0, 1, 8]), some(rng, LINKS, 0.5)
            budgets.describe(tx, provider.uuid, rng.choice(BUDGETS), traits, offline, terms, hints)
        dress(tx, rng, provider.uuid)
    elif draw < 0.5:
        dress(tx, rng, rng.choice(known))
    elif draw < 0.7:
        providers.update(tx, uuid := rng.choice(known), uuid, rng.choice([None, *known]))
    elif draw < 0.8:
        providers.delete(tx, rng.choice(known))
    elif tx.consumers.rows:
        allocations.deallocate(tx, rng.choice(tx.consumers.all()).uuid)


def random_request(rng, known):
    affinity = rng.choice(AFFINITIES) if rng.random() < 0.25 else ""

    def group(suffix):
        classes = rng.sample(CLASSES, rng.choice([1, 1, 1, 2] if suffix else [1, 2, 3]))

        def sets(items, chance):
            return tuple(frozenset(rng.sample(items, rng.randint(1, 2))) for _ in range(2) if rng.random() < chance)

        return Group(
            suffix, {name: rng.choice([1, 1, 1, 2]) for name in classes}, sets(TRAITS, 0.15),
            frozenset(some(rng, TRAITS, 0.03)), sets(AGGREGATES, 0.08), frozenset(some(rng, AGGREGATES, 0.02)),
            rng.choice(known) if rng.random() < 0.04 else None, rng.random() < 0.04,
            tuple((trait, rng.randint(1, 3)) for trait in some(rng, TRAITS, 0.15)),
            affinity if rng.random() < 0.7 else "",
        )  # fmt: skip

    groups = []
    for number in range(rng.choice([0, 1, 2, 3, 3, 4])):
        groups.append(
            replace(groups[-1], suffix=f"_{number}") if groups and rng.random() < 0.5 else group(f"_{number}")
        )
    suffixes = [each.suffix for each in groups]
    subtrees = [
        frozenset(rng.sample(suffixes, rng.randint(2, len(suffixes)))) for _ in suffixes[1:3] if rng.random() < 0.3
    ]
    if subtrees and rng.random() < 0.5:
        groups.append(replace(group("_top"), resources={}))
        subtrees[0] |= {"_top"}
    if not groups or (len(groups) < 4 and rng.random() < 0.5):
        groups.append(group(""))
    roots = frozenset(some(rng, TRAITS[:1], 0.1)), frozenset(some(rng, TRAITS[1:], 0.05))
    return Request(tuple(groups), rng.random() < 0.3, *roots, tuple(subtrees), bool(subtrees) or rng.random() < 0.8)


def entries(answer, candidate):
    return frozenset(
        (suffix, provider.uuid, name)
        for need, (suffix, provider, amounts) in zip(answer.plan.needs, answer.allocations(candidate), strict=True)
        for name in [*amounts, *[None] * (bool(suffix) and not need.component)]
    )


def without_swaps(candidates, request):
    """Less those that only swap the providers of equal groups."""
    kinds = {group.suffix: repr(replace(group, suffix="")) for group in request.groups}
    return unique_everseen(candidates, lambda each: tuple(sorted((kinds[s], p, name or "") for s, p, name in each)))


class Undo(Exception):
    pass


async def run(seed, folder):
    rng, store = random.Random(seed), Store(Database(f"sqlite:///{folder}/{seed}.db"))
    ledger, offered, asked = Ledger(store, lambda: 0.0), Counter(), []
    await store.write(names.ensure, ledger, ledger.traits, COMPOSITE)

    def claim(name, answer, candidate):
        amounts = {}
        for _, provider, wanted in answer.allocations(candidate):
            if wanted:
                amounts.setdefault(provider.uuid, Counter()).update(wanted)
        return Claim(name, "project", "user", {uuid: dict(each) for uuid, each in amounts.items()})

    def try_and_undo(each):
        allocations.allocate(ledger, [each])
        raise Undo

    for step in range(70):
        with suppress(SpliceError):
            await store.write(change, ledger, rng, step)
        if step < 7:
            continue
        if asked and step % 3 == 0:  # a plan that is used again must follow the world
            again = asked[step * 7 % len(asked)]
            answer = solve(ledger.forest, again, None, float)
            expected = twin.solve(ledger.providers.all(), ledger.consumers.all(), again)
            assert {entries(answer, each) for each in answer.candidates} == set(expected), again
        request = random_request(rng, list(ledger.providers.rows))
        asked += [request] * (len(request.groups) < 3)
        answer = solve(ledger.forest, request, None, float)  # a stopped clock: a busy machine is no fault
        found = [entries(answer, each) for each in answer.candidates]
        expected = twin.solve(ledger.providers.all(), ledger.consumers.all(), request)
        assert len(found) == len(set(found)), request
        assert set(found) == set(expected), request
        losses = [expected[each] for each in without_swaps(found, request)]
        assert losses == sorted(losses), request
        offered["ordered"] += len(set(losses)) > 1
        offered["linked"] += bool(found) and sum(bool(each.affinity) for each in request.groups) > 1
        offered["composite"] += any(len({p for s, p, _ in each if s == "_0"}) > 1 for each in found)
        limit = rng.randint(1, 5)
        assert solve(ledger.forest, request, limit, float).candidates == answer.candidates[:limit], request
        claims = {str(c.allocations): c for c in (claim(f"c{step}", answer, each) for each in answer.candidates)}
        outcomes = await asyncio.gather(
            *(store.write(try_and_undo, c) for c in claims.values()), return_exceptions=True
        )
        assert all(isinstance(outcome, Undo) for outcome in outcomes), outcomes
        if claims and rng.random() < 0.15:
            await store.write(allocations.allocate, ledger, [rng.choice(list(claims.values()))])
        offered["any"] += bool(found)
    store.database.close()
    return offered


@pytest.mark.parametrize("first", range(0, 60, 20))
def test_solver_equals_its_twin_and_every_candidate_can_be_claimed(first, tmp_path):
    offered = sum((asyncio.run(run(seed, tmp_path)) for seed in range(first, first + 20)), Counter())
    assert offered["any"] > 200 and offered["ordered"] > 20 and offered["composite"] > 2, offered
    assert offered["linked"] > 2, offered
