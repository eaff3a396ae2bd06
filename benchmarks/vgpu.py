"""Time candidates and claims for two vGPUs, on 1,000 hosts of 8 A40s with 20 types each.

Usage: python -m benchmarks.vgpu [HOSTS]

The reports come from the real driver on simulated cards, half of them in mixed-size mode. Times are at the client, over
loopback, until the last byte of the answer. Each query follows a claim, so no answer repeats the one before.
"""

import http.client
import json
import random
import secrets
import sys
import tempfile
import time
import uuid
from statistics import median, quantiles

import psutil

from benchmarks.reports import copy_report
from splice.agent.config import Config, Selector
from splice.agent.link import Link
from splice.agent.survey import survey
from splice.protocol import Report
from splice.sim.kernel import Kernel
from splice.sim.machine import SimulatedMachine
from splice.sim.spec import Card, Spec
from tests.harness import Server

QUERIES = {
    "8C + 8C": ("CUSTOM_VGPU_A40_8C", "CUSTOM_VGPU_A40_8C"),
    "16C + 8C": ("CUSTOM_VGPU_A40_16C", "CUSTOM_VGPU_A40_8C"),
    "VGPU + VGPU": ("VGPU", "VGPU"),
}
CANDIDATES_MS, CLAIM_MS, ROUNDS = 40, 3, 40


def cards():
    addresses = [f"0000:{0x41 + number:x}:00.0" for number in range(8)]
    selectors = tuple(Selector(each, vgpu=("equal", "mixed")[n % 2]) for n, each in enumerate(addresses))
    spec = Spec(
        cards=tuple(Card(a, "10de:2235", "gpu", max_vfs=32, board="A40") for a in addresses), selectors=selectors
    )
    devices, _ = survey(SimulatedMachine(Kernel("model", spec)), Config(selectors=selectors), {})
    for device in devices.values():
        device.driver.settle(())
    return tuple(device.report((), None) for device in devices.values())


class Wire:
    def __init__(self, server):
        self.connection = http.client.HTTPConnection("127.0.0.1", server.port)
        self.headers = {
            "X-Auth-Token": server.token,
            "OpenStack-API-Version": "placement 1.39",
            "Content-Type": "application/json",
        }

    def timed(self, method, path, body=None):
        content, started = body and json.dumps(body).encode(), time.perf_counter()
        self.connection.request(method, f"/placement{path}", content, self.headers)
        reply = self.connection.getresponse()
        data = reply.read()
        return (time.perf_counter() - started) * 1000, reply.status, data

    def claim(self, allocations):
        body = {"allocations": allocations, "consumer_generation": None, "consumer_type": "INSTANCE"}
        return self.timed("PUT", f"/allocations/{uuid.uuid4()}", body | {"project_id": "p", "user_id": "u"})


def measure(wire, state, rng):
    met = True
    for name, classes in QUERIES.items():
        groups = "&".join(f"resources{number}={each}:1" for number, each in enumerate(classes, 1))
        queries, claims = [], []
        for _ in range(ROUNDS):
            elapsed, _, data = wire.timed("GET", f"/allocation_candidates?{groups}&group_policy=none&limit=1000")
            found = json.loads(data[: data.index(b',"provider_summaries"')] + b"}")["allocation_requests"]
            spent, status, _ = wire.claim(rng.choice(found)["allocations"])
            assert len(found) == 1000 and status == 204
            queries.append(elapsed)
            claims.append(spent)
        cells = [f"{median(each):.1f} ms | {quantiles(each, n=10)[-1]:.1f} ms" for each in (queries, claims)]
        print(
            f"| {state} | {name} | {len(data) / 1e6:.1f} MB | {queries[0]:.0f} ms | {' | '.join(cells)} |", flush=True
        )
        met &= median(queries) < CANDIDATES_MS and median(claims) < CLAIM_MS
    return met


def main():
    hosts, rng, devices = int(sys.argv[1]) if sys.argv[1:] else 1000, random.Random(0), cards()
    classes = [shape.resource_class for shape in devices[0].deployables[0].shapes]
    with tempfile.TemporaryDirectory() as folder, Server(folder, config="silent_after = 86400") as server:
        for number in range(hosts):
            link = Link(server.url, secrets.token_urlsafe(32), lambda: server.token)
            link.enrol(f"host-{number}")
            link.report(copy_report(Report("", devices), f"host-{number}"))
            link.close()
        print(
            "| Fleet | Request | Answer | First | Candidates | p90 | Claim | p90 |\n|---|---|--:|--:|--:|--:|--:|--:|"
        )
        met = measure(wire := Wire(server), "empty", rng)
        listed = json.loads(wire.timed("GET", "/resource_providers")[2])["resource_providers"]
        gpus = [each["uuid"] for each in listed if each["parent_provider_uuid"]]
        tries = [{rng.choice(gpus): {"resources": {rng.choice(classes): 1}}} for _ in range(len(gpus) * 3 // 2)]
        made = sum(wire.claim(each)[1] == 204 for each in tries)
        met &= measure(wire, f"{made:,} random vGPUs", rng)
        server.kill()
        started = time.perf_counter()
        server.start()
        ready, memory = time.perf_counter() - started, psutil.Process(server.process.pid).memory_info().rss / 1e6
        print(f"\nRestart: {ready:.1f} s, {memory:.0f} MB. Targets {'met' if met else 'MISSED'}.")
    return not met


if __name__ == "__main__":
    sys.exit(main())
