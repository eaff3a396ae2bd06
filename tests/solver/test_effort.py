"""Requests that drown a plain search are answered in few steps. The clock here counts steps, not time."""

import asyncio
import itertools
import math

import pytest

from splice.api.copies import attempt
from splice.model.forest import Forest
from splice.model.provider import OWNER, Inventory, Provider
from splice.model.request import Group, Request
from splice.solver import candidates, effort
from splice.solver.candidates import DEADLINE, TooBroad, solve
from splice.solver.choice import Chooser


def host(children):
    """Children are (name, parent, totals, traits)."""
    everyone = {"root": Provider("root", "root", "root", 0)}
    for name, parent, totals, traits in children:
        stock = {key: Inventory(total) for key, total in totals.items()}
        everyone[name] = Provider(name, name, "root", 0, parent, inventories=stock, traits=traits)
    forest = Forest(everyone)
    for provider in everyone.values():
        forest.provider_changed(None, provider)
    return forest


def devices(count, total=1, traits=lambda number: ()):
    return host([(f"d{n}", "root", {"PGPU": total}, traits(n)) for n in range(count)])


def wants(*amounts, prefix="_", **more):
    return tuple(Group(f"{prefix}{n}", {"PGPU": amount}, **more) for n, amount in enumerate(amounts))


def switches(count, with_both):
    children = []
    for n in range(count):
        children.append((f"s{n}", "root", {}, ("SWITCH",)))
        children += [(f"g{n}", f"s{n}", {"PGPU": 1}, ())] * (n < with_both or n % 2)
        children += [(f"n{n}", f"s{n}", {"NIC": 1}, ())] * (n < with_both or not n % 2)
    return host(children)


def pairs(count):
    groups = [
        group
        for n in range(count)
        for group in (
            Group(f"g{n}", {"PGPU": 1}),
            Group(f"n{n}", {"NIC": 1}),
            Group(f"s{n}", {}, (frozenset(["SWITCH"]),)),
        )
    ]
    return Request(tuple(groups), subtrees=tuple(frozenset([f"g{n}", f"n{n}", f"s{n}"]) for n in range(count)))


RARE = (frozenset(["RARE"]),)
CASES = {
    "all of 32": (devices(32), Request(wants(*[1] * 32)), 1000),
    "one too many": (devices(32), Request(wants(*[1] * 33)), 0),
    "one too many, isolated": (devices(20, 8), Request(wants(*[1] * 21), isolate=True), 0),
    "siblings in one subtree": (devices(32), Request(wants(*[1] * 12), subtrees=(frozenset(["_10", "_11"]),)), 0),
    "rare devices come first": (
        devices(30, traits=lambda n: ("RARE",) * (n < 12)),
        Request(wants(*[1] * 10) + wants(*[1] * 12, prefix="r", required=RARE)),
        1000,
    ),
    "one rare device short": (
        devices(30, traits=lambda n: ("RARE",) * (n < 11)),
        Request(wants(*[1] * 10) + wants(*[1] * 12, prefix="r", required=RARE)),
        0,
    ),
    "room in total but not in pieces": (devices(12, 5), Request(wants(*[4] * 7, *[3] * 5, *[2] * 6)), 0),
    "before nesting": (devices(32), Request(wants(*[1] * 8), nested=False), 0),
    "eight pairs": (switches(16, 8), pairs(8), 1000),
    "a ninth pair": (switches(16, 8), pairs(9), 0),
}


def steps(most):
    ticks = itertools.count()
    return lambda: next(ticks) * DEADLINE / most


@pytest.mark.parametrize("name", CASES)
def test_work_is_bounded_by_the_limit(name):
    forest, request, expected = CASES[name]
    assert len(solve(forest, request, 1000, steps(100_000 if expected else 2000)).candidates) == expected


def test_search_past_the_deadline_is_refused():
    with pytest.raises(TooBroad, match="limit"):
        solve(*CASES["eight pairs"][:2], 1000, steps(50))


def test_hosts_that_take_long_to_order_are_appraised_in_the_worker_and_only_once(monkeypatch):
    everyone, appraised, slices = {}, [], [-1, math.inf, math.inf]
    for n in range(40):
        everyone[f"h{n}"] = Provider(f"h{n}", f"h{n}", f"h{n}", 0)
        stock = {"PGPU": Inventory(50 - n)}
        everyone[f"d{n}"] = Provider(f"d{n}", f"d{n}", f"h{n}", 0, f"h{n}", inventories=stock, traits=(OWNER,))
    forest, best = Forest(everyone), Chooser.best
    for provider in everyone.values():
        forest.provider_changed(None, provider)
    monkeypatch.setattr(Chooser, "best", lambda *given: appraised.append(len(slices)) or best(*given))

    async def ask():
        effort.allowance.set(effort.Allowance(slices.pop(0)))
        return solve(forest, Request(wants(1)), 40).candidates

    async def twice():
        return await attempt(ask), await attempt(ask)

    # The allowance is first looked at among the appraisals.
    monkeypatch.setattr(candidates, "_ready", lambda forest, request, clock: forest.settle() or clock)
    first, second = asyncio.run(twice())
    assert first == second and len(first) == 40 and appraised == [2] * 40
