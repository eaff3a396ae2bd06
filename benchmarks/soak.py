"""Whether a server's memory stays flat under steady work.

Usage: python -m benchmarks.soak [--minutes N] [--hosts N]

The fault run's clients work on one server with real agents, while an operator's tools read lists, pages and metrics.
The first quarter is for caches to fill. It fails if the last quarter's mean is over 3% above the second's.
"""

import argparse
import asyncio
import os
import statistics
import sys
import tempfile
from pathlib import Path

import psutil
import uvloop

from tests.faults.clients import Clients
from tests.faults.site import Site

READS = ["/metrics", "/", "/v1/hosts", "/v1/devices", "/v1/history", "/v1/usage", "/v1/explain/flavors/large"]


async def soak(site, minutes):
    """For every 5 seconds: the operations so far, the megabytes of the server and of the agents, and open files."""
    async with site:
        with Path(os.devnull).open("wb") as nowhere:
            clients = Clients(site.wires(), site.rack_of, nowhere, seed=1, life=2)
            await clients.prepare()
            sessions = [asyncio.create_task(clients.session(number)) for number in range(len(site.rack_of))]
            server, *racks = (psutil.Process(each.process.pid) for each in (*site.servers, *site.racks))
            samples, clock = [], asyncio.get_running_loop().time
            end = clock() + 60 * minutes
            while clock() < end:
                await asyncio.sleep(5)
                for path in READS:
                    status, _ = await clients.wires[0].call("GET", path)
                    assert status == 200, f"{path} gave {status}"
                assert not any(session.done() for session in sessions), "a client is stuck"
                agents = sum(rack.memory_info().rss for rack in racks)
                samples.append((clients.answered, server.memory_info().rss / 1e6, agents / 1e6, server.num_fds()))
            for session in sessions:
                session.cancel()
            assert not site.crashes(), site.crashes()
            return samples


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--hosts", type=int, default=20)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        samples = uvloop.run(soak(Site(Path(folder), None, options.hosts, servers=1), options.minutes))
    print(
        "| Quarter | Operations so far | Server | Agents and simulator | Server's open files |\n|---|--:|--:|--:|--:|"
    )
    sizes = []
    for number in range(4):
        done, server, agents, files = zip(
            *samples[number * len(samples) // 4 : (number + 1) * len(samples) // 4], strict=True
        )
        sizes.append(size := statistics.mean(server))
        print(f"| {number + 1} | {done[-1]} | {size:.1f} MB | {statistics.mean(agents):.1f} MB | {max(files)} |")
    if sizes[3] > 1.03 * sizes[1]:
        sys.exit("The server's memory grew.")


if __name__ == "__main__":
    main()
