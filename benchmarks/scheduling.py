"""Time the default policy through a server's APIs, on a fleet in which every host is used differently.

Usage: python -m benchmarks.scheduling [HOSTS]

Each host sends the reports that a real agent made on the `gpu` preset. Guests of random sizes then take a random
share of its GPUs. Nothing is released, so every timed request meets a fleet that the one before has changed.
"""

import random
import statistics
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import urllib3
from msgspec.structs import replace

from benchmarks.connections import real_reports
from benchmarks.reports import copy_report
from splice.agent.link import Link
from tests.harness import Server
from tests.instances.guests import BARE, Guests

ROUNDS = 60


def load(server, hosts, report, guests):
    devices = tuple(
        replace(device, deployables=tuple(replace(each, intake=()) for each in device.deployables))
        for device in report.devices
    )

    def join(name):
        link = Link(server.url, name.ljust(32, "."), lambda: server.token)
        link.enrol(name)
        link.report(copy_report(replace(report, devices=devices), name))
        link.guests(replace(guests, epoch=None))
        link.close()

    def use(host):
        rng, claims = random.Random(host.name), {}
        gpus = [f"{host.name}_{device.address}" for device in devices if device.kind == "gpu"]
        for name in rng.sample(gpus, rng.randint(0, len(gpus))):
            own = {"VCPU": rng.randint(1, 12), "MEMORY_MB": 1024 * rng.randint(4, 96)}
            taken = {str(uuid.uuid3(uuid.NAMESPACE_DNS, name)): {"PGPU": 1}, host.provider: own}
            claims[str(uuid.uuid4())] = {
                "allocations": {provider: {"resources": amounts} for provider, amounts in taken.items()},
                "project_id": "p",
                "user_id": "u",
                "consumer_generation": None,
                "consumer_type": "INSTANCE",
            }
        assert not claims or server.http("POST", "/placement/allocations", claims).status == 204

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(join, [f"h{number}" for number in range(hosts)]))
        list(pool.map(use, server.admin.hosts()))


def timed(name, action, between=lambda: None):
    times = []
    for number in range(ROUNDS):
        between()
        started = time.perf_counter()
        action(number)
        times.append(1000 * (time.perf_counter() - started))
    print(f"| {name} | {statistics.median(times):.1f} ms | {times[0]:.0f} ms | {max(times[1:]):.0f} ms |", flush=True)


def measure(server):
    admin, guests, pool = server.admin, Guests(server.admin), urllib3.PoolManager()
    profiles = {
        "1 GPU": [{"resources:PGPU": 1}],
        "4 GPUs": [{"resources:PGPU": 4}],
        "2 GPUs and a NIC": [{"resources:PGPU": 2}, {"resources:CUSTOM_NIC": 1}],
    }
    for number, groups in enumerate(profiles.values()):
        admin.create_profile(f"p{number}", groups)
    guests.flavor("none", 2, 8192)
    guests.flavor("one", 2, 8192, resources__PGPU=1)
    guests.flavor("pinned", 4, 8192, hw__cpu_policy="dedicated", resources__PGPU=2)

    def candidates(gpus, _):
        groups = "".join(f"&resources{n + 1}=PGPU:1" for n in range(gpus))
        url = f"{server.url}/placement/allocation_candidates?limit=1000&group_policy=none&resources=VCPU:2{groups}"
        headers = {"X-Auth-Token": server.token, "OpenStack-API-Version": "placement 1.39"}
        assert pool.request("GET", url, headers=headers).data.startswith(b'{"allocation_requests":[{')

    for gpus in (0, 1, 4):
        timed(f"1,000 candidates, {gpus} GPUs", partial(candidates, gpus), partial(admin.create_request, "p0"))
    for number, name in enumerate(profiles):
        timed(f"Request, {name}", lambda _, profile=f"p{number}": admin.create_request(profile))
    for flavor, name in (("none", "no device"), ("one", "1 GPU"), ("pinned", "2 GPUs on its NUMA node")):
        timed(f"Instance, {name}", lambda n, flavor=flavor: admin.create_instances(f"{flavor}{n}", flavor, BARE))


def main():
    hosts = int(sys.argv[1]) if sys.argv[1:] else 1000
    with tempfile.TemporaryDirectory() as folder, Server(folder, config="silent_after = 86400") as server:
        load(server, hosts, *real_reports(Path(folder))[1:])
        print(f"| {hosts} hosts | Median | First | Slowest of the rest |\n|---|--:|--:|--:|")
        measure(server)


if __name__ == "__main__":
    main()
