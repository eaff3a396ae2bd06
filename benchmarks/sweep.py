"""Time every feature through each interface, on a small and a large fleet. States are built once, in build/sweep.

Usage: python -m benchmarks.sweep [--hosts 10 10000] [--only REGEX] [--repeats 5] [--states DIR]
"""

import argparse
import asyncio
import http.client
import io
import json
import logging
import multiprocessing
import os
import random
import re
import shutil
import statistics
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock
from uuid import uuid4

import msgspec
import psutil
import urllib3

from benchmarks import estate
from splice.devices.liveness import Liveness
from splice.model.errors import NoFit, NotFound
from splice.server import assembly
from splice.server.config import Config
from splice.sim import fpga
from splice.sim.fleet import Fleet
from tests.fpga.place import D5005
from tests.harness import Server, until
from tests.instances.guests import BARE, Guests
from tests.openstack.cloud import binding
from tests.robustness.test_costly import AMOUNTS, BINS, CANDIDATES

# The estate's hosts have no agents, so they are never taken for silent. The log gives each request's time.
CONFIG = 'silent_after = 1e6\nlog_format = "json"\nlog_requests = "all"'
LIVE = "live"  # a host with a real agent
P, A = "/placement", "/accelerator/v2"
NOVA = "resources=VCPU:4,MEMORY_MB:8192&resources_a=PGPU:1&resources_b=PGPU:1&group_policy=none"


def _ping(port, longest):
    """In a process of its own, so that it waits for the server alone."""
    connection = http.client.HTTPConnection("127.0.0.1", port)
    while True:
        started = time.perf_counter()
        connection.request("GET", "/healthz")
        connection.getresponse().read()
        longest.value = max(longest.value, 1000 * (time.perf_counter() - started))
        time.sleep(0.004)


def record(results, name, hosts, runs):
    served, held, whole = zip(*runs, strict=True)
    results.setdefault(name, {})[hosts] = found = (
        statistics.median(served),
        max(served),
        max(held),
        statistics.median(whole),
    )
    print(f"{name}: {' '.join(f'{each:.1f}' for each in found)}", flush=True)


class Sweep:
    """Each result is in ms: the slowest request on the server, the longest that another waited, and the whole."""

    def __init__(self, server, hosts, options, results):
        self.server, self.admin, self.hosts, self.options, self.results = server, server.admin, hosts, options, results
        self.dice, self.log = random.Random(), server.log.open()
        self.pool = urllib3.HTTPConnectionPool("127.0.0.1", server.port, timeout=600, retries=False)
        self.longest = multiprocessing.get_context("spawn").Value("d", lock=False)
        self.pinger = multiprocessing.get_context("spawn").Process(target=_ping, args=(server.port, self.longest))

    def __enter__(self):
        self.pinger.start()
        until(lambda: self.longest.value)
        return self

    def __exit__(self, *_):
        self.pinger.kill()

    def host(self, kind="gpu"):
        return estate.name(self.dice.choice([n for n in range(self.hosts) if estate.MIX[n % 10] == kind]))

    def clean(self, host):
        """Stand in for a host's agent, and say that what was released is clean."""
        if host != LIVE:
            tasks = self.send("GET /v1/agent/work", token=estate.secret(host)).json()["tasks"]
            done = [task | {"status": "done"} for task in tasks if task["goal"] == "clean"]
            self.send("POST /v1/agent/outcomes", done, estate.secret(host))

    def send(self, line, body=None, token=None, status=None):
        headers = {"X-Auth-Token": token or self.server.token, "Content-Type": "application/json"}
        headers["OpenStack-API-Version"] = "placement 1.39, accelerator 2.3"
        data = body if body is None or isinstance(body, bytes) else msgspec.json.encode(body)
        reply = self.pool.request(*line.split(), data, headers=headers)
        assert reply.status == status if status else reply.status < 300, (line, reply.status, reply.data[:500])
        return reply

    def settle(self):
        """Until the server has caught up on what follows a write, and the other process has heard from it."""
        self.send("GET /placement/traits?associated=true&name=in:A")
        time.sleep(0.02)
        self.send("GET /healthz")

    def time(self, name, action, prepare=lambda: None, undo=lambda _: None, repeats=None):
        if not re.search(self.options.only, name):
            return
        runs = []
        for _ in range(repeats or self.options.repeats):
            given = prepare()
            self.settle()
            self.log.read()
            self.longest.value, started = 0, time.perf_counter()
            result = action(given)
            whole = 1000 * (time.perf_counter() - started)
            self.settle()
            events = [json.loads(line) for line in self.log.read().splitlines() if line.endswith("}")]
            served = [
                e["ms"]
                for e in events
                if "ms" in e and not e["message"].endswith(("/healthz", "/traits")) and e.get("user") != LIVE
            ]
            runs.append((max(served, default=0), self.longest.value, whole))
            undo(result)
            if whole > 5000:
                break
        record(self.results, name, self.hosts, runs)

    def get(self, name, path, **options):
        self.time(name, lambda url: self.send(f"GET {url}", **options), path if callable(path) else lambda: path)

    def cli(self, words, status=0):
        def run(given):
            ended = self.server.cli(*given.split())
            assert ended.returncode == status, ended.stderr

        self.time(f"Command: `{words}`", run, lambda: words.replace("HOST", self.host()), repeats=3)


