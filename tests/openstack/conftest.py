"""These tests need the real services, so only `make test-openstack` collects them."""

import os
from contextlib import suppress

import pytest

from splice.model.errors import Conflict
from tests.harness import until
from tests.openstack import stack
from tests.openstack.deployment import delete_servers, deployed, revive

collect_ignore_glob = [] if os.environ.get("WITH_OPENSTACK") else ["*"]


def pytest_configure(config):
    config.addinivalue_line("markers", "brief: part of the short run that CI makes")
    config.addinivalue_line("markers", "only(deployment): for `whole` (Splice is Placement too) or `beside`")


def pytest_generate_tests(metafunc):
    if "deployment" in metafunc.fixturenames:
        only = metafunc.definition.get_closest_marker("only")
        metafunc.parametrize("deployment", only.args if only else ("whole", "beside"), indirect=True, scope="session")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """A change of deployment restarts Nova, so each one's tests run together, after those that need upstream's."""
    ours = [item for item in items if stack.HERE in item.path.parents]
    others = [item for item in items if stack.HERE not in item.path.parents]
    items[:] = others + sorted(
        ours, key=lambda item: item.callspec.params.get("deployment", "") if hasattr(item, "callspec") else ""
    )


@pytest.fixture(scope="session", autouse=True)
def services():
    with stack.running():
        yield


@pytest.fixture(scope="session")
def deployment(request, tmp_path_factory):
    with deployed(tmp_path_factory.mktemp(request.param), request.param == "beside") as site:
        yield site


@pytest.fixture
def site(deployment):
    """Every test ends by deleting its servers, after which nothing may be left behind."""
    yield deployment
    cloud, admin = deployment.cloud, deployment.server.admin
    for host in deployment.fleet:
        host.set(bind_fails=False, bind_seconds=0, reset_seconds=0)
    for service in cloud.compute_services():
        if service["forced_down"]:
            revive(cloud, service["host"])
    delete_servers(cloud)

    def recovered():
        for device in admin.devices():
            with suppress(Conflict):
                device.state == "quarantined" and admin.clean_device(device.uuid)
        return deployment.at_rest() and not cloud.arqs()

    until(recovered, pause=0.25)
    assert deployment.findings() == []
    assert "Traceback" not in deployment.server.log.read_text()


@pytest.fixture
def cloud(site):
    return site.cloud
