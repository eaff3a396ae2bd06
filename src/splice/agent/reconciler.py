"""Comparing each card with the server's tasks, and starting what is missing.

One thread calls this. Whatever touches hardware runs in a thread of its own, so a long erase or a hung driver holds up
only its own unit.
"""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple
from uuid import UUID

from msgspec.structs import replace

from splice.agent import cards, rollback, work
from splice.agent.drivers import Driver
from splice.agent.link import Link
from splice.agent.machine import Deferred
from splice.agent.shelf import Shelf
from splice.agent.state import Record, Stain
from splice.agent.survey import CHORE, Device, explain
from splice.model.errors import SpliceError
from splice.protocol import RECONFIGURING, DeviceReport, Handle, Outcome, Task, Work

log = logging.getLogger(__name__)


class Job(NamedTuple):
    address: str
    task: Task | None  # None while the whole card is being settled
    result: Future[Handle | None]


def overlap(one: Task | Stain, other: Task | Stain) -> bool:
    return one.deployable == other.deployable and bool(one.slots & other.slots)


def within(stain: Stain, task: Task) -> bool:
    is_same_unit = stain.unit in (None, task.unit)  # an mdev is removed only by its own UUID
    return stain.deployable == task.deployable and not stain.slots & ~task.slots and is_same_unit


def _find_lost_mdev(driver: Driver, task: Task) -> str | None:
    """Why cleaning must wait for an mdev on the same slots, whose task a restore dropped. It has their MIG instance."""
    units = [stain.unit for stain in driver.note.stains if stain.unit not in (None, task.unit) and overlap(stain, task)]
    return f"Its slots are used by {units[0]}, which is removed once no guest holds it." if units else None


def _blocks_chore(task: Task, chore: Task) -> bool:
    """An mdev whose task was dropped is removed before any other unit on its slots is cleaned."""
    return overlap(task, chore) and (chore.unit in (CHORE, task.unit) or task.goal == "prepare")


