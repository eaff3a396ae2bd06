"""Periodic work on instances. It only writes if there is something to do, so every worker may run it."""

from splice.instances import confirmation, leaks, operations
from splice.instances.state import GuestState


async def reconcile_instances(state: GuestState) -> None:
    for has_work, operation in (
        (operations.needs_tending, operations.tend),
        (confirmation.list_due, confirmation.confirm_due),
        (leaks.list_leaked_consumers, leaks.release_leaked_consumers),
    ):
        if has_work(state):
            await state.store.write(operation, state)
