"""Time the main job on simulated hosts: choose, claim and bind, and a restart of the server.

Usage: python -m benchmarks.binding [HOSTS]
"""

import statistics
import sys
import tempfile
import time
from contextlib import suppress

import psutil

from splice.model.errors import NoFit
from tests.harness import Server, until


def timed(name, count, action):
    times, results = [], []
    for number in range(count):
        started = time.perf_counter()
        results.append(action(number))
        times.append(1000 * (time.perf_counter() - started))
    print(f"| {name} | {statistics.median(times):.2f} ms | {sorted(times)[int(count * 0.99)]:.2f} ms |", flush=True)
    return results


def main():
    hosts = int(sys.argv[1]) if sys.argv[1:] else 1000
    with tempfile.TemporaryDirectory() as folder, Server(folder) as server, server.simulate("gpu", "--hosts", hosts):
        until(lambda: server.all_free(hosts), timeout=600, pause=2)
        client = server.admin
        for count in (1, 4, 9):
            client.create_profile(f"gpus-{count}", [{"resources:PGPU": count}])

        def refuse(_):
            with suppress(NoFit):
                client.create_request("gpus-9")

        print(f"| {hosts} hosts | Median | 99th percentile |\n|---|--:|--:|")
        made = timed("Choose, claim and bind 1 GPU", 2 * hosts, lambda _: client.create_request("gpus-1"))
        made += timed("Choose, claim and bind 4 GPUs", hosts // 2, lambda _: client.create_request("gpus-4"))
        assert all(request.state == "bound" for request in made)
        timed("Refuse 9 GPUs, with the reason", 20, refuse)
        timed("Show a request", hosts, lambda number: client.request(made[number].uuid))
        timed("List the hosts", 5, lambda _: client.hosts())
        timed(f"List the {10 * hosts} devices", 5, lambda _: client.devices())
        timed(f"List the {len(made)} requests", 5, lambda _: client.requests())
        timed("Release", hosts // 2, lambda number: client.delete_request(made[number].uuid))
        timed("`splice request create`", 10, lambda _: server.cli("request", "create", "gpus-1").check_returncode())
        print(f"Server memory: {psutil.Process(server.process.pid).memory_info().rss / 1e6:.0f} MB")
        timed(
            "From `kill -9` to the next bind",
            5,
            lambda _: (server.kill(), server.start(), server.admin.create_request("gpus-1")),
        )


if __name__ == "__main__":
    main()