def fresh():
    return f"n{uuid4().hex[:12]}"


def refused(kind, action):
    def run(given):
        with suppress(kind):
            raise AssertionError(action(given))

    return run


def native(s):
    admin, guests = s.admin, Guests(s.admin)

    def time(name, *more, **options):
        s.time(f"Client: {name}", *more, **options)

    def device():
        return s.dice.choice(admin.devices(s.host())).name

    def release(request):
        admin.delete_request(request.uuid)
        s.clean(request.host)

    admin.create_profile("gpus-9", [{"resources:PGPU": 9}])
    admin.create_profile("liked", [{"resources:PGPU": 2, "trait:CUSTOM_NUMA_NODE_1": "preferred"}])
    admin.create_profile("mixed", [{"resources:A40-8Q": 1}, {"resources:A40-16Q": 1}])
    admin.upload_bitstream("zstd", io.BytesIO(fpga.gbs(D5005, "zstd")))
    admin.create_profile("zstd", [{"resources:FPGA": 1, "accel:bitstream_id": "zstd"}])
    guests.flavor("huge", 64, 65536, resources__PGPU=9, hw__numa_nodes=2)
    guests.flavor("none", 1, 1024)
    for kind in ("hosts", "devices", "requests", "instances"):
        s.get(f"Native: a page of {kind}", f"/v1/{kind}")
        time(f"list all {kind}", lambda _, kind=kind: getattr(admin, kind)(), repeats=1)
    s.get(
        "Native: a small project's requests", "/v1/requests", token=admin.create_token("t", project="project-49").secret
    )
    s.get("Native: OpenAPI", "/v1/openapi.json")
    time("show a host", admin.host, s.host)
    time("a mistyped host", refused(NotFound, admin.host), lambda: s.host().replace("rack", "rak"))
    time("show a device", admin.device, device)
    time("drain a host", admin.drain_host, s.host, lambda host: admin.resume_host(host.name))
    time("disable a device", admin.disable_device, device, lambda each: admin.enable_device(each.name))
    for name in ("gpu", "liked", "mixed", "mig", "zstd"):
        time(f"request `{name}`", admin.create_request, lambda name=name: name, release)
    time("release a request, until clean", release, lambda: admin.create_request("gpu"))
    time("refuse a request, with the reason", refused(NoFit, admin.create_request), lambda: "gpus-9")
    time("explain a flavor that fits", admin.explain_flavor, lambda: "numa")
    time("explain a flavor that does not", admin.explain_flavor, lambda: "huge")
    time("explain a query", admin.explain_query, lambda: NOVA + "&required_a=HW_NIC_SRIOV")
    for name in ("small", "numa"):
        time(
            f"place an instance, `{name}`",
            lambda new, name=name: admin.create_instances(new, name, BARE),
            fresh,
            repeats=3,
        )
    time("place 100 instances", lambda new: admin.create_instances(new, "none", BARE, count=100), fresh, repeats=1)
    time("refuse an instance", refused(NoFit, lambda new: admin.create_instances(new, "huge", BARE)), fresh)
    time(
        "create an instance, until defined",
        lambda new: guests.create(new, "small", host=LIVE),
        fresh,
        lambda i: guests.delete(i.name),
    )
    guests.create("kept", "small", host=LIVE)
    time("start and stop", lambda _: [guests.act("kept", each) for each in ("start", "stop")])
    time("attach and detach", lambda _: [guests.act("kept", each, profile="nic") for each in ("attach", "detach")])
    time("resize and revert", lambda _: (guests.act("kept", "resize", flavor="numa"), guests.act("kept", "revert")))
    for kind, create in (
        ("profile", lambda new: admin.create_profile(new, [{"resources:PGPU": 1, "trait:CUSTOM_X": "required"}])),
        ("flavor", lambda new: guests.flavor(new, resources__PGPU=1, hw__numa_nodes=1)),
        ("function", lambda new: admin.create_function(new, bitstreams=["zstd"])),
        ("port", lambda new: admin.create_port("nic", new)),
        ("token", admin.create_token),
    ):
        delete = getattr(admin, f"delete_{kind}")
        time(f"create a {kind}", create, fresh, lambda made, delete=delete: delete(made.name))
        time(f"delete a {kind}", delete, lambda create=create: create(fresh()).name)
    time("list bitstreams", lambda _: admin.bitstreams())
    time("set a quota", lambda _: admin.set_quota("project-1", {"PGPU": s.dice.randrange(10**6, 10**7)}))
    time("usage", lambda _: admin.usage())
    time("audit", lambda _: admin.audit())
    s.get("Native: a page of history", "/v1/history")
    s.get("Native: a host's history", lambda: f"/v1/history?host={s.host()}")
    s.get("Native: a small project's history", "/v1/history?project=project-49")
    declared = {"flavor": [{"name": f"f{n}", "vcpus": n + 1, "ram": 1024} for n in range(20)]}
    declared["profile"] = [{"name": f"p{n}", "groups": [{"resources:PGPU": n + 1}]} for n in range(8)]
    s.time("Native: apply 28 objects", lambda _: s.send("POST /v1/apply", declared), repeats=1)


