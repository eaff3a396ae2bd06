"""After a real reboot."""

import json
import os

from splice.agent.guests import MDEVS
from splice.agent.machine import target
from tests.agent.bench import DISK, NIC, PLAIN, Site
from tests.kernel.bench import KernelBench
from tests.kernel.first_boot import REBOOT, agent_service


def test_bound_units_are_back_before_guests_start_even_with_the_server_away():
    bench = KernelBench()
    host = Site(bench, os.environ["SPLICE_URL"], os.environ["SPLICE_TOKEN"], None, "rebooted")
    requests = [host.admin.request(uuid) for uuid in json.loads(REBOOT.read_text())]
    assert bench.machine.names(MDEVS) == []
    with agent_service("http://127.0.0.1:1"):
        for handle in (request.bindings[0].handle for request in requests):
            with bench.guest(str(handle.uuid or handle.address)):
                assert target(bench.machine, f"{MDEVS}/{handle.uuid}/mdev_type") == (handle.mdev_type or "")
    with agent_service(host.url):
        for request in requests:
            host.release(request)
        for address in (PLAIN, DISK, NIC, "mbochs"):
            host.until(address, "free")
    assert bench.machine.names(MDEVS) == []
