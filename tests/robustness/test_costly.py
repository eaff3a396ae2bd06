"""A costly query holds nobody else up, and gets the answer that it would have got."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from uuid import uuid4

import psutil
import pytest

from splice.api.copies import Copies
from splice.ledger import allocations, inventories, providers
from splice.ledger.allocations import Claim
from splice.ledger.state import Ledger
from splice.model.errors import NoFit
from splice.model.provider import Inventory
from splice.model.request import Group, Request
from splice.solver import effort
from splice.solver.candidates import chosen, solve
from splice.store.database import Database
from splice.store.store import Store
from tests.harness import until

# Even amounts in odd bins, with one unit too few once each bin's last is lost. No counting shows that.
AMOUNTS = [4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 2, 2, 6, 10]
BINS = [27, 29, 31, 33, 35, 37, 41]
CANDIDATES = "GET /placement/allocation_candidates?group_policy=none&limit=1&"


@pytest.fixture(scope="module")
def hard(world):
    shapes = [[{"resource_class": "CUSTOM_BIN", "placements": [1 << n for n in range(size)]}] for size in BINS]
    parts = [{"key": str(n), "shapes": each} for n, each in enumerate(shapes)]
    report = {"name": "bins", "devices": [{"address": "a", "kind": "other", "driver": "pci", "deployables": parts}]}
    assert world.send("PUT /v1/agent/report", report, world.permitted("/agent/")).status == 204
    world.admin.create_profile("hard", [{"resources:CUSTOM_BIN": amount} for amount in AMOUNTS])
    return CANDIDATES + "&".join(f"resources{n + 1}=CUSTOM_BIN:{amount}" for n, amount in enumerate(AMOUNTS))


@contextmanager
def copy_at_work(world, path, body=None):
    """The process that has taken a request over, and the reply to come."""
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(world.server.http, *path.split(), body)
        yield until(psutil.Process(world.server.process.pid).children, pause=0.002)[0], reply


@pytest.mark.parametrize("kind", ["read", "write"])
def test_others_are_served_while_a_search_runs_into_its_deadline(world, hard, kind):
    call = [hard] if kind == "read" else ["POST /v1/requests", {"profile": "hard"}]
    with copy_at_work(world, *call) as (copy, reply):
        copy.suspend()
        world.admin.delete_request(world.admin.create_request("one").uuid)
        assert world.send(CANDIDATES + "resources=PGPU:1").json()["allocation_requests"]
        assert not reply.done()
        copy.resume()
    assert reply.result().status == 400 and "took over 2 s" in str(reply.result().body)
    assert psutil.Process(world.server.process.pid).children() == []


def test_a_killed_search_is_a_clear_refusal(world, hard):
    with copy_at_work(world, hard) as (copy, reply):
        copy.send_signal(signal.SIGKILL)
    assert reply.result().status == 503 and "was killed" in str(reply.result().body)


@pytest.mark.parametrize("rival", [False, True])
def test_a_rehearsed_write_takes_only_what_is_still_free(tmp_path, monkeypatch, rival):
    monkeypatch.setattr(effort, "SLICE", -1)  # every search is costly
    state, runs = Ledger(store := Store(Database(f"sqlite:///{tmp_path}/db")), lambda: 0), []
    server, forked, go = os.getpid(), tmp_path / "forked", tmp_path / "go"

    def build():
        for name in "ab":
            inventories.replace_all(state, providers.create(state, name, name).uuid, {"PGPU": Inventory(1)})

    def claim(uuid):
        allocations.allocate(state, [Claim(str(uuid4()), "p", "u", {uuid: {"PGPU": 1}})])
        return uuid

    def take():
        runs.append(None)
        if os.getpid() != server:
            forked.touch()
            until(go.exists)
        if not (found := solve(state.forest, Request((Group("", {"PGPU": 1}),)), 1).candidates):
            raise NoFit("None is left.")
        return claim(chosen(found[0])[0].uuid)

    async def story():
        aside = Copies()
        await store.write(build)
        first = asyncio.create_task(aside.write(store, take))
        await asyncio.to_thread(until, forked.exists)
        if rival:
            await store.write(claim, "a")
        go.touch()
        assert await first == "ab"[rival]
        assert len(runs) == 2 + rival  # the first try, the stale answer if any, and the good one
        assert rival or await aside.write(store, take) == "b"
        with pytest.raises(NoFit, match="None is left"):
            await aside.write(store, take)

    asyncio.run(story())
    assert state.forest.used == {"a": {"PGPU": 1}, "b": {"PGPU": 1}}
