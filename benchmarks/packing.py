"""Replay a public GPU trace, and a MIG mix with departures, through the solver, its policy and the ledger.

Usage: python -m benchmarks.packing TRACE_FOLDER [--seeds N] [--plots FOLDER]
The last line is the default policy's mean share of GPU capacity allocated, as a percentage.
"""

import argparse
import asyncio
import csv
import heapq
import random
import statistics
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from msgspec.structs import replace

from splice.ledger import allocations, budgets, inventories, names, providers
from splice.ledger.allocations import Claim
from splice.ledger.state import Ledger
from splice.model.budget import Budget
from splice.model.provider import OWNER, Inventory
from splice.model.request import Group, Request
from splice.sim.boards import BOARDS
from splice.solver.candidates import solve
from splice.store.database import Database
from splice.store.store import Store

GPU, WHOLE, DEMAND = "CUSTOM_GPU_MILLI", 1000, 130
PUBLISHED = {"random": 87.47, "best fit": 93.08}
MIG = {f"CUSTOM_{each.slices}G_{each.gigabytes}GB": each for each in BOARDS["H100XM"].profiles if not each.suffix}
MIG_HOSTS, MIG_CARDS, MIG_ARRIVALS, MIG_LOADS = 16, 4, 4000, (70, 80, 90, 100, 110)


def in_ledger(operation, *arguments):
    """Run `operation(ledger, *arguments)` as one transaction on a new database."""

    async def run(folder):
        store = Store(Database(f"sqlite:///{folder}/replay.db"))
        try:
            return await store.write(operation, Ledger(store, time.time), *arguments)
        finally:
            store.database.close()

    with tempfile.TemporaryDirectory() as folder:
        return asyncio.run(run(folder))


def place(ledger, consumer, request):
    """Claim the first candidate. Return whether there was one."""
    answer, taken = solve(ledger.forest, request, 1), {}
    if not answer.candidates:
        return False
    for _, provider, amounts in answer.allocations(answer.candidates[0]):
        taken.setdefault(provider.uuid, Counter()).update(amounts)
    claim(ledger, consumer, {uuid: dict(amounts) for uuid, amounts in taken.items()})
    return True


def claim(ledger, consumer, taken):
    allocations.allocate(ledger, [Claim(consumer, "project", "user", taken)])


# The trace. A node is (CPU, memory, GPUs), and a pod is (CPU, memory, GPUs, thousandths of each).


def read(folder, name, *columns):
    with (Path(folder) / name).open(newline="", encoding="utf-8-sig") as file:
        return [tuple(int(row[column]) for column in columns) for row in csv.DictReader(file)]


def arrivals(nodes, pods, seed):
    rng, capacity = random.Random(seed), WHOLE * sum(gpus for *_, gpus in nodes)
    drawn, demand = rng.sample(pods, len(pods)), sum(gpus * share for *_, gpus, share in pods)
    while 100 * demand < DEMAND * capacity:
        drawn.append(pod := rng.choice(pods))
        demand += pod[2] * pod[3]
    return drawn


class Tally:
    """What is free on each node, kept apart from the ledger so as to check it, and the baselines of Weng et al."""

    def __init__(self, nodes):
        self.gpus = [[WHOLE] * gpus for *_, gpus in nodes]
        self.free = [(cpu, memory, WHOLE * gpus, [WHOLE] * gpus) for cpu, memory, gpus in nodes]
        self.most_cpu, self.most_gpu = max(each[0] for each in self.free), max(each[2] for each in self.free)

    def take(self, node, numbers, cpu, memory, share):
        gpus, before = self.gpus[node], self.free[node]
        for number in numbers:
            gpus[number] -= share
        self.free[node] = before[0] - cpu, before[1] - memory, sum(gpus), sorted(gpus, reverse=True)
        assert min(*self.free[node][:2], *gpus) >= 0

    def fitting(self, cpu, memory, count, share):
        """Each node that fits, after its best-fit score. As in Kubernetes, that is a whole number up to 100."""
        wanted, most_cpu, most_gpu = count * share, self.most_cpu, self.most_gpu
        return [
            (int(100 - 50 * (cpus - cpu) / most_cpu - 50 * (total - wanted) / most_gpu), node)
            for node, (cpus, memories, total, gpus) in enumerate(self.free)
            if total >= wanted and cpus >= cpu and memories >= memory and (not count or gpus[count - 1] >= share)
        ]

    def choose(self, pod, rng):
        """A node and its GPUs: at random, or with no `rng` by best fit."""
        if not (fitting := self.fitting(*pod)):
            return None
        _, node = rng.choice(fitting) if rng else max(fitting)
        gpus = sorted((left, number) for number, left in enumerate(self.gpus[node]) if left >= pod[3])
        return node, [number for _, number in (rng.sample(gpus, pod[2]) if rng else gpus[: pod[2]])]


