"""Create, bind, get and delete an ARQ: Splice beside Cyborg 17, under the same Keystone and Nova.

Usage: python -m benchmarks.accelerator [SECONDS]      Exits with 1 if a target is missed.
"""

import http.client
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil

from tests.harness import until
from tests.openstack import stack
from tests.openstack.cloud import ARQS, FAKE, Cloud, binding
from tests.openstack.deployment import delete_servers, endpoints, keystone_server

CLIENTS, PER_CALL = 8, 250
EVENT = "Creating event accelerator-request-bound"  # as nova-api logs one that it has taken


class Job(NamedTuple):
    url: str
    headers: dict
    patch: list
    instance: str
    seconds: float
    awaits_event: bool  # deletes only once Nova has taken the bind's event


class Run(NamedTuple):
    median: float  # milliseconds a cycle
    rate: float  # cycles a second
    cycles: int
    events: int  # that Nova accepted


def cycles(job):
    """One client's cycles, as Nova makes them, and the time of each."""
    url = urlsplit(job.url)
    connection = http.client.HTTPConnection(url.netloc, timeout=300)

    def call(method, query, status, body=None):
        connection.request(method, url.path + ARQS + query, body and json.dumps(body), job.headers)
        response = connection.getresponse()
        content = response.read()
        assert response.status == status, (method, response.status, content)
        return content

    def await_event(uuid):
        heard = b""
        while f"{EVENT}:{uuid}".encode() not in (heard := heard + novas_log.read()):
            time.sleep(0.002)

    novas_log = stack.log("nova-api").open("rb")
    novas_log.seek(0, os.SEEK_END)
    times, end = [], time.perf_counter() + job.seconds
    while (started := time.perf_counter()) < end:
        (arq,) = json.loads(call("POST", "", 201, {"device_profile_name": "one"}))["arqs"]
        call("PATCH", "", 202, {arq["uuid"]: job.patch})
        while (state := json.loads(call("GET", f"?instance={job.instance}", 200))["arqs"][0]["state"]) != "Bound":
            assert state == "BindStarted", state
        if job.awaits_event:
            await_event(arq["uuid"])
        call("DELETE", f"?instance={job.instance}", 204)
        times.append(time.perf_counter() - started)
    return times


def events():
    return stack.log("nova-api").read_text().count(EVENT)


def measure(instances, seconds, clean=lambda: True, awaits_event=False):
    """With a client process for each instance. The clock stops when every unit is clean and on offer again."""
    cloud, jobs = Cloud(), []
    tokens = {"X-Auth-Token": cloud.token("demo"), "X-Service-Token": cloud.token("nova")}
    for number, instance in enumerate(instances):
        host = stack.HOSTS[number % len(stack.HOSTS)]
        patch = binding(host, cloud.provider(f"{host}_FakeDevice")["uuid"], instance)
        jobs.append(
            Job(
                cloud.url("accelerator"),
                tokens | {"Content-Type": "application/json"},
                patch,
                instance,
                seconds,
                awaits_event,
            )
        )
    with multiprocessing.Pool(len(jobs)) as pool:
        pool.map(cycles, [job._replace(seconds=0.2) for job in jobs], 1)  # each service validates the tokens
        before, started = events(), time.perf_counter()
        times = [each for client in pool.map(cycles, jobs, 1) for each in client]
        until(clean, pause=0.002)
        elapsed = time.perf_counter() - started
    run = Run(1000 * statistics.median(times), len(times) / elapsed, len(times), events() - before)
    print(f"{len(jobs)} clients: {run}", file=sys.stderr)
    return run


