import pytest

from tests.instances.guests import Guests


@pytest.fixture
def guests(server, gpus):
    """On two hosts of the `gpu` preset, with the flavors `plain`, `gpu` and `pair` and the profile `nic`."""
    made = Guests(server.admin)
    made.flavor("plain")
    made.flavor("gpu", resources__PGPU=1)
    made.flavor("pair", 8, 8192, resources__PGPU=2, hw__cpu_policy="dedicated")
    server.admin.create_profile("nic", [{"resources:CUSTOM_NIC": 1}])
    return made
