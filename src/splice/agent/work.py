"""Carrying out one task on one device. Each of these may take hours, and can be repeated."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

from splice.agent.drivers import Driver
from splice.agent.machine import Fault
from splice.agent.shelf import Shelf
from splice.protocol import CleaningReport, Handle, Task


def begin[T](action: Callable[[], T], then: Callable[[], None]) -> Future[T]:
    """In a thread of its own. An executor's would keep the agent from stopping while a driver hangs."""
    result = Future[T]()

    def carry_out() -> None:
        try:
            result.set_result(action())
        except Exception as error:
            result.set_exception(error)
        then()

    threading.Thread(target=carry_out, daemon=True).start()
    return result


def prepare(driver: Driver, task: Task, shelf: Shelf | None = None) -> Handle:
    """Make the unit ready. If it is Bound, it must come back with the handle that its guest knows."""
    if trouble := driver.refusal() or driver.ailment():
        raise Fault(trouble)
    if not task.handle:
        if any(stain.deployable == task.deployable and stain.slots & task.slots for stain in driver.note.stains):
            raise Fault("A guest that Splice does not know has used the unit.")
        if guest := driver.usage.guests.holder(driver.parts(task)):
            raise Fault(f"{guest} holds the unit.")
    _program(driver, task, shelf)
    driver.prepare(task)
    if not (handle := driver.handle(task)):
        raise Fault(f"{task.address} did not stay prepared. Something else on the host is changing it.")
    if task.handle and not same_place(handle, task.handle):
        raise Fault(f"The unit came back as {handle.address}, not {task.handle.address}. Release and request it again.")
    return handle


def same_place(one: Handle, other: Handle) -> bool:
    return (one.address, one.uuid) == (other.address, other.uuid)


def clean(driver: Driver, task: Task, shelf: Shelf | None = None) -> None:
    """Clean a unit that no guest holds, run the operator's command, and return the unit to rest."""
    if refusal := driver.refusal():
        raise Fault(refusal)
    try:
        driver.clean(task)
        if driver.selector.clean_command:
            _run_clean_command(driver, task)
        if ailment := driver.ailment():
            raise Fault(ailment)
    except Exception:
        driver.note.last_cleaning = None  # an earlier success says nothing about the device now
        raise
    _program(driver, task, shelf)
    driver.rest(task)


def _run_clean_command(driver: Driver, task: Task) -> None:
    environment = {
        "SPLICE_DEVICE": task.address,
        "SPLICE_UNIT": driver.parts(task)[0],
        "SPLICE_RESOURCE_CLASS": task.resource_class,
    }
    # A command that outlived its agent still has the lock, so the unit is not freed under it.
    lock = f"/run/splice-clean-{task.address}-{task.slots:x}.lock"
    selector = driver.selector
    driver.machine.run("flock", lock, *selector.clean_command, timeout=selector.clean_timeout, env=environment)
    report = driver.note.last_cleaning or CleaningReport("clean_command", "only what that command clears")
    if not report.method.endswith("clean_command"):  # the device's units share the report
        report = CleaningReport(f"{report.method}, then clean_command", report.clears)
    driver.note.last_cleaning = report


def _program(driver: Driver, task: Task, shelf: Shelf | None) -> None:
    if shelf and task.bitstream and driver.lacks_bitstream(task):
        driver.program(task, shelf.get(task.bitstream))
