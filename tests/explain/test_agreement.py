"""On random worlds, with sharing, composites, links and vGPU rules, an explanation agrees with the solver."""

import asyncio
import random
from collections import Counter
from contextlib import suppress

from splice.devices import explaining
from splice.devices.state import State
from splice.ledger import inventories, names, providers
from splice.model.errors import SpliceError
from splice.model.provider import COMPOSITE, SHARES, Inventory
from splice.model.request import Group, Request
from splice.solver import refusal
from splice.solver.candidates import solve
from splice.store.database import Database
from splice.store.store import Store
from tests.solver.test_twin import change, random_request

SEEDS = 12


async def run(seed, folder):
    rng, store, seen = random.Random(seed), Store(Database(f"sqlite:///{folder}/{seed}.db")), Counter()
    state = State(store, lambda: 0.0, False)
    await store.write(names.ensure, state, state.traits, COMPOSITE)
    for step in range(50):
        with suppress(SpliceError):
            await store.write(change, state, rng, step)
        request = random_request(rng, list(state.providers.rows))
        found = explaining.explain(state, explaining.raw(state, request, "it"))
        assert found.fits == bool(solve(state.forest, request, 1).candidates), (seed, request, found.text)
        assert found.looked_at <= len(state.forest.trees) and all(fix.change for fix in found.fixes), (seed, found.text)
        pools = {each.name for each in state.providers.all() if SHARES in each.traits}
        assert {fix.host for fix in found.fixes} - pools <= {miss.host for miss in found.misses}, (seed, found)
        seen.update(fits=found.fits, mended=bool(found.fixes))
    store.database.close()
    return seen


def test_it_says_that_something_fits_exactly_when_there_is_a_candidate(tmp_path):
    seen = sum((asyncio.run(run(seed, tmp_path)) for seed in range(SEEDS)), Counter())
    assert seen["fits"] > 100 and seen["mended"] > 100, seen


def test_an_explanation_that_runs_out_of_time_says_so(tmp_path, monkeypatch):
    async def ask():
        store = Store(Database(f"sqlite:///{tmp_path}/slow.db"))
        state = State(store, lambda: 0.0, False)
        await store.write(providers.create, state, "p", "p")
        await store.write(inventories.replace_all, state, "p", {"VCPU": Inventory(4)})
        store.database.close()
        return explaining.explain(state, explaining.raw(state, Request((Group("", {"VCPU": 2}),)), "it"))

    monkeypatch.setattr(refusal, "DEADLINE", -1)
    found = asyncio.run(ask())
    assert [fall.reason for fall in found.falls] == ["is not yet searched"] and "cut short" in found.text
