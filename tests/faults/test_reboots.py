"""What the fault run found on hosts that lose power."""

from unittest.mock import patch

from splice.agent.link import Link
from splice.model.errors import Unavailable
from splice.sim.fleet import Fleet
from tests.faults.rack import SPEC
from tests.harness import until


def test_a_unit_comes_back_after_a_reboot_although_its_host_never_heard_that_it_was_bound(server, tmp_path):
    work = Link.work

    def deaf(link, seen=""):
        heard = work(link, seen)
        if any(task.goal == "prepare" and task.handle for task in heard.tasks):
            raise Unavailable("The answer was lost.")
        return heard

    with patch.object(Link, "work", deaf), Fleet(server.url, server.token, tmp_path / "hosts", SPEC) as fleet:
        until(lambda: server.all_free(1))
        server.admin.create_profile("half", [{"resources:CUSTOM_MDEV_HALF": 1}])
        handle = server.admin.wait(server.admin.create_request("half")).bindings[0].handle
        fleet["host-1"].hold(handle)
        fleet["host-1"].reboot(wait=False)
        until(lambda: str(handle.uuid) in fleet["host-1"].kernel.mdevs, timeout=30)
