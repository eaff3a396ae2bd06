"""Restoring a state so that nothing is offered on the backup's word alone."""

import asyncio
import time
from pathlib import Path

from splice.devices import upkeep
from splice.instances import hypervisors, lost_domains
from splice.instances.state import GuestState
from splice.store import backup
from splice.store.database import Database
from splice.store.store import Store


def restore(file: Path, url: str, replace: bool) -> int:
    def amend(copy: Database) -> None:
        state = GuestState(Store(copy), time.time, False, False)  # withholding is the same with and without Nova
        for operation in (hypervisors.distrust_reports, upkeep.distrust_hosts, lost_domains.interrupt_operations):
            asyncio.run(state.store.write(operation, state))

    return backup.restore(file, url, replace, amend)
