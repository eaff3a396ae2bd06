"""One server with 10,000 agents: its memory, its CPU while idle, and how soon it has them all back after `kill -9`.

Usage: python -m benchmarks.connections [--hosts N] [--bound N]

The agents are light stand-ins, each on its own connection. They send the reports that a real agent made on the `gpu`
preset, answer every task, and poll and back off as the real agent does. It fails if a target is missed.
"""

import argparse
import asyncio
import hashlib
import random
import resource
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import msgspec
import psutil
import uvloop

from benchmarks.reports import copy_report
from splice.agent.link import Link
from splice.hosting import HostWork
from splice.protocol import Outcome
from splice.sim.fleet import Fleet
from tests.faults.wire import Wire
from tests.harness import Server, until

MEGABYTES, CORES, SECONDS = 600, 0.25, 60
decode_work = msgspec.json.Decoder(HostWork).decode


def real_reports(folder):
    """What a real agent says of its devices, first and once they are clean, and of its hypervisor."""
    with (
        patch.object(Link, "report", autospec=True, side_effect=Link.report) as devices,
        patch.object(Link, "guests", autospec=True, side_effect=Link.guests) as guests,
        Server(folder / "sample") as server,
        Fleet(server.url, server.token, folder / "sample" / "hosts"),
    ):
        until(lambda: server.all_free(1) and server.admin.hosts()[0].room)
    return devices.call_args_list[0].args[1], devices.call_args.args[1], guests.call_args.args[1]


class Agent:
    def __init__(self, name, port, enroller, reports):
        self.name, self.secret = name, hashlib.sha256(name.encode()).hexdigest()
        self.wire, self.enroller, self.reports = Wire(port, self.secret), enroller, reports
        self.at_rest, self.answered, self.troubles = asyncio.Event(), 0.0, 0

    async def run(self):
        seen, delay = "", 0.0
        while True:
            await asyncio.sleep(delay * random.uniform(0.5, 1))
            status, body = await self.wire.call("GET", f"/v1/agent/work?seen={seen}")
            if status == 401:
                await self.send("POST", "enrol", {"name": self.name, "secret": self.secret}, self.enroller)
            elif status != 200:
                seen, delay, self.troubles = "", min(delay * 2 + 0.2, 5), self.troubles + 1
            else:
                work, self.answered, delay = decode_work(body), time.monotonic(), 0
                if work.version != seen:
                    await self.obey(work)
                seen = work.version

    async def obey(self, work):
        first, clean, guests = self.reports
        if work.wants_report:
            await self.send("PUT", "report", copy_report(first, self.name))
            await self.send("PUT", "guests", guests)
        elif done := [Outcome(task.unit, task.attempt, "done") for task in work.tasks if task.goal == "clean"]:
            if first != clean:
                await self.send("PUT", "report", copy_report(clean, self.name))
            await self.send("POST", "outcomes", done)
        else:
            self.at_rest.set()

    async def send(self, method, what, body, wire=None):
        status, answer = await (wire or self.wire).call(method, f"/v1/agent/{what}", body, timeout=300)
        if status != 204:
            sys.exit(f"{self.name}: {what} gave {status} {answer}")


async def each_of(items, action, at_once=16):
    queue = iter(items)

    async def work():
        for item in queue:
            await action(item)

    await asyncio.gather(*(work() for _ in range(at_once)))


async def observe(server, agents, admin):
    """Two rounds of polls at rest, then a restart. Returns whether every target was met."""

    async def idle(seconds):
        process, troubles = psutil.Process(server.process.pid), sum(agent.troubles for agent in agents)
        began, used = time.monotonic(), sum(process.cpu_times()[:2])
        await asyncio.sleep(seconds)
        cores = (sum(process.cpu_times()[:2]) - used) / (time.monotonic() - began)
        assert all(agent.answered > began for agent in agents), "an agent was not answered"
        assert troubles == sum(agent.troubles for agent in agents), "an agent lost its connection"
        return process.memory_info().rss / 1e6, cores

    before, cores = await idle(40)
    killed = time.monotonic()
    server.kill()
    await asyncio.sleep(0.5)
    dead = time.monotonic()  # whatever it had sent has been read
    await asyncio.to_thread(server.start)
    ready = time.monotonic() - killed
    while any(agent.answered < dead for agent in agents):
        await asyncio.sleep(0.2)
    back = time.monotonic() - killed
    after, _ = await idle(25)
    for agent in random.sample(agents, min(200, len(agents))):
        assert b'"state":"up"' in (await admin.call("GET", f"/v1/hosts/{agent.name}"))[1]
    print(f"| {before:.0f} MB | {cores:.2f} | {ready:.1f} s | {back:.1f} s | {after:.0f} MB |", flush=True)
    return max(before, after) < MEGABYTES and cores < CORES and back < SECONDS


async def measure(server, hosts, bound, reports):
    admin, running = Wire(server.port, server.token), []
    agents = [Agent(f"gpu-{number + 1}", server.port, admin, reports) for number in range(hosts)]

    async def join(agent):
        running.append(asyncio.create_task(agent.run()))
        await agent.at_rest.wait()

    async def bind(agent):
        request = {"profile": "some", "host": agent.name, "uuid": agent.secret[:32]}
        status, answer = await admin.call("POST", "/v1/requests", request, timeout=300)
        assert status == 201 and b'"state":"bound"' in answer, answer

    began = time.monotonic()
    await each_of(agents, join)
    print(f"{hosts} hosts joined in {time.monotonic() - began:.0f} s.", flush=True)
    if bound:
        await admin.call("POST", "/v1/profiles", {"name": "some", "groups": [{"resources:PGPU": bound}]})
        await each_of(agents, bind)
    print("| Memory | Cores, idle | Serving again | All back | Memory then |\n|--:|--:|--:|--:|--:|")
    return await observe(server, agents, admin)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hosts", type=int, default=10_000)
    parser.add_argument("--bound", type=int, choices=range(9), default=4, help="of each host's 8 GPUs")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryDirectory() as folder:
        reports = real_reports(Path(folder))
        with Server(folder) as server:
            met = uvloop.run(measure(server, options.hosts, options.bound, reports))
    if not met:
        sys.exit(f"A target was missed: {MEGABYTES} MB, {CORES} cores, {SECONDS} s.")


if __name__ == "__main__":
    main()
