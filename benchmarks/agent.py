"""The agent's speed and memory. Run `python -m benchmarks.agent [scan|latency|idle|fleet]...` from the project's root.

No device of this machine is touched: the real agent process here drives only the fake device.
"""

import contextlib
import sqlite3
import statistics
import sys
import tempfile
import time
from pathlib import Path
from queue import SimpleQueue

import psutil

from splice.agent.config import Config, Selector
from splice.agent.machine import Linux
from splice.agent.scan import Bus
from splice.agent.survey import survey
from splice.sim.fleet import Fleet
from tests.harness import Process, Server, until


def spread(seconds):
    ranked = sorted(1000 * each for each in seconds)
    return f"median {statistics.median(ranked):.1f} ms, worst {ranked[-1]:.1f} ms of {len(ranked)}"


def timed(action, times):
    for _ in range(times):
        start = time.perf_counter()
        action()
        yield time.perf_counter() - start


def make_tree(root):
    """Eight NICs with 124 VFs each, all of the VFs with VFIO, as ordinary files."""
    (root / "bus/pci/devices").mkdir(parents=True)
    for card in range(8):
        pf, *vfs = (f"0000:{0x10 + card:02x}:{n >> 3:02x}.{n & 7}" for n in range(125))
        for number, address in enumerate((pf, *vfs)):
            folder = root / f"devices/pci0000:00/0000:00:0{card}.0/{address}"
            folder.mkdir(parents=True)
            files = {"vendor": "0x15b3", "device": "0x1021", "class": "0x020000", "numa_node": "0"}
            links = {"iommu_group": card * 125 + number, "driver": "vfio-pci", "physfn": pf}
            if address == pf:
                files["sriov_totalvfs"] = "124"
                links = {"iommu_group": card * 125, "driver": "mlx5_core"} | {
                    f"virtfn{n}": a for n, a in enumerate(vfs)
                }
            for name, value in files.items():
                (folder / name).write_text(f"{value}\n")
            for name, value in links.items():
                (folder / name).symlink_to(f"../{value}")
            (root / "bus/pci/devices" / address).symlink_to(f"../../../{folder.relative_to(root)}")


def scan(folder):
    make_tree(folder)
    machine, config = Linux(folder), Config(selectors=(Selector(id="15b3:1021", vfs=124),))

    def whole_pass():
        devices = survey(machine, config, {})[0].values()
        assert all(device.driver.settled(()) and not device.driver.refusal() for device in devices)
        assert sum(len(device.report((), None).deployables[0].shapes[0].handles) for device in devices) == 992

    assert len(Bus(machine).functions) == 1000
    print("scan of 1,000 functions:", spread(timed(lambda: Bus(machine), 30)))
    print("scan, checks and report, all 992 VFs selected:", spread(timed(whole_pass, 30)))
    if count := len(Bus(Linux()).functions):
        each = statistics.median(timed(lambda: Bus(Linux()), 300)) / count
        print(f"scan of this machine's real /sys ({count} functions): {each * 1e6:.0f} µs a function")


def latency(folder):
    """From before the request is sent, and so before its commit, until the agent first changes the hardware."""
    with Server(folder) as server, Fleet(server.url, server.token, folder / "hosts") as fleet:
        host, probes, taken = fleet["gpu-1"], SimpleQueue(), []
        host.configure(keep_ready=False)
        probe = host.kernel.probe
        host.kernel.probe = lambda function: (probes.put(time.perf_counter()), probe(function))
        server.admin.create_profile("one", [{"resources:PGPU": 1}])
        for _ in range(200):
            until(lambda: server.all_free(1))
            while not probes.empty():
                probes.get()
            start = time.perf_counter()
            request = server.admin.create_request("one")
            taken.append(probes.get() - start)
            server.admin.delete_request(server.admin.wait(request).uuid)
    print("request to the agent's first action:", spread(taken))


def cpu_share(process, seconds):
    before = sum(process.cpu_times()[:2])
    time.sleep(seconds)
    return f"{100 * (sum(process.cpu_times()[:2]) - before) / seconds:.1f}% of a core"


def rows(server):
    with contextlib.closing(sqlite3.connect(next(server.state.glob("*.db")))) as database:
        return {line for line in database.iterdump() if line.startswith("INSERT")}


def idle(folder):
    (folder / "agent.toml").write_text('name = "idle"\n[[device]]\ndriver = "fake"\n')
    with Server(folder) as server, Process(folder, "agent", "--config", folder / "agent.toml") as agent:
        until(lambda: server.all_free(1))
        process, before = psutil.Process(agent.process.pid), rows(server)
        share = cpu_share(process, 65)
        changed = {line.split('"')[1] for line in before ^ rows(server)}
        print(f"idle agent: {process.memory_info().rss / 1e6:.1f} MB resident, {share}")
        print("tables that changed in 65 s:", ", ".join(changed) or "none")


def fleet(folder):
    with Server(folder) as server:
        start = time.perf_counter()
        with server.simulate("gpu", "--hosts", 1000) as simulator:
            until(lambda: "Ctrl-C" in simulator.log.read_text(), 300, 0.1)
            print(f"1,000 simulated hosts reported in {time.perf_counter() - start:.0f} s")
            process = psutil.Process(simulator.process.pid)
            time.sleep(5)
            print(f"at rest: {cpu_share(process, 40)}, {process.memory_info().rss / 1e6:.0f} MB resident")


if __name__ == "__main__":
    measures = {each.__name__: each for each in (scan, latency, idle, fleet)}
    for name in sys.argv[1:] or measures:
        with tempfile.TemporaryDirectory() as scratch:
            measures[name](Path(scratch))
