"""Time the dashboard, the metrics and the history on a large fleet, at the wire and in Chromium.

Usage: python -m benchmarks.dashboard [HOSTS] [FOLDER]

The hosts are copies of simulated ones, written straight into the database, with guests of random flavors and a month of
history. No agent runs. With FOLDER, the database is kept for the next run.
"""

import asyncio
import random
import statistics
import sys
import tempfile
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from msgspec.structs import replace

from benchmarks.reports import copy_report
from splice.chronicle import Span
from splice.devices import discovery, hosts, profiles, usage
from splice.devices.tokens import Caller
from splice.hosting import FlavorSpec, InstanceSpec
from splice.instances import creation, flavors, hypervisors
from splice.instances.state import GuestState
from splice.model.errors import NoFit
from splice.protocol import Report
from splice.sim.fleet import Fleet
from splice.store.database import Database
from splice.store.store import Store
from tests.dashboard.browser import chromium, signed_in
from tests.dashboard.scene import DOMAIN, FLAVORS
from tests.harness import Server, until
from tests.operations.wire import fetch

MIX = ["gpu"] * 8 + ["mig", "vgpu"]
SUITS = {"gpu": ("train", "infer"), "mig": ("mig",), "vgpu": ("desk",)}
SPANS_A_HOST = 30  # in the month


def opened(folder, clock=time.time):
    state = GuestState(Store(Database(f"sqlite:///{folder}/state/splice.db")), clock, False, False)
    state.store.refresh()
    return state


def models():
    """What a host of each preset reports."""
    with tempfile.TemporaryDirectory() as folder, Server(folder) as server:
        for count, preset in enumerate(SUITS, 1):
            with Fleet(server.url, server.token, Path(folder), preset):
                until(lambda n=count: server.all_free(n) and all(host.room for host in server.admin.hosts()))
        state = opened(folder)
    return {
        host.name.partition("-")[0]: (
            tuple(
                replace(device.report, deployables=tuple(each.report for each in state.deployables_of(device.uuid)))
                for device in state.devices_of(host.uuid)
            ),
            state.hypervisors[host.uuid].report,
        )
        for host in state.hosts.all()
    }


async def build(folder, count, reports):
    now, dice = time.time(), random.Random(1)
    clock = [now - 30 * 86400]
    state = opened(folder, lambda: clock[0])

    def enrol(tx, number):
        name = f"{(preset := MIX[number % len(MIX)])}-{number}"
        hosts.enrol(tx, name, name * 32)
        discovery.take_report(tx, uuid := tx.host(name).uuid, copy_report(Report(name, reports[preset][0]), name))
        hypervisors.take_report(tx, uuid, reports[preset][1])
        device = dice.choice(tx.devices_of(uuid))
        for end in (dice.uniform(now - 29 * 86400, now) for _ in range(SPANS_A_HOST)):
            times = [datetime.fromtimestamp(each, UTC) for each in (end - dice.uniform(60, 86400), end)]
            span = Span("held", *times, f"{name}_{device.report.address}", device.uuid, "PGPU", name)
            tx.spans.append(uuid, project := f"project-{dice.randrange(50)}", end, replace(span, project=project))
        if dice.random() < 0.02:
            hosts.set_silent(tx, {uuid: True})

    def fill(tx, host):
        names = [name for name in FLAVORS if name.startswith(SUITS[host.name.partition("-")[0]]) and "5x" not in name]
        spec = InstanceSpec(f"guest-{dice.getrandbits(48)}", dice.choice(names), DOMAIN, host.name)
        [made] = creation.create(tx, spec, Caller("user", f"project-{dice.randrange(50)}", ("admin",)))
        tx.instances.put(replace(made, seat=made.new, new=None, operation=None))

    for first in range(0, count, 200):
        await asyncio.gather(*(state.store.write(enrol, state, n) for n in range(first, min(count, first + 200))))
    for name, (vcpus, ram, properties) in FLAVORS.items():
        await state.store.write(flavors.create, state, FlavorSpec(name, vcpus, ram, 0, properties))
    await state.store.write(profiles.create, state, "one-gpu", [{"resources:PGPU": 1}], None)
    guests = [host for host in state.hosts.all() if not host.silent for _ in range(dice.randrange(4))]
    results = await asyncio.gather(*(state.store.write(fill, state, host) for host in guests), return_exceptions=True)
    assert all(each is None or isinstance(each, NoFit) for each in results)
    clock[0] = now
    await usage.sum_up(state)


def milliseconds(action):
    started = time.perf_counter()
    action()
    return 1000 * (time.perf_counter() - started)


def main():
    count = int(sys.argv[1]) if sys.argv[1:] else 10_000
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(sys.argv[2] if sys.argv[2:] else scratch)
        if not (folder / "state").exists():
            (folder / "state").mkdir(parents=True)
            asyncio.run(build(folder, count, models()))
        with Server(folder, config="silent_after = 86400") as server, chromium() as browser:
            measure(server, browser, count)


def measure(server, browser, count):
    def get(path):
        reply = fetch(server, path)
        assert reply.status == 200, reply.data
        return reply.data

    def counted():
        while b"still being counted" in get("/capacity"):
            pass

    print(f"First scrape after a start: {milliseconds(lambda: get('/metrics')):.0f} ms")
    print(f"First count of what fits: {milliseconds(counted):.0f} ms")
    device, month = server.admin.devices("gpu-1")[0].name, datetime.fromtimestamp(time.time() - 30 * 86400, UTC).date()
    paths = ["/", "/?tone=broken", "/?q=mig&of=CUSTOM_VGPU_H100XM_1_10C", "/hosts/gpu-1", f"/devices/{device}"]
    paths += ["/capacity", "/explain?what=flavor:train.5xh100", "/history", "/history?project=project-7"]
    paths += [f"/usage?since={month}", "/metrics"]
    print(f"| {count} hosts | At the wire | Loaded in Chromium |\n|---|--:|--:|")
    with signed_in(browser, server) as page:
        for path in paths:
            wire, loaded = [], []
            for _ in range(5):
                with suppress(NoFit):
                    server.admin.create_request("one-gpu")  # so that each answer has a change to take in
                wire.append(milliseconds(lambda p=path: get(p)))
            for _ in range(3):
                page.goto(server.url + path)
                loaded.append(page.evaluate("performance.getEntriesByType('navigation')[0].domComplete"))
            print(f"| `{path}` | {statistics.median(wire):.1f} ms | {statistics.median(loaded):.0f} ms |", flush=True)


if __name__ == "__main__":
    main()
