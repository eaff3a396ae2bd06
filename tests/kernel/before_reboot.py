"""The last test of the first boot: its bindings stay, so no later host could have these cards."""

import json
from pathlib import Path

from tests.agent.bench import DISK, NIC, PLAIN, Site
from tests.harness import until
from tests.kernel.first_boot import REBOOT, agent_service


def test_units_are_bound_before_a_reboot(bench, shared_server):
    """second_boot.py finds them again."""
    Path("/out/agent.toml").write_text(f"""
        name = "rebooted"
        device = [
            {{ address = ["{PLAIN}", "{DISK}"] }},
            {{ address = "{NIC}", vfs = 3 }},
            {{ parent = "mbochs", mdev_types = ["mbochs-small", "mbochs-large"] }},
        ]""")
    host = Site(bench, *shared_server, None, "rebooted")
    with agent_service(host.url):
        host.ready(DISK)
        classes = ("CUSTOM_PCI", "CUSTOM_SSD", "CUSTOM_NIC", "CUSTOM_MDEV_MBOCHS_LARGE", "CUSTOM_MDEV_MBOCHS_SMALL")
        requests = [host.take(name)[0].uuid for name in classes]
        until(lambda: host.device("mbochs").free["CUSTOM_MDEV_MBOCHS_SMALL"] == 47)
    REBOOT.write_text(json.dumps(requests))
