import pytest

from tests.agent.conftest import captures  # noqa: F401
from tests.fpga.place import Site
from tests.preloaded import PreloadedServer


@pytest.fixture(scope="session")
def fpga_server(tmp_path_factory):
    with PreloadedServer(tmp_path_factory.mktemp("fpga")) as server:
        yield server


@pytest.fixture
def site(fpga_server, tmp_path):
    with Site(fpga_server, tmp_path) as made:
        yield made
    made.clear()
    assert "Traceback" not in fpga_server.log.read_text(), fpga_server.log.read_text()


@pytest.fixture
def fpgas(site):
    return site.start("fpga")


@pytest.fixture
def nics(site):
    return site.start("smartnic")
