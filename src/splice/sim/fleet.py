"""Real agents on simulated hosts, in one process, with ways to make things happen to each host."""

import contextlib
import io
import logging
import resource
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec.structs import replace

from splice.agent.config import Config
from splice.agent.loop import Agent
from splice.model.errors import Invalid, SpliceError, Unavailable
from splice.protocol import BitstreamView, Handle, HostName
from splice.sim import fpga
from splice.sim.kernel import Function, Guest, Kernel
from splice.sim.libvirt import SimulatedDomain, SimulatedLibvirt
from splice.sim.machine import SimulatedMachine
from splice.sim.spec import Spec, load_spec
from splice.transport import Connection

log = logging.getLogger(__name__)
Part = Handle | str  # a unit's handle, a PCI address, or the UUID of an mdev


class Host:
    """The hardware outlives the agent. Each change wakes the agent, so it need not scan often."""

    def __init__(self, name: str, spec: Spec, folder: Path, url: str, token: str | None) -> None:
        self.kernel = Kernel(name, spec)
        self.config = Config(selectors=spec.selectors, scan_interval=3600, libvirt=spec.libvirt)
        self.domains: dict[str, SimulatedDomain] = {}
        self.failure: SpliceError | None = None  # why the agent gave up
        self.folder, self.url, self.token = folder, url, token
        self._running: tuple[Agent, SimulatedMachine, threading.Thread] | None = None

    @property
    def name(self) -> str:
        return self.kernel.hostname

    # The agent.

    def start(self, wait: bool = True) -> None:
        """Start the agent, and unless told otherwise wait for its first report."""
        machine = SimulatedMachine(self.kernel)
        agent, self.failure = (
            Agent(self.config, machine, self.folder, self.url, lambda: self.token, self.libvirt(machine.killed)),
            None,
        )

        def run() -> None:
            try:
                agent.run()
            except SpliceError as error:
                self.failure = error

        self._running = (agent, machine, threading.Thread(target=run, daemon=True))
        self._running[2].start()
        if wait:
            self.wait()

    def wait(self, seconds: float = 60) -> None:
        """Until the server has the agent's first report."""
        deadline = time.monotonic() + seconds
        while self._running and not self._running[0].reported.wait(0.05):
            if self.failure:
                raise self.failure
            if time.monotonic() > deadline:
                raise Unavailable(f"{self.name} could not report to {self.url}. Is the server running?")

    def stop(self) -> None:
        """End the agent as kill -9 would, in the middle of whatever it is doing."""
        if self._running:
            (agent, machine, thread), self._running = self._running, None
            agent.stop()
            machine.killed.set()
            thread.join()

    def reboot(self, wait: bool = True) -> None:
        """Guests stop, and VFs, mdevs and driver bindings are lost. Drives keep their data."""
        self.stop()
        with self.changing() as kernel:
            kernel.reboot()
            for domain in self.domains.values():
                domain.live = None
        self.start(wait)

    def configure(self, **settings: Any) -> None:
        """Change every selector, and restart the agent. With `keep_ready=False` each bind waits for the host."""
        self.config = replace(self.config, selectors=tuple(replace(s, **settings) for s in self.config.selectors))
        if self._running:
            self.stop()
            self.start()

    # The hardware.

    @contextlib.contextmanager
    def changing(self) -> Iterator[Kernel]:
        with self.kernel.changed:
            yield self.kernel
            self.kernel.changed.notify_all()
        if self._running:
            self._running[0].wake()
            if keeper := self._running[0].keeper:
                keeper.woken.set()

    def libvirt(self, killed: threading.Event | None = None) -> SimulatedLibvirt:
        """The host's libvirt, as the agent or a person with virsh uses it."""
        return SimulatedLibvirt(self.kernel, self.domains, killed or threading.Event())

    def rename(self, name: str) -> None:
        with self.changing() as kernel:
            kernel.hostname = name

    def function(self, part: Part) -> Function:
        """Its `resets`, `driver`, `drive` and `region` can be read."""
        return self.kernel.functions[_parts(part)[0]]

    def set(self, part: Part | None = None, **knobs: object) -> None:
        """Set knobs of one function, or of all: `reset_fails`, `bind_fails`, `dead`, `bind_seconds`, `reset_seconds`,
        and for a drive `erase_fails`, `erase_lies`, `erase_seconds` and `critical_warning`, and for an FPGA
        `program_fails`, `program_seconds` and `clear_fails`.
        A reset can also be made to hang, with `flr_times_out` or `dies_on_reset`."""
        with self.changing() as kernel:
            for function in kernel.functions.values() if part is None else [self.function(part)]:
                for name, value in knobs.items():
                    owner = function if hasattr(function, name) else function.drive or function.region
                    if not hasattr(owner, name):
                        raise AttributeError(f"{function.address} has no knob {name}")
                    setattr(owner, name, value)

    def unplug(self, part: Part) -> None:
        with self.changing() as kernel:
            kernel.unplug(_parts(part)[0])

    def plug(self, card: Any, **changes: Any) -> None:
        """Put in a card, such as `host.function(address).card` from before it was unplugged."""
        with self.changing() as kernel:
            kernel.plug(replace(card, **changes))

    def swap(self, part: Part, **changes: Any) -> None:
        """Replace a card by one with another serial, and with `id=` or any other field of a card changed."""
        with self.changing() as kernel:
            old = self.function(part)
            kernel.unplug(old.address)
            kernel.plug(replace(old.card, **{"serial": f"{old.serial}-2"} | changes))

    # Guests.

    def hold(self, *units: Part, guest: str = "guest", running: bool = True, defined: bool = True) -> None:
        """Have a guest hold these. It is a running process, a libvirt domain, or both."""
        parts = tuple(part for unit in units for part in _parts(unit))
        with self.changing() as kernel:
            if running:
                kernel.start_guest(guest, parts, defined)
            else:
                kernel.guests[guest] = Guest(parts, False, True)

    def let_go(self, guest: str = "guest") -> None:
        with self.changing() as kernel:
            del kernel.guests[guest]

    def write(self, unit: Part, content: str) -> None:
        """Leave something on a unit, as its guest would."""
        part = _parts(unit)[0]
        function = self.kernel.functions.get(part)
        if function and function.drive:
            function.drive.blocks[function.index + 1][1000] = content.encode()
        else:
            (function or self.kernel.mdevs[part]).memory = content

    def read(self, unit: Part) -> str:
        """What a guest would find on a unit."""
        part = _parts(unit)[0]
        function = self.kernel.functions.get(part)
        if function and function.drive:
            return b"".join(function.drive.blocks[function.index + 1].values()).decode(errors="replace")
        return (function or self.kernel.mdevs[part]).memory