def hard(s):
    """A host with odd bins, and a query for even amounts that only just do not fit."""
    root = s.send(f"POST {P}/resource_providers", {"name": fresh()}).json()["uuid"]
    for size in BINS:
        uuid = s.send(f"POST {P}/resource_providers", {"name": fresh(), "parent_provider_uuid": root}).json()["uuid"]
        s.send(f"POST {P}/resource_providers/{uuid}/inventories", {"resource_class": "SRIOV_NET_VF", "total": size})
    return CANDIDATES + "&".join(f"resources{n + 1}=SRIOV_NET_VF:{amount}" for n, amount in enumerate(AMOUNTS))


def placement(s):
    def time(name, *more, **options):
        s.time(f"Placement: {name}", *more, **options)

    def get(name, path):
        s.get(f"Placement: {name}", path)

    def root():
        return s.admin.host(s.host()).provider

    def claim():
        found = s.send(f"GET {P}/allocation_candidates?{NOVA}&limit=1").json()["allocation_requests"][0]
        owner = {"project_id": "project-1", "user_id": "u", "consumer_generation": None, "consumer_type": "INSTANCE"}
        return f"{P}/allocations/{uuid4()}", found | owner

    def claimed(given):
        s.send(f"PUT {given[0]}", given[1])
        return given[0]

    def created(path):
        s.send(f"PUT {path}")
        return path

    def delete(path):
        s.send(f"DELETE {path}")

    def aggregates():
        path = f"{P}/resource_providers/{root()}/aggregates"
        return path, s.send(f"GET {path}").json() | {"aggregates": [str(uuid4())]}

    for name, query in {
        "1,000 candidates": f"{NOVA}&limit=1000",
        "1,000 candidates, vGPU": "resources_a=CUSTOM_VGPU_A40_16C:1&limit=1000",
        "1,000 candidates, 3 GPUs and a NIC on a node": "group_policy=none&limit=1000&same_subtree=_n,_1,_2,_3,_4"
        "&required_n=HW_NUMA_ROOT&resources_4=CUSTOM_NIC:1&" + "&".join(f"resources_{n}=PGPU:1" for n in "123"),
        "no candidate": "group_policy=none&limit=1000&" + "&".join(f"resources_{n}=PGPU:1" for n in range(9)),
        "all candidates, without a limit": "resources=VCPU:4,MEMORY_MB:8192",
    }.items():
        get(name, f"{P}/allocation_candidates?{query}")
    time("a search that runs into its deadline", lambda url: s.send(url, status=400), lambda: hard(s), repeats=1)
    time("claim", claimed, claim, delete, repeats=3)
    time("release", delete, lambda: claimed(claim()), repeats=3)
    get("all providers", f"{P}/resource_providers")
    get("a tree's providers", lambda: f"{P}/resource_providers?in_tree={root()}")
    get("providers with a trait", f"{P}/resource_providers?required=CUSTOM_FPGA_XILINX")
    get("providers in an aggregate", f"{P}/resource_providers?member_of={uuid4()}")
    get("a provider's allocations", lambda: f"{P}/resource_providers/{root()}/allocations")
    get("the largest project's usage", f"{P}/usages?project_id=project-1")
    time("set aggregates", lambda given: s.send(f"PUT {given[0]}", given[1]), aggregates)
    time("create a provider", lambda new: s.send(f"POST {P}/resource_providers", {"name": new}), fresh)
    for kind in ("traits", "resource_classes"):
        time(f"delete from {kind}", delete, lambda kind=kind: created(f"{P}/{kind}/CUSTOM_{fresh().upper()}"))


