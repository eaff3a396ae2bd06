"""Compares the server's tasks with those that the agent remembers. Either side may have been restored or lost."""

from collections.abc import Collection, Iterable
from uuid import UUID

from splice.agent.state import Record, Stain
from splice.protocol import Task, Work


def has_diverged(record: Record, work: Work) -> bool:
    """Return whether the database has been rolled back since it gave the tasks in `record`."""
    return _is_comparable(record, work) and (work.epoch != record.epoch or work.revision < record.revision)


def take_work(record: Record, work: Work, cleaned_units: Collection[UUID], watched_drives: Collection[str]) -> None:
    """Store the tasks of `work` in `record`, and mark there whatever only one side knows of.

    `cleaned_units` are those whose current cleaning has succeeded. `watched_drives` are the addresses of the drives
    that the agent has scanned without a restart since it received the tasks in `record`.
    """
    diverged = has_diverged(record, work)
    listed_units = {task.unit for task in work.tasks}
    # In an unbroken history, the server drops a task only after its cleaning has succeeded.
    lost_tasks = [
        task
        for task in record.tasks or ()
        if task.unit not in listed_units and task.unit not in cleaned_units and (diverged or task.goal != "clean")
    ]
    for task in lost_tasks:
        _mark_dirty(record, task)
    record.superseded = _find_superseded(record, work, lost_tasks if diverged else ())
    if diverged:  # a unit that is prepared at rest is bound without the agent, which may not have heard of that
        distrust_cards(record, record.notes.keys() - watched_drives)
    if _lacks_reports(record, work):
        record.is_incomplete = True
        record.report_sequence = max(record.report_sequence, work.report_sequence or 0)
        distrust_cards(record, record.notes)
    # Another thread may save `record` at any point, and its version must never be newer than its tasks.
    record.tasks = work.tasks
    record.host = work.host
    record.epoch = work.epoch
    record.revision = work.revision
    record.max_revisions = record.max_revisions | {work.host: max(work.revision, _get_max_revision(record, work))}


def distrust_cards(record: Record, addresses: Iterable[str]) -> None:
    """Have the free units of the cards at `addresses` cleaned before use. A drive waits for the operator."""
    for address in addresses:
        record.notes[address].strayed = True


def _is_comparable(record: Record, work: Work) -> bool:
    """The agent may have enrolled with an empty database before its host was restored from a backup."""
    is_known_host = work.host == record.host or work.host in record.max_revisions
    return record.epoch is not None and work.epoch is not None and is_known_host


def _get_max_revision(record: Record, work: Work) -> int:
    return record.max_revisions.get(work.host, work.revision if work.host != record.host else record.revision)


def _lacks_reports(record: Record, work: Work) -> bool:
    """Return whether the server has had reports from this host that were not made from `record`."""
    if work.report_sequence is None:
        return False
    return record.tasks is None or record.host not in ("", work.host) or work.report_sequence > record.report_sequence


def _find_superseded(record: Record, work: Work, lost_tasks: Collection[Task]) -> dict[UUID, int]:
    """Return the revision of each task in `work` that has ended before, or that overlaps one of `lost_tasks`."""
    if not _is_comparable(record, work):
        return {}
    known_tasks = {task.unit: task for task in record.tasks or ()}
    # An earlier restore dropped these. Their stains remain, so they have not been cleaned for another holder.
    lost_bindings = {stain.last_binding for note in record.notes.values() for stain in note.stains}
    seen_revision = _get_max_revision(record, work) if has_diverged(record, work) else record.revision

    def is_superseded(task: Task) -> bool:
        if task.unit in record.superseded:
            return record.superseded[task.unit] == task.revision  # the server changes it when it ends the task
        if known := known_tasks.get(task.unit):
            return task.goal == "prepare" and known.goal != "prepare" and known.attempt > task.attempt
        if task.goal == "prepare" and task.unit in lost_bindings:
            return False
        # A unit that existed at `seen_revision` was listed then, unless it had ended.
        return task.revision <= seen_revision or any(
            lost.deployable == task.deployable and lost.slots & task.slots for lost in lost_tasks
        )

    return {task.unit: task.revision for task in work.tasks if is_superseded(task)}


def _mark_dirty(record: Record, task: Task) -> None:
    note = record.notes.get(task.address)
    if note and note.serial in (None, task.serial):
        unit, handle = (task.unit, task.handle) if note.layout.mdev_types or note.layout.vgpu else (None, None)
        last_binding = task.unit if task.goal == "prepare" and task.unit not in record.superseded else None
        note.stains |= {Stain(task.deployable, task.resource_class, task.slots, unit, handle, last_binding)}