def _parts(unit: Part) -> tuple[str, ...]:
    return (unit,) if isinstance(unit, str) else (str(unit.uuid or unit.address), *unit.companions)


class Fleet:
    """`with Fleet(url, token, folder, "gpu", 2) as fleet` gives `fleet["gpu-1"]` and `fleet["gpu-2"]`, both reported.

    The folder keeps each host's identity. Hardware is in memory, so a new fleet is the same hosts, freshly booted.
    """

    def __init__(
        self, url: str, token: str | None, folder: Path, source: str | Path = "gpu", hosts: int | Iterable[str] = 1
    ) -> None:
        spec, stem = load_spec(source), Path(source).stem
        names = [f"{stem}-{number + 1}" for number in range(hosts)] if isinstance(hosts, int) else list(hosts)
        for name in names:
            try:
                msgspec.convert(name, HostName)
            except msgspec.ValidationError:
                raise Invalid(f"{name!r} is not a host name. Give --host with letters, digits, . - and _.") from None
        self.hosts = {name: Host(name, spec, folder / name, url, token) for name in names}
        self._server, self._bitstreams = (url, token), spec.bitstreams

    def _upload(self) -> SpliceError | None:
        try:
            with contextlib.closing(Connection(*self._server)) as connection:
                for each in self._bitstreams:
                    content = (fpga.gbs if each.format == "gbs" else fpga.xclbin)(each.interface, each.function)
                    connection.call("PUT", f"/bitstreams/{each.id}", BitstreamView, io.BytesIO(content))
        except SpliceError as error:
            return error
        return None

    def __getitem__(self, name: str) -> Host:
        return self.hosts[name]

    def __iter__(self) -> Iterator[Host]:
        return iter(self.hosts.values())

    def start(self, seconds: float = 60) -> Self:
        """Start every agent, a few at a time, and wait for each to report."""
        needed, (allowed, most) = 4 * len(self.hosts) + 256, resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= most < needed:
            raise Invalid(f"{len(self.hosts)} hosts need {needed} open files. Raise `ulimit -Hn`, or use fewer hosts.")
        if 0 <= allowed < needed:
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed, most))
        hosts, refused = list(self), self._upload()  # before any device is free, unless the server is yet to start
        try:
            for position, host in enumerate(hosts):
                host.start(wait=False)
                if position >= 8:
                    hosts[position - 8].wait(seconds)
            for host in hosts:
                host.wait(seconds)
            if refused and (refused := self._upload()):
                log.warning("The simulated bitstreams were not all added: %s", refused)
        except BaseException:
            self.stop()
            raise
        return self

    def stop(self) -> None:
        for host in self:
            host.stop()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()