def accelerator(s):
    def time(name, *more, **options):
        s.time(f"Accelerator: {name}", *more, **options)

    def get(name, path):
        s.get(f"Accelerator: {name}", path)

    def free():
        return until(lambda: next((d for d in s.admin.devices(s.host()) if d.free.get("PGPU")), None), timeout=5)

    def bind(device):
        (arq,) = s.send(f"POST {A}/accelerator_requests", {"device_profile_name": "gpu"}).json()["arqs"]
        s.send(f"PATCH {A}/accelerator_requests", {arq["uuid"]: binding(device.host, device.providers[0], str(guest))})
        s.send(f"GET {A}/accelerator_requests?instance={guest}&bind_state=resolved")
        s.send(f"DELETE {A}/accelerator_requests?instance={guest}")
        s.clean(device.host)

    def number():
        return s.send(f"GET {A}/deployables/{s.admin.devices(s.host())[0].providers[0]}").json()["id"]

    def attribute():
        return (
            f"{A}/attributes/{s.send(f'GET {A}/attributes?deployable_id={number()}').json()['attributes'][0]['uuid']}"
        )

    guest, everyone = uuid4(), [estate.name(n) for n in range(s.hosts)]
    time("create, bind, read and delete an ARQ", bind, free)
    for kind in ("device_profiles", "accelerator_requests", "devices", "deployables", "attributes"):
        get(f"all {kind}", f"{A}/{kind}")
    get("a host's devices", lambda: f"{A}/devices?hostname={s.host()}")
    get("devices of a rare type", f"{A}/devices?type=QAT")
    get("the first 10 deployables", f"{A}/deployables?filters.field=limit&filters.value=10")
    get("a deployable's attributes", lambda: f"{A}/attributes?deployable_id={number()}")
    get("an attribute", attribute)
    time(
        "create an attribute",
        lambda n: s.send(f"POST {A}/attributes", {"deployable_id": n, "key": "k", "value": ""}),
        number,
    )
    for name, count in (("1,000", 1000), ("all", s.hosts)):
        ranking = {"groups": {"a": ["gpus-4", 0], "b": ["nic", 0]}, "hosts": everyone[:count]}
        time(f"rank {name} hosts", lambda _, r=ranking: s.send(f"POST {A}/host_ranking", r))


def pages(s):
    for name, path in {
        "fleet": "/",
        "fleet, searched": "/?q=rack1-",
        "host": lambda: f"/hosts/{s.host('mig')}",
        "device": lambda: f"/devices/{s.admin.devices(s.host())[0].name}",
        "capacity": "/capacity",
        "explain": "/explain?what=flavor:numa",
        "history": "/history",
        "usage": "/usage",
    }.items():
        s.get(f"Dashboard: {name}", path)
    s.get("Metrics", "/metrics")


def commands(s):
    for words in (
        "host list",
        "host show HOST",
        "device list --host HOST",
        "request create gpu",
        "explain numa",
        "usage",
    ):
        s.cli(words)


def agents(s):
    said = estate.samples()["gpu"]

    def enrolled():
        s.send("POST /v1/agent/enrol", {"name": (name := fresh()), "secret": estate.secret(name)})
        return name

    def report(name):
        s.send("PUT /v1/agent/report", msgspec.structs.replace(said[0], name=name), estate.secret(name))
        s.send("PUT /v1/agent/guests", {"compute": said[1], "statuses": []}, estate.secret(name))
        return name

    s.time("Agent: enrol", lambda _: enrolled())
    s.time("Agent: first report", report, enrolled)
    s.time("Agent: report again", report, s.host)
    s.time("Agent: read its tasks", lambda name: s.send("GET /v1/agent/work", token=estate.secret(name)), s.host)
    s.time("Client: retire a host", s.admin.retire_host, lambda: report(enrolled()))


