import os

import pytest

from splice.sim.fleet import Fleet
from tests.harness import DATABASES, until
from tests.preloaded import PreloadedServer


def pytest_addoption(parser):
    parser.addoption("--database", choices=["postgresql", "mariadb", "galera"], help="run every server on this")


def pytest_configure(config):
    if (kind := config.getoption("--database")) and DATABASES not in os.environ:
        from tests.cluster.databases import KINDS

        databases = KINDS[kind]().__enter__()
        config.add_cleanup(databases.__exit__)
        os.environ[DATABASES] = databases.url("")


@pytest.fixture
def server(tmp_path):
    with PreloadedServer(tmp_path / "server") as running:
        yield running
        assert "Traceback" not in running.log.read_text(), running.log.read_text()


@pytest.fixture
def gpus(server, tmp_path):
    """Two hosts of the `gpu` preset, all free, and the profiles `one` and `eight`."""
    with Fleet(server.url, server.token, tmp_path / "hosts", "gpu", 2) as fleet:
        until(lambda: server.all_free(2) and all(host.room for host in server.admin.hosts()))
        server.admin.create_profile("one", [{"resources:PGPU": 1}])
        server.admin.create_profile("eight", [{"resources:PGPU": 8}])
        yield fleet
