"""One owner, whatever races or is killed."""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from uuid import uuid4

import pytest

from splice.client import Client
from splice.model.errors import NoFit, Unavailable
from tests.harness import Server, until

CLIENTS = 32


def race(server, act):
    start = threading.Barrier(CLIENTS)

    def run(number):
        with Client(server.url, server.token) as client:
            start.wait()
            return act(client, number)

    with ThreadPoolExecutor(CLIENTS) as pool:
        return list(pool.map(run, range(CLIENTS)))


def ask(client, uuid=None):
    try:
        return client.create_request("one", uuid=uuid)
    except NoFit:
        return None


def addresses(requests):
    return [request.bindings[0].handle.address for request in requests if request]


@pytest.fixture(params=[1, 3], ids=lambda workers: f"{workers}-workers")
def site(request, tmp_path):
    with Server(tmp_path, "--workers", request.param) as server, server.simulate("gpu") as agent:
        server.admin.create_profile("one", [{"resources:PGPU": 1}])
        until(lambda: server.all_free(1))
        until(lambda: server.log.read_text().count("is ready") == request.param)
        yield server, agent
        assert "Traceback" not in server.log.read_text() + agent.log.read_text()


def test_32_clients_racing_for_8_gpus_get_exactly_8_all_different(site):
    server, _ = site
    won = addresses(race(server, lambda client, _: ask(client)))
    assert len(won) == len(set(won)) == 8


@pytest.mark.parametrize("victim", ["server", "agent"])
def test_kill_9_during_a_race_loses_no_acknowledged_binding_and_leaks_nothing(site, victim):
    server, agent = site
    process = server if victim == "server" else agent
    restarted, kept, releases = threading.Event(), threading.Event(), threading.Semaphore(0)

    def persist(call, *arguments):
        for _ in range(2000):
            try:
                return call(*arguments)
            except Unavailable:
                time.sleep(0.05)
        raise AssertionError("the server never came back")

    def churn(client, number):
        """Take and release until the victim is back. Keep the last grant, and every eighth client's first."""
        deadline = time.monotonic() + 180
        while True:
            assert time.monotonic() < deadline, "no GPU came back from cleaning"
            request = persist(ask, client, uuid4())
            if request and (restarted.is_set() or number % 8 == 0):
                kept.set()
                return request
            if request:
                assert persist(client.request, request.uuid).bindings == request.bindings
                while request.uuid in [each.uuid for each in persist(client.requests)]:
                    with suppress(Unavailable):
                        client.delete_request(request.uuid)
                releases.release()
            elif restarted.is_set() and kept.is_set():  # all eight may be in cleaning just after the restart
                return None
            else:
                time.sleep(random.random() / 100)

    def kill():
        try:
            for _ in range(2):
                for _ in range(10):
                    assert releases.acquire(timeout=60)
                process.kill()
                until(lambda: victim == "agent" or server.port_is_free())
                process.start()
        finally:
            restarted.set()

    with ThreadPoolExecutor(1) as killer:
        killing = killer.submit(kill)
        held = [request for request in race(server, churn) if request]
        killing.result()

    assert max(Counter(addresses(held)).values()) == 1
    assert {(r.uuid, r.bindings) for r in server.admin.requests()} == {(r.uuid, r.bindings) for r in held}
    until(lambda: server.admin.host("gpu-1").free["PGPU"] == 8 - len(held))
    usage = server.http("GET", "/placement/usages?project_id=admin&consumer_type=all").body["usages"]["all"]
    assert usage == {"PGPU": len(held), "consumer_count": len(held)}
    for request in held:
        server.admin.delete_request(request.uuid)
    until(lambda: server.all_free(1))