class Reconciler:
    def __init__(
        self,
        record: Record,
        link: Link,
        folder: Path,
        scan_interval: float,
        name: Callable[[], str],
        wake: Callable[[], None],
    ) -> None:
        self._record, self._link, self._scan_interval, self._name, self._wake = record, link, scan_interval, name, wake
        self._shelf = Shelf(folder / "bitstreams", link.bitstream, self._bitstreams_needed)
        self._jobs: list[Job] = []
        self._failures: dict[tuple[str, UUID | None], tuple[float, str]] = {}  # when to try again, and why it failed
        self.work: Work | None = None  # None while the tasks are only remembered
        self.outcomes: dict[tuple[UUID, int], Outcome] = {}
        self.reports: dict[str, DeviceReport] = {}
        self.is_following_move = False  # whether a Bound unit is yet to be prepared at its card's new address

    @property
    def settling(self) -> bool:
        """Whether a card is being put to rest, or a Bound unit brought back."""
        return any(not job.task or (job.task.goal == "prepare" and job.task.handle) for job in self._jobs)

    @property
    def preparing(self) -> bool:
        return any(not job.task or job.task.goal == "prepare" for job in self._jobs)

    @property
    def unrestored(self) -> bool:
        """Whether a Bound unit has failed to come back."""
        bound = [task for task in self._record.tasks or () if task.goal == "prepare" and task.handle]
        return any((each := self.outcomes.get((t.unit, t.attempt))) and each.status == "failed" for t in bound)

    def next_retry(self, now: float) -> float:
        """In seconds."""
        return min((retry - now for retry, _ in self._failures.values() if retry > now), default=float("inf"))

    def retry_by(self, moment: float) -> None:
        self._failures = {key: (min(due, moment), why) for key, (due, why) in self._failures.items()}

    def accept(self, heard: Work) -> None:
        units = {task.unit for task in heard.tasks}
        for address in {task.address for task in heard.tasks} & self._record.notes.keys():
            cleanings = [task for task in heard.tasks if task.address == address and task.goal == "clean"]
            if cleanings and all(map(self._asked_again, cleanings)):
                self._record.notes[address].strayed = False  # as if the quarantine in between had been seen
        given = {(task.unit, task.attempt): task.handle for task in self._record.tasks or ()}
        cleaned_units = {
            task.unit
            for task in self._record.tasks or ()
            if task.goal == "clean" and (outcome := self.outcomes.get((task.unit, task.attempt)))
            if outcome.status == "done"
        }
        watched_drives = {address for address, report in self.reports.items() if report.holds_data and self.work}
        if rollback.has_diverged(self._record, heard):
            self.outcomes = {}
        rollback.take_work(self._record, heard, cleaned_units, watched_drives)
        self.work = heard
        self._remember(given)
        current = {(task.unit, task.attempt) for task in heard.tasks}
        self.outcomes = {key: outcome for key, outcome in self.outcomes.items() if key in current}
        self._failures = {key: entry for key, entry in self._failures.items() if key[1] in (*units, None, CHORE)}

    def _asked_again(self, task: Task) -> bool:
        """Whether an operator has had a cleaning repeated that this agent had just given up."""
        earlier = [each for each in self._record.tasks or () if each.unit == task.unit and each.goal == "clean"]
        outcomes = [self.outcomes.get((each.unit, each.attempt)) for each in earlier if each.attempt < task.attempt]
        return any(each and each.status == "failed" for each in outcomes)

    def _remember(self, handles: dict[tuple[UUID, int], Handle | None]) -> None:
        """A guest may have a handle before the server has said so, and must find it again after a reboot."""
        self._record.tasks = tuple(
            replace(task, handle=task.handle or handles.get((task.unit, task.attempt)))
            for task in self._record.tasks or ()
        )

    def reconcile(self, devices: dict[str, Device]) -> list[str]:
        """Start what is missing, and bring `outcomes` and `reports` up to date. Return remarks for the log."""
        has_moved_unit = False
        for task in self._record.tasks or ():
            if not (task.address in devices and devices[task.address].owns(task)):
                self._orphan(task)
                if task.goal == "prepare" and task.handle and task.serial:
                    has_moved_unit |= any(device.driver.note.serial == task.serial for device in devices.values())
        joined = cards.group(drivers := {address: device.driver for address, device in devices.items()})
        for card in [[each.driver] for each in devices.values() if each.driver.selector.nic_class] + joined:
            for driver in card:
                devices[driver.card.address].conflict = cards.overlap(card)
        self.reports = cards.crown(joined, {address: self._reconcile(each) for address, each in devices.items()})
        self.is_following_move = has_moved_unit or (self.is_following_move and self.settling)
        problems = [f"{report.address}: {report.problem}" for report in self.reports.values() if report.problem]
        return problems + cards.strays(drivers, joined)

    def _orphan(self, task: Task) -> None:
        if task.goal != "quarantine" and not self._finished(task):
            why = f"The card that was at {task.address} is gone, or is no longer selected."
            self._conclude(task, "failed" if task.goal == "prepare" else "waiting", why)

    def _finished(self, task: Task) -> bool:
        """Whether this attempt is over. A Bound unit is looked after for as long as it is listed."""
        outcome = self.outcomes.get((task.unit, task.attempt))
        return bool(outcome and outcome.status != "waiting" and not (task.goal == "prepare" and task.handle))

    def _reconcile(self, device: Device) -> DeviceReport:
        driver, address = device.driver, device.driver.card.address
        tasks = [task for task in self._record.tasks or () if device.owns(task)]
        jobs = [job for job in self._jobs if job.address == address]
        tasks += [job.task for job in jobs if job.task and job.task not in tasks]
        before = self.reports[address].problem if address in self.reports else None
        is_refused = False
        try:
            # A card that is being worked on is in between states, which says nothing of its health.
            refusal = None if jobs else device.conflict or driver.refusal()
            driver.note.strayed |= bool(refusal)
            is_refused = bool(refusal) and not tasks and not driver.ailment()
            problem = before if jobs else refusal or driver.ailment()
            if not (jobs or problem or (self.work and address in self.work.spared)):
                if driver.settled(tasks):
                    self._failures.pop((address, None), None)
                elif self._due(address, None):
                    jobs.append(self._start(address, None, partial(driver.settle, tasks)))
                problem = self._failures.get((address, None), (0, ""))[1] or None
        except Exception as error:  # one card's driver must not stop the others
            problem = explain(error)
        for task in tasks:
            if not any(job.task is None or overlap(job.task, task) for job in jobs):
                self._pursue(device, task)
        if driver.note.layout != device.wanted and not tasks:
            problem = problem or RECONFIGURING
        return replace(device.report(tasks, problem), is_refused=is_refused)

    def _pursue(self, device: Device, task: Task) -> None:
        driver = device.driver
        if task.unit in self._record.superseded:  # the report has the server end it
            return
        if task.goal == "prepare" and task.handle:  # the guest that was seen is the one that the server meant
            driver.note.stains = frozenset(stain for stain in driver.note.stains if not within(stain, task))
        if task.goal == "quarantine" or self._finished(task):
            return
        try:
            if task.goal == "prepare":
                if task.handle and (handle := driver.handle(task)) and work.same_place(handle, task.handle):
                    self._conclude(task, "done", handle=task.handle)
                elif task.handle and driver.usage.guests.running((*driver.parts(task), *task.beside)):
                    pass  # whatever libvirt made of it, it works
                elif self._has_peer_job(driver, "clean"):
                    pass  # that reset also reaches this card
                elif self._due(task.address, task.unit):
                    self._start(task.address, task, partial(work.prepare, driver, task, self._shelf))
            elif self.work is None:
                pass  # a remembered task may be long done, and the unit someone else's by now
            elif driver.holds_data and driver.note.strayed:  # what is on it now may not be its last holder's
                why = driver.refusal() or "It may have been used without Splice. Run `splice device clean` to erase it."
                self._conclude(task, "failed", why)
            elif driver.holds_data and driver.note.serial and not task.serial:
                self._conclude(task, "waiting", "The server has yet to compare its serial with those of other hosts.")
            elif guest := driver.usage.guests.holder((*driver.parts(task), *task.beside)):
                self._conclude(task, "waiting", f"{guest} still holds it.")
            elif conflict := self._find_reset_conflict(driver) or _find_lost_mdev(driver, task):
                self._conclude(task, "waiting", conflict)
            else:
                self.outcomes.pop((task.unit, task.attempt), None)
                self._start_cleaning(driver, task)
        except Exception as error:
            self._conclude(task, "failed" if task.goal == "prepare" else "waiting", explain(error))

    def _has_peer_job(self, driver: Driver, goal: str) -> bool:
        return any(job.task and job.task.goal == goal and job.address in driver.reset_peers for job in self._jobs)

    def _find_reset_conflict(self, driver: Driver) -> str | None:
        """Why cleaning must wait for another device that its reset would also reach."""
        if not (peers := driver.reset_peers):
            return None
        busy = [task.address for task in self._record.tasks or () if task.goal == "prepare" and task.address in peers]
        busy += [job.address for job in self._jobs if job.address in peers]
        busy += [address for address in peers if driver.usage.guests.holder((address,))]
        return f"Its reset would also reset {busy[0]}. It is cleaned when that is free." if busy else None

    def _start_cleaning(self, driver: Driver, task: Task) -> None:
        for address in self._record.notes.keys() & driver.reset_peers:
            self._record.notes[address].loaded = None
        self._start(task.address, task, partial(work.clean, driver, task, self._shelf))

    def _due(self, address: str, unit: UUID | None) -> bool:
        return time.monotonic() >= self._failures.get((address, unit), (0, ""))[0]

    def _start(self, address: str, task: Task | None, action: Callable[[], Handle | None]) -> Job:
        self._jobs.append(job := Job(address, task, work.begin(action, self._wake)))
        return job

    def collect(self) -> None:
        """Take in the jobs that have ended."""
        for job in [job for job in self._jobs if job.result.done()]:
            self._jobs.remove(job)
            address, task, error = job.address, job.task, job.result.exception()
            key = (address, None if task is None else task.unit if task.attempt else CHORE)
            if task and isinstance(error, Deferred):
                self._conclude(task, "waiting", str(error))
            elif isinstance(error, Exception):
                self._failures[key] = (time.monotonic() + min(self._scan_interval, 10), explain(error))
                if not isinstance(error, SpliceError | OSError):
                    log.error("%s: the driver of %s failed.", self._name(), address, exc_info=error)
                if task:
                    self._conclude(task, "failed", explain(error))
            elif task:
                self._conclude(task, "done", handle=job.result.result())
                self._remember({(task.unit, task.attempt): job.result.result()})
                if task.goal == "clean":
                    note = self._record.notes[address]
                    note.stains = frozenset(stain for stain in note.stains if not within(stain, task))
            else:  # if it is still not at rest, something is undoing the work; do not spin
                self._failures[key] = (time.monotonic() + 2, "")

    def _conclude(
        self, task: Task, status: Literal["done", "waiting", "failed"], detail: str = "", handle: Handle | None = None
    ) -> None:
        outcome = Outcome(task.unit, task.attempt, status, detail, handle)
        if self.outcomes.get((task.unit, task.attempt)) != outcome:
            level = logging.WARNING if status == "failed" else logging.INFO
            log.log(level, f"{self._name()}: {task.goal} {task.resource_class} on {task.address}: {status}. {detail}")
        self.outcomes[task.unit, task.attempt] = outcome

    def do_chores(self, device: Device) -> None:
        """What no task asks for. The server has heard that these slots are withheld, so it grants no more of them."""
        driver, address = device.driver, device.driver.card.address
        # An mdev whose task the server has lost may itself be the card's problem, by taking all of its capacity.
        has_problem = bool(self.reports[address].problem)
        stains = [stain for stain in driver.note.stains if not driver.holds_data and (stain.unit or not has_problem)]
        chores = [task for task in map(device.task, stains) if not driver.usage.guests.holder(driver.parts(task))]
        changed = driver.note.layout != device.wanted and not any(map(device.owns, self._record.tasks or ()))
        if any(job.address == address for job in self._jobs) or not (changed or (chores and self._due(address, CHORE))):
            return
        latest = self._link.work()
        if latest.epoch != self._record.epoch:
            return
        granted = list(filter(device.owns, latest.tasks))
        if address in latest.spared:  # only its configuration may change, which is how it comes to be adopted
            chores, stains = [], []
        if free := [chore for chore in chores if not any(_blocks_chore(task, chore) for task in granted)]:
            is_peer_granted = any(t.goal == "prepare" and t.address in driver.reset_peers for t in latest.tasks)
            if not (is_peer_granted or self._find_reset_conflict(driver)):
                self._start_cleaning(driver, free[0])
        elif changed and not granted and not stains:
            driver.note.layout, driver.note.stains, driver.note.strayed = device.wanted, frozenset(), True
            self._wake()

    def _bitstreams_needed(self) -> set[str]:
        loads = [note.loaded for note in list(self._record.notes.values())]
        return {each.sha256 for each in (*loads, *(task.bitstream for task in self._record.tasks or ())) if each}
