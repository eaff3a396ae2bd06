"""Time explanations and refusals over HTTP, on a crowded fleet in which hardly two hosts are alike.

Usage: python -m benchmarks.explain [HOSTS [FOLDER]]

Each host has the reports that a real agent made on the `gpu` preset, and a seeded mix of guests. Some units are being
cleaned, some devices disabled and some hosts drained. No agent runs. A FOLDER keeps the fleet for the next run.
"""

import asyncio
import random
import sqlite3
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

from msgspec.structs import replace

from benchmarks.binding import timed
from benchmarks.connections import real_reports
from splice.devices import arqs, discovery, hosts, offering, outcomes, profiles, units
from splice.devices.state import new_uuid
from splice.devices.tokens import Caller
from splice.instances import operations
from splice.instances.state import GuestState
from splice.ledger.allocations import Claim, allocate
from splice.model.errors import NoFit
from splice.protocol import Outcome
from splice.store.database import Database
from splice.store.store import Store
from tests.harness import Server
from tests.instances.guests import BARE, Guests

FLAVORS = {
    "one": (2, 8192, {"resources__PGPU": 1}),
    "eight": (16, 65536, {"resources__PGPU": 8}),
    "near": (8, 65536, {"resources__PGPU": 4, "hw__numa_nodes": 1}),
    "huge": (8, 2_000_000, {"resources__PGPU": 1}),
    "hard": (
        60, 131072,
        {"resources__PGPU": 5, "resources__CUSTOM_NIC": 2, "trait__CUSTOM_GPU_NVIDIA": "required", "hw__numa_nodes": 2,
         "hw__cpu_policy": "dedicated", "hw__mem_page_size": "any", "hw__numa_devices_0": "PGPU"},
    ),
}  # fmt: skip
NOVA = (
    "limit=1000&resources=VCPU:8,MEMORY_MB:65536,DISK_GB:100&group_policy=none&root_required=!COMPUTE_STATUS_DISABLED"
)
NOVA += "".join(f"&resourcesdevice_profile_{n}=PGPU:1&requireddevice_profile_{n}=OWNER_CYBORG" for n in range(7))


def add_host(tx, name, devices, guests, chance):
    """Each NUMA node has at least one GPU that is not free."""
    hosts.enrol(tx, name, new_uuid() * 2)
    host = tx.host(name)
    discovery.take_report(tx, host.uuid, replace(devices, name=name))
    operations.take_report(tx, host.uuid, guests)
    outcomes.record(tx, host.uuid, [Outcome(task.unit, task.attempt, "done") for task in units.tasks(tx, host.uuid)])
    host, parts = tx.host(name), offering.deployables_of(tx, host)
    gpus = [part for part in parts if tx.devices[part.device].report.kind == "gpu"]
    sure, load = [chance.choice(gpus[:4]), chance.choice(gpus[4:])], chance.random()
    for part in [part for part in parts if part in sure or chance.random() < load]:
        consumer, shape, fate = new_uuid(), part.report.shapes[0].resource_class, chance.random()
        if fate < 0.01:
            hosts.set_disabled(tx, part.device, True)
            continue
        node = host.places[tx.devices[part.device].report.numa_node].provider
        held = {host.root: {"VCPU": chance.randint(1, 8), "MEMORY_MB": 1024 * chance.randint(1, 64)}}
        allocate(tx, [Claim(consumer, f"p{chance.randrange(20)}", "u", held | {node: {"PCPU": chance.randint(1, 2)}})])
        arq = arqs.blank(tx, tx.profile("gpus-1"), 0, shape, Caller("u", "p", ()))
        arqs.hold(tx, arq, part, name, consumer, {})
        if fate < 0.03:
            arqs.remove(tx, tx.arqs[arq.uuid])
    if chance.random() < 0.02:
        hosts.set_drained(tx, name, True)


async def fill(folder, url, count):
    reports, chance = real_reports(folder)[1:], random.Random(1)
    state = GuestState(store := Store(Database(url)), time.time, False, False)
    for gpus in (1, 7, 9):
        await store.write(profiles.create, state, f"gpus-{gpus}", [{"resources:PGPU": gpus}], None)
    await store.write(profiles.create, state, "gold", [{"resources:PGPU": 2, "trait:CUSTOM_GOLD": "required"}], None)
    for first in range(0, count, 100):
        names = [f"gpu-{n + 1}" for n in range(first, min(first + 100, count))]
        await asyncio.gather(*(store.write(add_host, state, name, *reports, chance) for name in names))


def refused(action):
    with suppress(NoFit):
        action()
        raise AssertionError("it should not fit")


def main():
    count = int(sys.argv[1]) if sys.argv[1:] else 1000
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(sys.argv[2] if sys.argv[2:] else scratch)
        if not (kept := folder / f"fleet-{count}.db").exists():
            with Server(folder, "--database", f"sqlite:///{kept}") as server:  # it makes the tables
                server.stop()
            asyncio.run(fill(folder, f"sqlite:///{kept}", count))
        with closing(sqlite3.connect(kept)) as source, closing(sqlite3.connect(f"{scratch}/copy.db")) as copy:
            source.backup(copy)
        with Server(scratch, "--database", f"sqlite:///{scratch}/copy.db", config="silent_after = 86400") as server:
            for name, (vcpus, ram, specs) in FLAVORS.items():
                Guests(server.admin).flavor(name, vcpus, ram, **specs)
            client = server.admin
            cases = {f"Flavor {name}": lambda _, name=name: client.explain_flavor(name) for name in FLAVORS}
            cases |= {f"Profile {n}": lambda _, n=n: client.explain_profile(n) for n in ("gpus-7", "gpus-9", "gold")}
            cases["Nova's query for 7 GPUs"] = lambda _: client.explain_query(NOVA)
            print(*(case(0).text for case in cases.values()), sep="\n\n", end="\n\n")
            print(f"| {count} hosts | Median | 99th percentile |\n|---|--:|--:|")
            for name, case in cases.items():
                timed(name, 10, case)
            timed("Refuse gpus-7", 10, lambda _: refused(lambda: client.create_request("gpus-7")))
            timed("Refuse near", 10, lambda _: refused(lambda: client.create_instances("vm", "near", BARE)))
            for limits in ({}, {"PGPU": 10**6}):
                client.set_quota("admin", limits)
                timed(
                    f"Bind a GPU {'with' if limits else 'without'} a quota",
                    50,
                    lambda _: client.create_request("gpus-1"),
                )
            path = "/placement/allocation_candidates?resources=FPGA:1"
            timed("An empty candidates query, which is kept", 200, lambda _: server.http("GET", path))


if __name__ == "__main__":
    main()
