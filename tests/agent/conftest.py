import os
import uuid
from contextlib import suppress
from pathlib import Path

import pytest

from splice.model.errors import NotFound
from tests.agent.bench import SimulatedBench, Site
from tests.harness import Server
from tests.kernel.bench import KernelBench, in_rig


@pytest.fixture
def bench():
    """The rig's machine: the real one inside the rig, and its simulated twin anywhere else."""
    machine = KernelBench() if in_rig() else SimulatedBench()
    machine.wipe()
    return machine


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    """Its URL and admin token. Tests keep apart by the names of their hosts."""
    if in_rig():
        yield os.environ["SPLICE_URL"], os.environ["SPLICE_TOKEN"]
    else:
        with Server(tmp_path_factory.mktemp("server")) as server:
            yield server.url, server.token
            assert "Traceback" not in server.log.read_text(), server.log.read_text()


@pytest.fixture
def site(bench, shared_server, tmp_path):
    place = Site(bench, *shared_server, tmp_path / "agent", f"host-{uuid.uuid4().hex[:8]}")
    yield place
    place.stop()
    with suppress(NotFound):  # the next test's host has the same cards
        place.admin.retire_host(place.name, force=True)


@pytest.fixture
def captures():
    if not os.environ.get("SPLICE_CAPTURES"):
        pytest.skip("set SPLICE_CAPTURES to the folder of hardware captures")
    return Path(os.environ["SPLICE_CAPTURES"])
