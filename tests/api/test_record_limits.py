"""An enrolment token or an agent cannot grow the state without limit."""

import asyncio
import time

import pytest

from splice.devices import discovery, hosts, record_limits
from splice.instances.state import GuestState
from splice.model.errors import Conflict
from splice.protocol import DeviceReport, Report
from splice.store.database import Database
from splice.store.store import Store


def test_a_report_with_too_many_traits_is_refused(server):
    secret = "a" * 40
    server.http("POST", "/v1/agent/enrol", {"name": "h1", "secret": secret})
    traits = [f"CUSTOM_{index}" for index in range(record_limits.MAX_CUSTOM_NAMES + 1)]
    deployables = [{"key": "d", "shapes": [], "traits": traits}]
    devices = [{"address": "d", "kind": "other", "driver": "x", "deployables": deployables}]
    response = server.http("PUT", "/v1/agent/report", {"name": "h1", "devices": devices}, secret)
    assert response.status == 409 and "100,000 custom traits" in response.body["message"]


def test_hosts_and_their_missing_devices_are_limited_until_some_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(record_limits, "MAX_HOSTS", 1)
    monkeypatch.setattr(record_limits, "MAX_DEVICES_PER_HOST", 2)
    state = GuestState(Store(Database(f"sqlite:///{tmp_path}/splice.db")), time.time, False, False)
    record_limits.enforce_record_limits(state)
    state.store.refresh()

    def write(operation, *arguments):
        async def run():
            await state.store.write(operation, state, *arguments)

        asyncio.run(run())

    def report_device(address):
        write(discovery.take_report, state.host("h1").uuid, Report("h1", (DeviceReport(address, "other", "x"),)))

    write(hosts.enrol, "h1", "a" * 40)
    report_device("a")
    report_device("b")
    with pytest.raises(Conflict, match="h1 may have 2 devices"):
        report_device("c")
    write(hosts.forget, "h1_a")
    report_device("c")

    with pytest.raises(Conflict, match="may be 1 hosts"):
        write(hosts.enrol, "h2", "b" * 40)
    write(hosts.retire, "h1", False)
    write(hosts.enrol, "h2", "b" * 40)