def fill(count, user="demo"):
    """Give the project of `user` `count` more ARQs."""
    cloud = Cloud()
    asked = {"device_profile_name": cloud.flavor("bulk", {"resources:FPGA": str(PER_CALL)})}
    for _ in range(count // PER_CALL):
        assert len(cloud.call("accelerator", "POST", ARQS, asked, user=user)["arqs"]) == PER_CALL


def megabytes(*processes):
    family = [each for process in processes for each in (process, *process.children(recursive=True))]
    return sum(each.memory_full_info().pss for each in family) / 1e6


def upstream(seconds):
    stack.empty_upstream()
    stack.use_upstream()
    cloud = Cloud()
    cloud.flavor("one", FAKE)
    # Cyborg refuses a bind for an instance that Nova does not know, and Splice releases it.
    instances = [cloud.boot(cloud.flavor("plain")) for _ in range(CLIENTS)]
    figures = {"one": measure(instances[:1], seconds), "many": measure(instances, seconds)}
    figures["every event"] = measure(instances, seconds, awaits_event=True)
    figures["memory"] = megabytes(*map(stack.process, ("cyborg-api", "cyborg-conductor", "placement")))
    fill(5000)
    figures["5,000"] = measure(instances[:1], seconds)
    stack.stop(*stack.CYBORGS, "placement")
    return instances, figures


def splice(instances, seconds, folder):
    hosts = [word for host in stack.HOSTS for word in ("--host", host)]
    with keystone_server(folder) as server, server.simulate("fake", *hosts):

        def clean():
            return server.all_free(len(stack.HOSTS))

        stack.switch(*endpoints(server))
        until(clean)
        Cloud().flavor("one", FAKE)
        figures = {"one": measure(instances[:1], seconds, clean), "many": measure(instances, seconds, clean)}
        figures["every event"] = measure(instances, seconds, clean, awaits_event=True)
        figures["memory"] = megabytes(psutil.Process(server.process.pid))
        for name, more, user in (("5,000", 5000, "demo"), ("50,000", 45000, "admin")):  # a member has a limit
            fill(more, user)
            figures[name] = measure(instances[:1], seconds, clean)
        figures["many full"] = measure(instances, seconds, clean)
        figures["memory full"] = megabytes(psutil.Process(server.process.pid))
        delete_servers(Cloud())
    return figures


def report(old, new):
    """Print the table, and return the targets that were missed."""
    rows = [
        ("One cycle, median", f"{old['one'].median:.0f} ms", f"{new['one'].median:.2f} ms"),
        (f"Cycles a second, {CLIENTS} clients", f"{old['many'].rate:.1f}", f"{new['many'].rate:.0f}"),
        (
            "Events that Nova took in that run",
            *(f"{e['many'].events} for {e['many'].cycles} binds" for e in (old, new)),
        ),
        ("The same, if each cycle waits for its event", *(f"{e['every event'].rate:.1f}" for e in (old, new))),
        ("One cycle among 5,000 ARQs", f"{old['5,000'].median:.0f} ms", f"{new['5,000'].median:.2f} ms"),
        ("One cycle among 50,000 ARQs", "not run", f"{new['50,000'].median:.2f} ms"),
        ("Cycles a second among 50,000 ARQs", "not run", f"{new['many full'].rate:.0f}"),
        ("PSS, with Placement", f"{old['memory']:.0f} MB", f"{new['memory']:.0f} MB"),
        ("PSS with 50,000 ARQs", "not run", f"{new['memory full']:.0f} MB"),
    ]
    print("| | Cyborg 17 | Splice |\n|---|--:|--:|", *(f"| {' | '.join(row)} |" for row in rows), sep="\n")
    faster, more = old["one"].median / new["one"].median, new["many"].rate / old["many"].rate
    strict = new["every event"].rate / old["every event"].rate
    growth = new["50,000"].median / new["one"].median
    targets = {
        f"{faster:.1f} times as fast (target: 20)": faster >= 20,
        f"{more:.1f} times the throughput (target: 10)": more >= 10,
        f"{strict:.1f} times if each cycle waits for its event (target: 10)": strict >= 10,
        f"{growth:.2f} of the time with 50,000 ARQs (target: 1, within the 0.1 by which runs vary)": growth <= 1.1,
        f"{new['memory']:.0f} MB (target: under 130)": new["memory"] < 130,
    }
    print("", *(f"{'met   ' if met else 'MISSED'} {text}" for text, met in targets.items()), sep="\n")
    return not all(targets.values())


def main():
    seconds = float(sys.argv[1]) if sys.argv[1:] else 10
    with stack.running(), tempfile.TemporaryDirectory() as folder:
        instances, old = upstream(seconds)
        return report(old, splice(instances, seconds, folder))


if __name__ == "__main__":
    sys.exit(main())
