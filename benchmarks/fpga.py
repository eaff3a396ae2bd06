"""Count the reprogrammings that preference saves, time its ordering, and time a large bitstream.

Usage: python -m benchmarks.fpga [savings|ordering|large]...

Savings: real agents on 100 simulated FPGAs, and five functions asked for in the proportions 1, 1/2 ... 1/5. Guests
come until 70 are there; then a random one leaves before each arrival. Each claims a candidate and binds, as Nova does.
With preference it asks for the function. Without, it asks for any FPGA and names the bitstream only in the bind, which
still skips one that happens to be loaded. The simulated regions do the counting.
"""

import io
import json
import os
import random
import secrets
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
from msgspec.structs import replace

from benchmarks.vgpu import Wire
from splice.agent.link import Link
from splice.protocol import DeployableReport, DeviceReport, Region, Report, Shape
from splice.sim import fpga
from splice.sim.fleet import Fleet
from tests.fpga.place import ARQS, D5005, Site
from tests.harness import Server, until

FUNCTIONS = ["gzip", "aes", "fft", "regex", "h264"]
HOSTS, CARDS, HELD, ARRIVALS, SEED = 25, 4, 70, 600, 7
ADDRESSES = [f"0000:{0x41 + number:x}:00.0" for number in range(CARDS)]
CARD = '[[card]]\naddress = "{}"\nid = "8086:0b2b"\nkind = "dfl"\ninterface = "{}"\nmax_vfs = 1\n'


def declare(site):
    for name in FUNCTIONS:
        site.upload(name)
        site.admin.create_function(name, bitstreams=[name])
        site.admin.create_profile(name, [{f"resources:CUSTOM_{name.upper()}": 1}])
        site.admin.create_profile(f"{name}-by-id", [{"resources:FPGA": 1, "accel:bitstream_id": name}])


def hosts(site, count):
    spec = site.folder / "card.toml"
    spec.write_text("".join(CARD.format(each, D5005) for each in ADDRESSES) + '[[device]]\nid = "8086:0b2b"\n')
    fleet = site.enter_context(Fleet(site.server.url, site.server.token, site.folder / "hosts", spec, count))
    until(lambda: site.server.all_free(count), pause=0.2)
    return fleet


def reprogrammings(site, prefers, picks_first):
    fleet, mix, chance, guests = hosts(site, HOSTS), random.Random(SEED), random.Random(SEED), []
    declare(site)
    host_of = {device.providers[0]: (fleet[device.host], device.address) for device in site.admin.devices()}
    for _ in range(ARRIVALS):
        if len(guests) == HELD:
            instance, provider = guests.pop(mix.randrange(HELD))
            site.server.http("DELETE", f"{ARQS}?instance={instance}")
            site.server.http("DELETE", f"/placement/allocations/{instance}")
            site.host, address = host_of[provider]
            until(lambda address=address: site.device(address).state == "free", pause=0.005)
        (name,) = mix.choices(FUNCTIONS, [1 / rank for rank in range(1, 6)])
        found = site.candidates({f"resources:CUSTOM_{name.upper()}" if prefers else "resources:FPGA": 1})
        candidate = found[0] if picks_first else chance.choice(found)
        instance, (provider,) = site.claim(candidate), candidate["mappings"]["_g"]
        site.host, address = host_of[provider]
        site.bind(name if prefers else f"{name}-by-id", provider, instance)
        assert site.resolved(instance)[0]["state"] == "Bound" and site.device(address).bitstream == name
        guests.append((instance, provider))
    return sum(host.function(address).region.programmings for host, address in host_of.values())


def savings(sites):
    print(f"Programmings for {ARRIVALS} guests on {HOSTS * CARDS} FPGAs, of which the first {HELD} cannot be avoided")
    for title, *how in (("random FPGA", False, False), ("first FPGA", False, True), ("preference", True, True)):
        print(f"  {title:12} {reprogrammings(next(sites), *how):4}", flush=True)


def ordering(sites, count=1000):
    """Reports are sent without agents. One region in six is blank."""
    site, mix = next(sites), random.Random(SEED)
    declare(site)
    loaded = [None, *(each.sha256 for each in site.admin.bitstreams())]
    for number in range(count):
        link = Link(site.server.url, secrets.token_hex(20), lambda: site.server.token)
        link.enrol(f"host-{number}")
        part = DeployableReport("", (Shape("FPGA", (2,)),))
        parts = [replace(part, key=each, region=Region("FPGA", 2, (D5005,), mix.choice(loaded))) for each in ADDRESSES]
        link.report(
            Report(f"host-{number}", tuple(DeviceReport(p.key, "fpga", "dfl", deployables=(p,)) for p in parts))
        )
        link.close()
    wire = Wire(site.server)
    for limit in (1000, 1):
        times = {"FPGA": [], "CUSTOM_GZIP": []}
        for _ in range(40):
            for name, taken in times.items():
                elapsed, _, data = wire.timed("GET", f"/allocation_candidates?resources_g={name}:1&limit={limit}")
                taken.append(elapsed)
                assert wire.claim(json.loads(data)["allocation_requests"][-1]["allocations"])[1] == 204
        plain, preferring = map(median, times.values())
        print(f"Limit {limit}: {plain:.2f} ms plain, {preferring:.2f} by preference ({preferring / plain:.2f}x)")


def large(sites, megabytes=200):
    site = next(sites)
    (site.host,) = hosts(site, 1)
    content, server = (
        io.BytesIO(fpga.gbs(D5005, "large", os.urandom(megabytes << 20))),
        psutil.Process(site.server.process.pid),
    )
    before, started = sum(each.memory_info().rss for each in (server, *server.children())), time.perf_counter()
    site.admin.upload_bitstream("large", content)
    print(f"Upload of {megabytes} MB: {time.perf_counter() - started:.1f} s")
    for title in ("with its download", "already loaded"):
        profile, started = site.profile({"resources:FPGA": 1, "accel:bitstream_id": "large"}), time.perf_counter()
        request = site.admin.wait(site.admin.create_request(profile))
        assert request.state == "bound"
        print(f"Request, {title}: {time.perf_counter() - started:.3f} s")
        site.release(request)
    growth = sum(each.memory_info().rss for each in (server, *server.children())) - before
    print(f"The server grew by {growth >> 20} MB")


def fresh_sites():
    while True:
        with (
            tempfile.TemporaryDirectory() as folder,
            Server(folder, config="silent_after = 3600") as server,
            Site(server, Path(folder)) as site,
        ):
            yield site


if __name__ == "__main__":
    sites = fresh_sites()
    for part in sys.argv[1:] or ("savings", "ordering", "large"):
        {"savings": savings, "ordering": ordering, "large": large}[part](sites)
    sites.close()
