"""The agent's loop: hear the server's tasks, look at the host, reconcile the two, and say what is.

One thread waits for work and one makes every decision.
"""

import logging
import random
import threading
import time
from collections.abc import Callable
from pathlib import Path
from uuid import UUID

from msgspec.structs import replace

from splice.agent import rollback
from splice.agent.config import Config
from splice.agent.libvirt.hypervisor import Hypervisor, Libvirt
from splice.agent.libvirt.keeper import Keeper
from splice.agent.link import Link
from splice.agent.machine import Machine, boot_id, text
from splice.agent.reconciler import Reconciler
from splice.agent.state import State
from splice.agent.survey import Device, check_drivers, survey
from splice.hosting import HostWork
from splice.model.errors import Conflict, Forbidden, Invalid, SpliceError, Unauthenticated
from splice.protocol import Outcome, Report, Work

log = logging.getLogger(__name__)
RESTORE_SECONDS = 120  # how long guests wait at boot for a device that does not come back
SETTLE_SECONDS = 10  # how long the first report waits for the cards to come to rest
STALL_SECONDS = 60  # a pass that takes longer is blocked, and the host is withheld until it ends


class Agent:
    def __init__(
        self,
        config: Config,
        machine: Machine,
        folder: Path,
        url: str,
        token: Callable[[], str | None],
        hypervisor: Hypervisor | None = None,
    ):
        check_drivers(config)
        self._config, self._machine = config, machine
        self._state = State(folder, machine)
        self._record = self._state.record
        self._link = Link(url, self._record.secret, token, config.ca_file, self._state.agent_id)
        self._reconciler = Reconciler(
            self._record, self._link, folder, config.scan_interval, lambda: self.name, self.wake
        )
        self._woken, self._stopped = threading.Event(), threading.Event()
        self._born = self._accepted = time.monotonic()
        self._pass_started: float | None = None
        self._fatal: SpliceError | None = None
        self._heard: Work | None = None  # the only thing that the listening thread writes
        self._told: dict[tuple[UUID, int], Outcome] = {}
        self._reported: Report | None = None
        self._remarks: set[str] = set()
        self.restored = threading.Event()  # bound units are back, or never will be, so guests may start
        self.reported = threading.Event()
        self._may_run_guests = threading.Event()
        self.keeper = None
        if guests := config.libvirt:
            self.keeper = Keeper(guests, hypervisor or Libvirt(guests.uri), machine, self._link, lambda: self.name)

    @property
    def name(self) -> str:
        return self._config.name or text(self._machine, "/proc/sys/kernel/hostname")

    def wake(self) -> None:
        """Look at the host now."""
        self._woken.set()

    def stop(self) -> None:
        self._stopped.set()
        self.wake()
        if self.keeper:
            self.keeper.woken.set()

    def run(self) -> None:
        """Until `stop`. Raises if the server will not have this host."""
        threading.Thread(target=self._listen, daemon=True).start()
        if self.keeper:
            watch = self._may_run_guests, self._stopped, self._config.scan_interval
            threading.Thread(target=self.keeper.run, args=watch, daemon=True).start()
        try:
            while not self._stopped.is_set():
                self._woken.clear()
                self._pass_started = time.monotonic()
                delay = self._pass()
                self._pass_started = None
                restoring = self._reconciler.preparing
                if not self.restored.is_set() and self._reconciler.unrestored:  # a driver may still be loading
                    restoring, delay = True, min(delay, 1)
                    self._reconciler.retry_by(time.monotonic() + 1)
                is_overdue = time.monotonic() > self._born + RESTORE_SECONDS
                if not restoring or is_overdue:
                    self.restored.set()
                if self.reported.is_set() and (is_overdue or not self._reconciler.is_following_move):
                    self._may_run_guests.set()
                self._woken.wait(min(delay, self._config.scan_interval))
        finally:
            self._stopped.set()
            self._state.close()
            self._link.close()
        if self._fatal:
            raise self._fatal

    def _listen(self) -> None:
        seen, delay = "", 0.0
        while not self._stopped.wait(delay * random.uniform(0.5, 1)):
            is_stalled = (started := self._pass_started) and time.monotonic() > started + STALL_SECONDS
            stall = f"Its scan of the hardware has been blocked for over {STALL_SECONDS} s. Check the kernel's log."
            self._link.set_problem("scan", stall if is_stalled else None)
            try:
                heard = self._poll(seen)
            except (SpliceError, OSError) as error:
                needed = any(task.goal == "prepare" for task in self._record.tasks or ())  # to restore bound units
                is_refusal = isinstance(error, Unauthenticated | Forbidden | Conflict | Invalid)
                if isinstance(error, SpliceError) and is_refusal and error.code != "stale_tasks" and not needed:
                    self._fatal = error
                    self.stop()
                elif not (delay or self._stopped.is_set()):
                    log.warning("%s: %s", self.name, error)
                seen, delay = "", min(delay * 2 + 0.2, 5)
                continue
            if heard.version != seen or heard.wants_report:
                if self.keeper:
                    self.keeper.hear(heard)
                same = self._heard and (heard.tasks, heard.spared) == (self._heard.tasks, self._heard.spared)
                if not seen or heard.wants_report or not same or (self._heard and heard.epoch != self._heard.epoch):
                    self._heard = heard
                    self.wake()
            seen, delay = heard.version, 0.5 if heard.wants_report and heard.version == seen else 0

    def _poll(self, seen: str) -> HostWork:
        """Return the host's tasks once their version is not `seen`. Enrol if the credential is not this agent's."""
        try:
            return self._link.work(seen)
        except (Unauthenticated, Conflict) as error:
            if self._stopped.is_set() or (isinstance(error, Conflict) and error.code != "duplicate_agent"):
                raise
            if isinstance(error, Conflict):
                log.warning("%s: %s", self.name, error)
                self._state.replace_secret()
                self._link.set_secret(self._record.secret)
        self._link.enrol(self.name)
        return self._link.work()

    def _pass(self) -> float:
        """Reconcile once. Returns how soon to do so again, if nothing happens meanwhile."""
        self._reconciler.collect()
        self._accept()
        if self._record.tasks is None:  # a card may be in use, and only the server knows
            return float("inf")
        if not self._save_state():  # record the intent, then touch hardware
            return 5
        known_addresses = set(self._record.notes)
        devices, remarks = survey(self._machine, self._config, self._record.notes)
        if self._record.is_incomplete:
            rollback.distrust_cards(self._record, self._record.notes.keys() - known_addresses)
        remarks += self._reconciler.reconcile(devices)
        if self._reconciler.settling and not self._reported and time.monotonic() < self._born + SETTLE_SECONDS:
            return 1
        try:
            if not self._tell(devices):
                return 5
        except (SpliceError, OSError) as error:
            self._remark([*remarks, str(error)])
            return 2
        self._remark(remarks)
        now = time.monotonic()
        if now < self._accepted + 60 and any(each.status == "waiting" for each in self._reconciler.outcomes.values()):
            return 1  # a guest that is being deleted lets go within seconds; any other may take weeks
        return self._reconciler.next_retry(now)

    def _save_state(self) -> bool:
        """Return whether the state is durable. If it is not, the host is withheld."""
        try:
            self._state.save()
        except OSError as error:
            problem = f"The agent cannot save its state, so it changes nothing: {error}."
            self._remark([problem])
            self._reported = None
            self._link.announce_problem("state", problem)
            return False
        self._link.set_problem("state", None)
        return True

    def _accept(self) -> None:
        if (heard := self._heard) is self._reconciler.work or heard is None:
            return
        if rollback.has_diverged(self._record, heard):
            self._told = {}
            self._reported = None
        elif self._reconciler.work:  # a unit that was Bound at once needs no answer
            known = {task.unit for task in self._reconciler.work.tasks}
            for task in heard.tasks:
                if task.goal == "prepare" and task.handle and task.unit not in known:
                    self._told[task.unit, task.attempt] = Outcome(task.unit, task.attempt, "done", "", task.handle)
        self._reconciler.accept(heard)
        self._accepted = time.monotonic()
        current = {(task.unit, task.attempt) for task in heard.tasks}
        self._told = {key: outcome for key, outcome in self._told.items() if key in current}
        if heard.wants_report:
            self._reported = None

    def _tell(self, devices: dict[str, Device]) -> bool:
        """Save the state, and then send what has changed. Return False if the state could not be saved."""
        record = self._record
        reports = tuple(self._reconciler.reports.values())
        report = Report(self.name, reports, boot_id=boot_id(self._machine), machine_id=record.machine)
        report = replace(report, superseded=dict(record.superseded))
        is_connected = self._reconciler.work is not None and not self._stopped.is_set()
        needs_report = is_connected and report != self._reported
        record.report_sequence += needs_report
        if not self._save_state():
            return False
        if needs_report:
            self._reported = None
            self._link.set_problem("scan", None)
            self._link.report(
                replace(report, epoch=record.epoch, revision=record.revision, sequence=record.report_sequence)
            )
            self._reported = report
            self.reported.set()
        if is_connected:
            self._send_outcomes()
            for device in devices.values():
                self._reconciler.do_chores(device)
        return True

    def _send_outcomes(self) -> None:
        listed = {(task.unit, task.attempt) for task in self._record.tasks or ()}
        outcomes = self._reconciler.outcomes
        if news := {key: new for key, new in outcomes.items() if key in listed and self._told.get(key) != new}:
            self._link.outcomes([replace(outcome, epoch=self._record.epoch) for outcome in news.values()])
            self._told |= news

    def _remark(self, remarks: list[str]) -> None:
        for remark in remarks:
            if remark not in self._remarks and not self._stopped.is_set():
                log.warning("%s: %s", self.name, remark)
        self._remarks = set(remarks)
