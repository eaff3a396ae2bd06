"""Time the placing of standalone instances on simulated hosts, whose agents define each domain meanwhile.

Usage: python -m benchmarks.instances [HOSTS]
"""

import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.binding import timed
from tests.harness import Server, until
from tests.instances.guests import BARE, Guests


def main():
    hosts = int(sys.argv[1]) if sys.argv[1:] else 1000
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(folder) as server,
        server.simulate("gpu", "--hosts", hosts) as agents,
    ):
        client, guests = server.admin, Guests(server.admin)
        until(lambda: server.all_free(hosts) and all(host.room for host in client.hosts()), timeout=600, pause=2)
        guests.flavor("one", 2, 8192, resources__PGPU=1)
        guests.flavor(
            "numa", 16, 65536, hw__numa_nodes=2, hw__cpu_policy="dedicated", resources__PGPU=4, resources__CUSTOM_NIC=2
        )

        def settle():
            until(
                lambda: all(each.state in ("stopped", "running") for each in client.instances()), timeout=600, pause=0.5
            )

        def rate(name, count, action):
            started = time.perf_counter()
            action()
            placed = time.perf_counter() - started
            agents.resume()
            settle()
            print(
                f"{name}: {count / placed:.0f} placed a second, {count / (time.perf_counter() - started):.0f} defined"
            )

        print(f"| {hosts} hosts | Median | 99th percentile |\n|---|--:|--:|")
        timed(
            "Place a two-node guest with 4 GPUs and 2 NICs",
            hosts // 2,
            lambda n: client.create_instances(f"n{n}", "numa", BARE),
        )
        settle()
        timed("Start a guest, until it runs", hosts // 20, lambda n: guests.act(f"n{n}", "start"))
        timed(f"List the {hosts // 2} instances", 5, lambda _: client.instances())
        with ThreadPoolExecutor(8) as pool:

            def singly(prefix):
                list(pool.map(lambda n: client.create_instances(f"{prefix}{n}", "one", BARE), range(2 * hosts)))

            rate("One-GPU guests, 8 clients", 2 * hosts, lambda: singly("a"))
            agents.pause()
            rate("The same with the agents paused until all are placed", 2 * hosts, lambda: singly("p"))
        rate(
            "One-GPU guests, one call with --count",
            hosts,
            lambda: client.create_instances("b", "one", BARE, count=hosts),
        )


if __name__ == "__main__":
    main()
