"""A state of many hosts, built in this process by the server's own operations, and kept."""

import asyncio
import gc
import random
import tempfile
from functools import cache
from pathlib import Path
from uuid import uuid4

import msgspec
from msgspec.structs import replace

from benchmarks.reports import copy_report
from splice.devices import discovery, hosts, outcomes, profiles, requests, units
from splice.devices.tokens import Caller
from splice.hosting import FlavorSpec, GuestReport, GuestStatus, InstanceSpec
from splice.instances import creation, flavors, operations
from splice.protocol import Handle, Outcome, Report
from splice.server.assembly import Worker
from splice.server.config import Config
from splice.sim.fleet import Fleet
from splice.snapshot import Snapshot
from tests.harness import Server, until
from tests.instances.guests import BARE

MIX = ["gpu"] * 6 + ["vgpu", "mig", "nvme", "fpga"]  # of each ten hosts
PROFILES = {
    "gpu": [{"resources:PGPU": 1}],
    "gpus-4": [{"resources:PGPU": 4}],
    "nic": [{"resources:CUSTOM_NIC": 1}],
    "vgpu": [{"resources:A40-16C": 1}],
    "mig": [{"resources:H100XM-1-10C": 1}],
}
FLAVORS = {
    "small": FlavorSpec("small", 2, 4096, 0, {"resources:PGPU": 1}),
    "numa": FlavorSpec("numa", 8, 16384, 0, {"resources:PGPU": 2, "hw:numa_nodes": 2, "hw:cpu_policy": "dedicated"}),
}


def name(number):
    return f"rack{number // 40}-{MIX[number % 10]}-{number}.example.org"


def secret(host):
    return f"the secret of the host {host}".ljust(40, ".")


def reports(state, host):
    """What a host's agent last said."""
    cards = [
        replace(device.report, deployables=tuple(each.report for each in state.deployables_of(device.uuid)))
        for device in state.devices_of(host.uuid)
    ]
    return Report(host.name, tuple(cards)), (found := state.hypervisors.get(host.uuid)) and found.report


@cache
def samples():
    """By preset, what a real agent reports of such a host."""
    with tempfile.TemporaryDirectory() as scratch:
        with Server(scratch) as server:
            for preset in dict.fromkeys(MIX):
                with Fleet(server.url, server.token, Path(scratch) / preset, preset, [preset]):
                    until(lambda p=preset: all(each.state != "cleaning" for each in server.admin.devices(p)))
                    until(lambda p=preset: p != "gpu" or server.admin.host(p).room)
        sample = Worker(Config(state=str(server.state))).state
        return {host.name: reports(sample, host) for host in sample.hosts.all()}


def build(folder, count):
    """Enrol `count` hosts, and have 50 projects of very different sizes hold instances and requests on them."""
    said = samples()
    folder.mkdir(parents=True)
    state = Worker(Config(state=str(folder))).state
    gc.disable()
    asyncio.run(_fill(state, said, count))
    gc.enable()
    state.store.database.close()


async def _fill(state, said, count):
    dice = random.Random(count)

    async def each_of(operation, items):
        for start in range(0, len(items), 500):
            await asyncio.gather(*(state.store.write(operation, state, each) for each in items[start : start + 500]))

    def enrol(tx, number):
        (report, compute), host = said[MIX[number % 10]], name(number)
        hosts.enrol(tx, host, secret(host))
        discovery.take_report(tx, tx.host(host).uuid, copy_report(report, host))
        if compute:
            operations.take_report(tx, tx.host(host).uuid, GuestReport(compute, ()))

    def hold(tx, number):
        kind, host = MIX[number % 10], name(number)
        for turn in range(3):
            caller = Caller("someone", f"project-{int(dice.paretovariate(0.7)) % 50}", ("member",))
            if kind == "gpu" and turn == 0:
                for n in range(dice.choice([1, 1, 1, 2, 2])):
                    spec = InstanceSpec(f"vm-{number}-{n}", dice.choice(["small", "numa"]) if n == 0 else "small", BARE)
                    creation.create(tx, replace(spec, host=host), caller)
            elif kind in PROFILES:
                requests.create(tx, "nic" if kind == "gpu" and turn == 1 and number % 2 else kind, host, None, caller)

    await each_of(enrol, range(count))
    await each_of(lambda tx, each: profiles.create(tx, *each, None), list(PROFILES.items()))
    await each_of(flavors.create, list(FLAVORS.values()))
    state.forest.settle()
    await each_of(hold, range(count))
    await each_of(obey, state.hosts.all())


def obey(tx, host):
    """Answer a host's tasks, as its agent would."""
    due = [task for task in units.tasks(tx, host.uuid) if task.goal == "prepare" and not task.handle]
    handles = [Handle("MDEV", task.address, uuid4(), "nvidia-1") for task in due]
    outcomes.record(
        tx, host.uuid, [Outcome(t.unit, t.attempt, "done", "", h) for t, h in zip(due, handles, strict=True)]
    )
    if orders := [task for task in operations.tasks(tx, host.uuid) if task.order]:
        statuses = tuple(GuestStatus(task.uuid, False, serial=task.order.serial) for task in orders)
        operations.take_report(tx, host.uuid, GuestReport(tx.hypervisors[host.uuid].report, statuses))


def snapshot(count):
    """A Placement and a Cyborg with eight GPUs on each host, three of them bound."""
    old = {kind: {} for kind in ("providers", "consumers", "devices", "deployables", "arqs")}
    old["profiles"] = {
        str(uuid4()): {"name": "gpu", "description": None, "groups": [{"resources:PGPU": "1"}], "created": 0}
    }
    for host in map(name, range(count)):
        root = str(uuid4())
        facts = {"root": root, "generation": 1}
        old["providers"][root] = facts | {"name": host, "parent": None, "inventories": {"VCPU": {"total": 64}}}
        for slot in range(8):
            address, uuid, number = f"0000:{slot + 1:02x}:00.0", str(uuid4()), len(old["devices"])
            own = {"name": f"{host}_{address}", "number": number, "created": 0, "host": host, "address": address}
            old["providers"][uuid] = facts | own | {"parent": root, "inventories": {"PGPU": {"total": 1}}}
            card = {"kind": "gpu", "vendor_id": "10de", "product_id": "2330", "model": None, "disabled": False}
            old["devices"][uuid] = own | card
            old["deployables"][uuid] = own | {"device": uuid, "key": address, "provider": uuid, "units": 1}
            if slot < 3:
                held = {
                    "project": "p",
                    "user": "u",
                    "type": None,
                    "allocations": {root: {"VCPU": 4}, uuid: {"PGPU": 1}},
                }
                old["consumers"][uuid] = facts | held
                bound = {"profile": "gpu", "group": 0, "state": "Bound", "provider": uuid, "instance": uuid}
                old["arqs"][uuid] = (
                    own | held | bound | {"handle": {"type": "PCI", "address": address}, "handle_uuid": None}
                )
    return msgspec.convert(old, Snapshot)