def importing(hosts, options, results):
    old = estate.snapshot(hosts) if re.search(options.only, "Import: compare") else None
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(folder, config=CONFIG) as server,
        Sweep(server, hosts, options, results) as s,
    ):
        s.time("Import", lambda _: server.admin.import_state(old), repeats=1)
        s.time("Import: compare", lambda _: server.admin.compare_state(old), repeats=1)


async def background(worker, hosts, options, results):
    """Each chore as the server schedules it, while a ticker notes for how long the loop is held."""

    async def timed(name, chore, repeats):
        runs = []
        for _ in range(repeats):

            async def run():
                if pending := chore():
                    await pending

            work, started, longest = asyncio.create_task(run()), time.perf_counter(), 0
            while not work.done():
                before = time.perf_counter()
                await asyncio.sleep(0.0002)
                longest = max(longest, time.perf_counter() - before)
            work.result()
            runs.append((whole := 1000 * (time.perf_counter() - started), 1000 * longest, whole))
        record(results, name, hosts, runs)

    chores = []
    with mock.patch.object(assembly, "_repeat", lambda *chore: chores.append(chore) or asyncio.sleep(0)):
        await asyncio.gather(*worker.start_chores(first=True))
    await worker.lease.renew()
    for interval, chore in chores:
        for host in worker.state.hosts.rows:
            worker.liveness.hear(host)
        inner = chore.args[0] if getattr(chore, "func", None) == worker._if_leading else chore
        inner = getattr(inner, "func", inner)
        called = inner.__code__.co_names if inner.__name__ == "<lambda>" else [inner.__name__]
        if interval:
            await worker.lease.renew()
            await timed(f"Background: `{'.'.join(called[:4])}`, each {interval:g} s", chore, 2)
    logging.disable(logging.WARNING)
    now = 0.0
    liveness = Liveness(worker.state, 3, lambda _: (), lambda: now)
    for turn in range(4):  # checks a second apart, at which the first twentieth of the hosts are not heard
        now = float(turn)
        for host in list(worker.state.hosts.rows)[max(1, hosts // 20) :]:
            liveness.hear(host)
        if turn < 3:
            await liveness.check(True)
    await timed("Background: a twentieth of the hosts fall silent", lambda: liveness.check(True), 1)
    assert worker.state.closed_hosts(True)


def sweep(hosts, options, results):
    if not (kept := options.states / str(hosts)).exists():
        shutil.rmtree(draft := kept.with_suffix(".draft"), ignore_errors=True)
        estate.build(draft, hosts)
        draft.rename(kept)
    with tempfile.TemporaryDirectory() as folder:
        server = Server(folder, config=CONFIG)
        shutil.copytree(kept, server.state)
        with (server.state / "splice.db").open() as copied:
            os.fsync(copied.fileno())  # or the first commit would wait for it
        if "background" in options.parts:
            worker = assembly.Worker(Config(state=str(shutil.copytree(kept, Path(folder) / "chores"))))
            asyncio.run(background(worker, hosts, options, results))
            worker.store.database.close()
        if parts := [
            each for each in (native, placement, accelerator, pages, commands, agents) if each.__name__ in options.parts
        ]:
            started = time.perf_counter()
            with server, Fleet(server.url, server.token, Path(folder) / "hosts", "gpu", [LIVE]):
                print(f"{hosts} hosts: the server starts in {time.perf_counter() - started:.1f} s")
                until(lambda: (host := server.admin.host(LIVE)).room and host.free == host.total)
                with Sweep(server, hosts, options, results) as s:
                    for part in parts:
                        part(s)
                print(f"{hosts} hosts: the server has {psutil.Process(server.process.pid).memory_info().rss >> 20} MB")
    if "importing" in options.parts:
        importing(hosts, options, results)


def main():
    parts = ["native", "placement", "accelerator", "pages", "commands", "agents", "importing", "background"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, nargs="+", default=[10, 10_000], help="multiples of 10")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--only", default="")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--states", type=Path, default=Path("build/sweep"))
    options, results = parser.parse_args(), {}
    for hosts in options.hosts:
        sweep(hosts, options, results)
    print("| |", " | ".join(f"{hosts:,} hosts" for hosts in options.hosts), "| Slowest | Others wait | In all |")
    print("|---|" + "--:|" * (len(options.hosts) + 3))
    for name, found in results.items():
        figures = [*(found[hosts][0] for hosts in options.hosts), *found[options.hosts[-1]][1:]]
        print(f"| {name} |", " | ".join(f"{each:,.{int(each < 10)}f}" for each in figures), "|")


if __name__ == "__main__":
    main()
