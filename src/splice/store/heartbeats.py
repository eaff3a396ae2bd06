"""A value for each host that changes whenever any server has heard from it. No two clocks are compared."""

import random
from collections.abc import Collection

import sqlalchemy as sa

from splice.store.aside import Aside
from splice.store.schema import heartbeats


async def record_heartbeats(aside: Aside, host_uuids: Collection[str]) -> None:
    nonce = random.random()
    # Sorted, so that two servers do not deadlock.
    await aside.save(heartbeats, [{"name": name, "seen": nonce} for name in sorted(host_uuids)])


async def read_heartbeats(aside: Aside) -> dict[str, float]:
    """Return the current value of each host that has ever been heard from."""
    return dict(await aside.run(sa.select(heartbeats.c.name, heartbeats.c.seen)))
