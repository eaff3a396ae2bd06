"""Weeks of use, on a clock that the test turns."""

import asyncio
import random
from collections import Counter
from datetime import UTC, date, datetime, timedelta

import pytest

from splice.devices import discovery, history, hosts, outcomes, profiles, requests, units, usage
from splice.devices.tokens import Caller
from splice.instances.state import GuestState
from splice.protocol import DeployableReport, DeviceReport, Handle, Outcome, Report, Shape
from splice.store.database import Database
from splice.store.store import Store

FIRST = date(2030, 1, 20)
START = datetime(2030, 1, 20, tzinfo=UTC).timestamp()


def test_usage_over_any_days_is_the_time_held_however_often_days_are_summed_up(tmp_path):
    dice, now, held = random.Random(7), [START + 5000], {}
    state = GuestState(Store(Database(f"sqlite:///{tmp_path}/splice.db")), lambda: now[0], False, False)
    history.keep(state)
    shape = Shape("PGPU", tuple(1 << n for n in range(40)), (Handle("TEST_PCI"),) * 40)
    card = DeviceReport("0000:01:00.0", "gpu", "fake", deployables=(DeployableReport("card", (shape,)),))

    def enrol(tx):
        hosts.enrol(tx, "host", "s" * 32)
        discovery.take_report(tx, tx.host("host").uuid, Report("host", (card,)))
        profiles.create(tx, "one", [{"resources:PGPU": 1}], None)

    def clean(tx):
        host = tx.host("host").uuid
        outcomes.record(tx, host, [Outcome(task.unit, task.attempt, "done") for task in units.tasks(tx, host)])

    async def check(recent=False):
        since = FIRST + timedelta((now[0] - START) // 86400 - dice.randrange(4) if recent else dice.randrange(-2, 25))
        until, expected = since + timedelta(dice.randrange(12)), Counter()
        start, end = START + (since - FIRST).days * 86400, START + ((until - FIRST).days + 1) * 86400
        for project, began, ended in held.values():
            expected[project] += max(0, min(ended or now[0], end) - max(began, start)) / 3600
        found = await usage.report(state, None, since, until)
        assert {use.project: use.hours for use in found.uses} == pytest.approx(dict(+expected), abs=1e-5)
        assert (await usage.report(state, "a", since, until)).uses == tuple(u for u in found.uses if u.project == "a")

    async def run():
        await state.store.write(enrol, state)
        for _ in range(70):
            lasting = [uuid for uuid, (_, _, ended) in held.items() if not ended]
            if lasting and dice.random() < 0.45:
                await state.store.write(
                    requests.delete, state, uuid := dice.choice(lasting), Caller("", "", ("admin",))
                )
                held[uuid][2] = now[0]
                await state.store.write(clean, state)
            else:
                caller = Caller("user", dice.choice("ab"), ("member",))
                [arq] = await state.store.write(requests.create, state, "one", None, None, caller)
                held[arq.instance] = [caller.project, now[0], None]
            now[0] += dice.randrange(60000)
            if dice.random() < 0.2:
                await asyncio.gather(usage.sum_up(state), usage.sum_up(state))  # as two servers might
            if dice.random() < 0.6:
                await usage.tally_today(state)
            await check()
            await check(recent=True)
        await usage.sum_up(state)
        state.spans.keep = 2 * 86400
        await state.store.expire(now[0])
        assert not await state.spans.read(until=now[0] - 3 * 86400)
        for _ in range(10):
            await check()

    asyncio.run(run())
