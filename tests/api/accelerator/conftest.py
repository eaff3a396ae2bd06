import pytest

from splice.sim.fleet import Fleet
from tests.api.accelerator.wire import Wire
from tests.openstack.cloud import FAKE
from tests.preloaded import PreloadedServer


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("accelerator")
    with (
        PreloadedServer(folder, "--auth", "headers") as server,
        Fleet(server.url, server.token, folder / "hosts", "fake", ["cn1", "cn2"]),
    ):
        server.admin.create_profile("one", [FAKE])
        yield Wire(server)


@pytest.fixture
def api(shared):
    """One server with two fake devices, for every test that cleans up after itself."""
    yield shared
    for arq in shared("GET", "/accelerator_requests").body["arqs"]:
        shared("DELETE", f"/accelerator_requests/{arq['uuid']}", service=True)
    assert "Traceback" not in shared.server.log.read_text()