def replay(ledger, nodes, pods, policy, seed):
    """The share of capacity allocated at each percent of demand, and how long each placement took."""
    names.ensure(ledger, ledger.classes, GPU)
    names.ensure(ledger, ledger.traits, OWNER)
    rng = random.Random(seed)
    nodes = rng.sample(nodes, len(nodes))  # so that ties owe nothing to the order of the file
    for n, (cpu, memory, gpus) in enumerate(nodes):
        providers.create(ledger, f"{n}", f"{n}")
        inventories.replace_all(ledger, f"{n}", {"VCPU": Inventory(cpu), "MEMORY_MB": Inventory(memory)})
        for number in range(gpus):
            providers.create(ledger, uuid := f"{n}-{number}", uuid, f"{n}")
            providers.set_traits(ledger, uuid, [OWNER])
            inventories.replace_all(ledger, uuid, {GPU: Inventory(WHOLE)})
    tally = Tally(nodes)
    capacity, demand, allocated, curve, times = WHOLE * sum(gpus for *_, gpus in nodes), 0, 0, {}, []
    if policy not in PUBLISHED:
        ledger.forest.policy = policy
    for number, pod in enumerate(arrivals(nodes, pods, seed)):
        (cpu, memory, count, share), name, started = pod, f"pod-{number}", time.perf_counter()
        host = {key: amount for key, amount in (("VCPU", cpu), ("MEMORY_MB", memory)) if amount}
        if policy not in PUBLISHED:
            groups = Group("", host), *(Group(f"_{n}", {GPU: share}) for n in range(count))
            placed = place(ledger, name, Request(groups, ranked=True))
            times.append(time.perf_counter() - started)
            assert placed or not tally.fitting(*pod), f"{pod} fits, and was turned away"
        elif placed := tally.choose(pod, rng if policy == "random" else None):
            claim(ledger, name, {f"{placed[0]}": host} | {f"{placed[0]}-{n}": {GPU: share} for n in placed[1]})
        if placed:
            held = ledger.consumers[name].allocations
            (node,) = {int(uuid.partition("-")[0]) for uuid in held}
            gpus = {int(uuid.partition("-")[2]): amounts[GPU] for uuid, amounts in held.items() if GPU in amounts}
            assert list(gpus.values()) == [share] * count
            tally.take(node, gpus, cpu, memory, share)
            allocated += count * share
        demand += count * share
        curve[min(DEMAND, -(-100 * demand // capacity))] = 100 * allocated / capacity
    return curve, times


# The MIG mix.


def mig_mix(ledger, policy, load, seed):
    """The share of the slices asked for that were refused. Sizes are equally likely, and lifetimes exponential."""
    shapes = tuple((name, tuple(((1 << p.size) - 1) << start for start in p.starts)) for name, p in MIG.items())
    cards = [f"{host}-{number}" for host in range(MIG_HOSTS) for number in range(MIG_CARDS)]
    for host in range(MIG_HOSTS):
        providers.create(ledger, f"{host}", f"{host}")
    for uuid in cards:
        ledger.providers.put(replace(providers.create(ledger, uuid, uuid, uuid.split("-")[0]), budget=Budget(())))
        budgets.describe(ledger, uuid, shapes, (), 0)
    if policy != "first fit":
        ledger.forest.policy = policy
    rng, now, leaving, asked, refused = random.Random(seed), 0.0, [], 0, 0
    rate = load / 100 * 8 * len(cards) / statistics.mean(each.size for each in MIG.values())
    for number in range(MIG_ARRIVALS):
        now, shape, life, name = now + rng.expovariate(rate), rng.choice(list(MIG)), rng.expovariate(1), f"{number}"
        while leaving and leaving[0][0] <= now:
            allocations.deallocate(ledger, heapq.heappop(leaving)[1])
        if policy != "first fit":
            placed = place(ledger, name, Request((Group("_0", {shape: 1}, ours=True),)))
        elif placed := next((uuid for uuid in cards if budgets.budget_of(ledger, uuid).space.room(shape)), None):
            claim(ledger, name, {placed: {shape: 1}})
        if placed:
            heapq.heappush(leaving, (now + life, name))
        if now > 3:  # by then the fleet has filled
            asked, refused = asked + MIG[shape].size, refused + MIG[shape].size * (not placed)
    return 100 * refused / asked


def plot(path, lines, x_label, y_label):
    from matplotlib import pyplot  # only this option needs it

    figure, axes = pyplot.subplots(figsize=(6, 3.2), layout="constrained")
    for label, points in lines.items():
        axes.plot(*zip(*sorted(points.items()), strict=True), label=label)
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="the folder with the two CSV files of Alibaba's 2023 GPU trace")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--plots", type=Path, help="draw into this folder; needs matplotlib")
    parser.add_argument("--only", choices=["pack", "spread", *PUBLISHED], help="one policy, and no MIG mix")
    options = parser.parse_args()
    try:
        nodes = read(options.trace, "openb_node_list_gpu_node.csv", "cpu_milli", "memory_mib", "gpu")
        pods = read(options.trace, "openb_pod_list_default.csv", "cpu_milli", "memory_mib", "num_gpu", "gpu_milli")
    except OSError as error:
        parser.error(f"{error.filename}: {error.strerror}")
    seeds, refusals, curves = range(42, 42 + options.seeds), {}, {}
    with ProcessPoolExecutor() as pool:
        for policy in () if options.only else ("first fit", "pack"):
            runs = {load: [pool.submit(in_ledger, mig_mix, policy, load, s) for s in seeds[:3]] for load in MIG_LOADS}
            refusals[policy] = {load: statistics.mean(run.result() for run in each) for load, each in runs.items()}
            spelt = ", ".join(f"{share:.2f}% at {load}% load" for load, share in refusals[policy].items())
            print(f"MIG mix, {policy}: refused {spelt}", flush=True)
        for policy in [options.only] if options.only else (*PUBLISHED, "pack"):
            runs = [run.result() for run in [pool.submit(in_ledger, replay, nodes, pods, policy, s) for s in seeds]]
            curves[policy] = {x: statistics.mean(curve[x] for curve, _ in runs) for x in range(80, DEMAND + 1)}
            ends, times = [curve[DEMAND] for curve, _ in runs], [each for _, times in runs for each in times]
            note = f"{1000 * statistics.median(times):.1f} ms a pod" if times else f"published {PUBLISHED[policy]}%"
            print(
                f"Trace, {policy}: {statistics.mean(ends):.2f}% ({min(ends):.2f} to {max(ends):.2f}); {note}",
                flush=True,
            )
    if options.plots and not options.only:
        plot(options.plots / "packing-trace.png", curves, "Demand so far, % of GPU capacity", "Allocated, %")
        plot(options.plots / "packing-mig.png", refusals, "Offered load, % of capacity", "Memory slices refused, %")
    print(f"{curves[policy][DEMAND]:.2f}")


if __name__ == "__main__":
    main()
