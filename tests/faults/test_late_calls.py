"""A server that was stalled carries out calls whose senders gave up long ago."""

import time
from unittest.mock import patch

import pytest

from splice.model.errors import Conflict
from splice.sim.fleet import Fleet
from splice.transport import Connection
from tests.harness import until


@pytest.fixture
def calls():
    with patch.object(Connection, "call", autospec=True, side_effect=Connection.call) as spy:
        yield spy.call_args_list


def free(server):
    return server.admin.host("gpu-1").free.get("PGPU")


def test_a_report_that_comes_after_a_newer_one_does_not_offer_a_card_that_a_guest_holds(server, tmp_path, calls):
    with Fleet(server.url, server.token, tmp_path / "hosts") as fleet:
        until(lambda: server.all_free(1))
        late = [call.args for call in calls if call.args[2] == "/agent/report"][-1]
        fleet["gpu-1"].hold("0000:13:00.0")
        until(lambda: free(server) == 7)
        with pytest.raises(Conflict, match="newer report"):
            Connection.call(*late)
        assert free(server) == 7


def test_a_host_whose_clock_was_set_back_is_still_heard(server, tmp_path):
    with Fleet(server.url, server.token, tmp_path / "hosts") as fleet:
        until(lambda: server.all_free(1))
        fleet["gpu-1"].stop()
        with patch("splice.agent.link.time", time=lambda: time.time() - 10 * 365 * 86400):
            fleet["gpu-1"].start()
            fleet["gpu-1"].hold("0000:13:00.0")
            until(lambda: free(server) == 7)


def test_a_poll_from_before_a_reboot_does_not_make_the_rebooted_host_a_clone(server, tmp_path, calls):
    with Fleet(server.url, server.token, tmp_path / "hosts") as fleet:
        until(lambda: server.all_free(1))
        connection, _, path = [call.args for call in calls if call.args[2].startswith("/agent/work")][-1][:3]
        headers = dict(connection.headers)
        fleet["gpu-1"].reboot(wait=False)

        def replay_poll_until_reported():
            server.http("GET", f"/v1{path.partition('?')[0]}", headers=headers)
            return fleet["gpu-1"].failure or fleet["gpu-1"]._running[0].reported.is_set()

        until(replay_poll_until_reported)
        assert fleet["gpu-1"].failure is None and server.admin.host("gpu-1").state == "up"
