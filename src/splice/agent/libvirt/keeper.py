"""The guests' own reconcile loop. It has its own thread, so a libvirt that hangs holds up no device."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial

from msgspec.structs import replace

from splice.agent.config import Guests
from splice.agent.libvirt import capacity, domain, orders, resources, storage, traits, unmanaged
from splice.agent.libvirt.hypervisor import Domain, Hypervisor
from splice.agent.link import Link
from splice.agent.machine import Fault, Machine
from splice.agent.survey import explain
from splice.agent.work import begin
from splice.hosting import (
    NO_DOMAIN,
    Compute,
    GuestReport,
    GuestStatus,
    GuestTask,
    HostWork,
    Layout,
    Order,
    UnmanagedDomain,
)
from splice.model.errors import SpliceError

log = logging.getLogger(__name__)
LIBVIRT_TIMEOUT_SECONDS = 60.0


class Keeper:
    def __init__(self, settings: Guests, hypervisor: Hypervisor, machine: Machine, link: Link, name: Callable[[], str]):
        self._settings, self._hypervisor, self._machine = settings, hypervisor, machine
        self._link, self._name = link, name
        self._work: HostWork | None = None
        self._jobs: dict[str, tuple[str, Future[GuestStatus]]] = {}  # by instance: the order's serial, and its answer
        self._told: dict[str, GuestStatus] = {}
        self._compared: dict[str, tuple[tuple[Layout, object, Domain | None], GuestStatus]] = {}
        self._compute: Compute | None = None  # as last told
        self._traits: tuple[str, ...] = ()  # read once, because they change only with the hardware or QEMU
        self._described: dict[Domain, UnmanagedDomain | None] = {}
        self.woken = threading.Event()
        self._reported_timeout = False

    def hear(self, work: HostWork) -> None:
        # A server that was upgraded or restored may lack what an earlier report told it.
        needs_report = work.wants_report or (self._work and work.epoch != self._work.epoch)
        if needs_report:
            self._compute = None
        if needs_report or not self._work or work.guests != self._work.guests:
            self._work = work
            self.woken.set()

    def run(self, may_report: threading.Event, stopped: threading.Event, interval: float) -> None:
        delay = interval
        while True:
            self.woken.wait(delay)
            self.woken.clear()
            while not (stopped.is_set() or may_report.wait(1)):
                pass
            if stopped.is_set():
                return
            if self._reported_timeout:
                self._reported_timeout, self._compute = False, None
            watchdog = threading.Timer(LIBVIRT_TIMEOUT_SECONDS, self._report_timeout)
            watchdog.daemon = True
            watchdog.start()
            try:
                self._pass(stopped)
                delay = interval
            except Exception as error:
                if delay == interval and not stopped.is_set():
                    log.warning("%s: %s", self._name(), explain(error), exc_info=not isinstance(error, SpliceError))
                delay = min(interval / 2, 1)
            finally:
                watchdog.cancel()

    def _report_timeout(self) -> None:
        """libvirt's calls have no timeout, so without this report the guests would keep their last state."""
        problem = f"libvirt has not answered for {LIBVIRT_TIMEOUT_SECONDS:g} s. Check libvirtd and the guests' storage."
        log.warning("%s: %s", self._name(), problem)
        compute = Compute((), self._settings.cpu_allocation_ratio, self._settings.disk_gb, (), problem)
        try:
            self._link.guests(GuestReport(compute, ()))
        except SpliceError as error:
            log.warning("%s: %s", self._name(), error)
        self._reported_timeout = True
        self.woken.set()

    def _pass(self, stopped: threading.Event) -> None:
        if (work := self._work) is None:
            return
        settings, statuses = self._settings, []
        compute = Compute((), settings.cpu_allocation_ratio, settings.disk_gb, ())
        try:
            names = self._hypervisor.names()
            strangers = tuple(sorted(set(names).difference(task.name for task in work.guests)))
            mounts = self._list_mounts() if work.guests else ()
            statuses = [status for task in work.guests if (status := self._status(task, mounts))]
            compute = replace(compute, nodes=capacity.nodes(self._machine, settings), strangers=strangers)
            if not self._traits:
                self._traits = traits.read_traits(self._machine, domain.read(self._hypervisor.get_capabilities()))
            compute = replace(compute, unmanaged=self._list_unmanaged(names, work), traits=self._traits)
        except Fault as fault:
            compute = replace(compute, problem=str(fault))
        if self._compute is None:
            self._told = {}
        news = tuple(status for status in statuses if self._told.get(status.uuid) != status)
        if (news or compute != self._compute) and not stopped.is_set():  # a shutdown interrupts libvirt's calls
            self._link.guests(GuestReport(compute, news, epoch=work.epoch))
            self._compute, self._told = compute, {status.uuid: status for status in statuses}
        for uuid in set(self._compared).difference(task.uuid for task in work.guests):
            del self._compared[uuid]
        listed = {task.uuid for task in work.guests if task.order}
        self._jobs = {uuid: job for uuid, job in self._jobs.items() if uuid in listed or not job[1].done()}

    def _list_unmanaged(self, names: list[str], work: HostWork) -> tuple[UnmanagedDomain, ...]:
        """Instances are known by their domains' uuids. A domain's XML is parsed only when it has changed."""
        uuids = {task.domain for task in work.guests}
        compared = [self._compared[task.uuid][0][-1] for task in work.guests if task.uuid in self._compared]
        instance_names = {found.name for found in compared if found}
        candidates = (self._hypervisor.find(name) for name in names if name not in instance_names)
        self._described = {
            found: self._described[found]
            if found in self._described
            else unmanaged.describe_domain(found, capacity.read_default_page_kib(self._machine))
            for found in candidates
            if found and found.uuid not in uuids
        }
        return tuple(filter(None, self._described.values()))

    def _status(self, task: GuestTask, mounts: Sequence[storage.Mount]) -> GuestStatus | None:
        """None while an order is being carried out."""
        job = self._jobs.get(task.uuid)
        if job and not job[1].done():
            return None
        if task.order is None:
            return self._look(task, mounts)[0]
        if job and job[0] == task.order.serial:
            if not job[1].exception():
                return job[1].result()
            del self._jobs[task.uuid]  # libvirt went away, so nobody knows how it ended; it is done again
            raise Fault(explain(job[1].exception()))  # type: ignore[arg-type]
        self._jobs[task.uuid] = task.order.serial, begin(partial(self._carry_out, task, task.order), self.woken.set)
        return None

    def _carry_out(self, task: GuestTask, order: Order) -> GuestStatus:
        xml = error = None
        verbs = orders.Orders(self._hypervisor, self._machine, self._settings, self._name(), task, order)
        try:
            xml = getattr(verbs, order.verb)()
        except Exception as failure:
            error = explain(failure)
        log.info("%s: %s %s: %s", self._name(), order.verb, task.name, error or "done")
        status, found = self._look(task, self._list_mounts())
        status = replace(status, serial=order.serial, error=error, xml=xml, overrides=tuple(verbs.overrides))
        uuid = domain.read(xml).findtext("uuid") if xml else None
        return replace(status, domain=uuid, autostart=bool(found and found.autostart))

    def _list_mounts(self) -> Sequence[storage.Mount]:
        return storage.list_mounts(self._machine, self._settings.shared_storage)

    def _look(self, task: GuestTask, mounts: Sequence[storage.Mount]) -> tuple[GuestStatus, Domain | None]:
        """A domain's XML is parsed only when it, its layout or the host's mounts have changed."""
        facts = task.layout, mounts, (found := orders.find(self._hypervisor, task))
        if not ((known := self._compared.get(task.uuid)) and known[0] == facts):
            status = _compare(task, found)
            if found:
                roots = [domain.read(xml) for xml in (found.live, found.config) if xml]
                identified = resources.identify_resources(self._machine, self._hypervisor, mounts, roots)
                status = replace(status, resources=identified)
            known = self._compared[task.uuid] = facts, status
        return known[1], found


def _compare(task: GuestTask, found: Domain | None) -> GuestStatus:
    if found is None:
        return GuestStatus(task.uuid, False, NO_DOMAIN)
    roots = [domain.read(xml) for xml in (found.live, found.config) if xml]
    drift = next(filter(None, (domain.drift(root, task.layout) for root in roots)), None)
    foreign = tuple(sorted(set[str]().union(*map(domain.foreign, roots))))
    return GuestStatus(task.uuid, bool(found.live), drift, foreign, paused=found.paused)
