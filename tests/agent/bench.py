"""The simulated twin of the rig's machine. tests/kernel/bench.py has the real one, with the same methods."""

import contextlib
import threading
from pathlib import Path

from msgspec.structs import replace

from splice.agent.config import Config, Selector
from splice.agent.drivers import vfio
from splice.agent.drivers.nvme_cli import Controller
from splice.agent.loop import Agent
from splice.agent.machine import BLOCK
from splice.client import Client
from splice.sim.kernel import Kernel
from splice.sim.machine import SimulatedMachine
from splice.sim.spec import load_spec
from tests.harness import until

MARKER = b"the last holder's secret".ljust(BLOCK, b".")
BOOT_DISPLAY, UPLINK, PLAIN, DISK, GPU, AUDIO, SHARED_DISK, NIC, BEHIND_SWITCH = (
    f"0000:{place}"
    for place in ("00:0f.0", "00:10.0", "41:00.0", "42:00.0", "43:00.0", "43:00.1", "81:00.0", "82:00.0", "85:00.0")
)


class Mortal:
    """A machine that calls `die` when it has been changed `steps` times. Marking a disk counts as one change."""

    def __init__(self, machine, steps, die):
        self._machine, self._steps, self._die = machine, steps, die

    def __getattr__(self, name):
        def call(*arguments, **options):
            result = getattr(self._machine, name)(*arguments, **options)
            erasing = name == "run" and arguments[1] in ("format", "sanitize", "virt-mgmt")
            if erasing or name in ("write", "reset_bus") or (name == "write_block" and arguments[1] == 0):
                self._steps -= 1
                if self._steps == 0:
                    self._die()
            return result

        return call


class SimulatedBench:
    scan_interval = 0.1

    def __init__(self, spec=None):
        self.kernel = Kernel("bench", spec or load_spec(Path(__file__).with_name("rig.toml")))
        self.machine = SimulatedMachine(self.kernel)

    def wipe(self):
        """Lose what a reboot loses."""
        with self.kernel.changed:
            self.kernel.reboot()

    @contextlib.contextmanager
    def guest(self, *parts):
        """A process that has these functions or mdevs open."""
        with self.kernel.changed:
            self.kernel.start_guest(parts[0], parts, defined=False)
        try:
            yield
        finally:
            with self.kernel.changed:
                del self.kernel.guests[parts[0]]
                self.kernel.changed.notify_all()

    @contextlib.contextmanager
    def mounted(self, address):
        self.machine.write_block(disk_of(self.machine, address), 0, b"a file system")
        self.kernel.functions[address].drive.mounted_on = "/mnt"
        yield
        self.kernel.functions[address].drive.mounted_on = None

    @contextlib.contextmanager
    def nova(self, configuration):
        self.kernel.files["/etc/nova/nova.conf"] = configuration
        yield
        self.kernel.files.clear()

    def agent(self, config, folder, url, token, steps):
        """Start an agent. Returns a function that says whether it lives, and one that kills it."""
        machine = SimulatedMachine(self.kernel)

        def die():
            agent.stop()
            machine.killed.set()

        agent = Agent(config, Mortal(machine, steps, die), folder, url, lambda: token)
        thread = threading.Thread(target=agent.run)
        thread.start()
        return thread.is_alive, lambda: (die(), thread.join())


def disk_of(machine, address):
    return "/dev/" + next(iter(Controller(machine, address).disks().values()))


@contextlib.contextmanager
def as_guest_sees(machine, address):
    """The block device of a drive that is with VFIO. A guest would reach it with the same driver."""
    vfio.move(machine, address, "nvme")
    yield disk_of(machine, address)
    vfio.bind(machine, address)


class Site:
    """One host of the server, with its agent."""

    def __init__(self, bench, url, token, folder, name):
        self.bench, self.name, self.admin = bench, name, Client(url, token)
        self.folder, self.url, self.token = folder, url, token
        self.alive, self.stop = lambda: False, lambda: None
        self.config = Config(name=name, scan_interval=bench.scan_interval)

    def start(self, *selectors, steps=-1):
        """With the same selectors as before unless others are given. It is killed after `steps` changes."""
        self.stop()
        if selectors:
            self.config = replace(self.config, selectors=tuple(Selector(**each) for each in selectors))
        self.alive, self.stop = self.bench.agent(self.config, self.folder, self.url, self.token, steps)

    def device(self, address):
        known = self.name in (host.name for host in self.admin.hosts())
        return (
            next((each for each in self.admin.devices(self.name) if each.address == address), None) if known else None
        )

    def until(self, address, condition):
        """The device, once it is in this state or meets this condition."""
        met = condition if callable(condition) else lambda device: device.state == condition
        try:
            return until(lambda: (device := self.device(address)) and met(device) and device, 120, self.pause)
        except AssertionError:
            raise AssertionError(f"{self.device(address)} never became {condition}") from None

    @property
    def pause(self):
        return self.bench.scan_interval / 10

    def ready(self, address):
        """The device once it is all free, with its first erase confirmed if that is needed."""
        if self.until(address, lambda device: device.state in ("free", "quarantined")).state == "quarantined":
            self.admin.clean_device(self.device(address).uuid)
        return self.until(address, lambda device: device.state == "free" and not device.units)

    def ask(self, resource_class):
        if resource_class not in (profile.name for profile in self.admin.profiles()):
            self.admin.create_profile(resource_class, [{f"resources:{resource_class}": 1}])
        return self.admin.create_request(resource_class, self.name)

    def take(self, resource_class):
        """A bound request, and its handle."""
        request = self.admin.wait(self.ask(resource_class))
        assert request.state == "bound", request.detail
        return request, request.bindings[0].handle

    def release(self, request):
        self.admin.delete_request(request.uuid)
