"""One server and three hosts of the `gpu` preset for a whole module, emptied after each test."""

from uuid import uuid4

import pytest

from splice.client import Client
from splice.sim.fleet import Fleet
from tests.harness import Server, until
from tests.instances.guests import Guests


class Site:
    def __init__(self, server, fleet):
        self.server, self.fleet, self.admin, self.guests = server, fleet, server.admin, Guests(server.admin)

    def member(self, project):
        return Client(self.server.url, self.admin.create_token(uuid4().hex, project=project).secret)

    def profile(self, *groups):
        return self.admin.create_profile("p" + uuid4().hex[:8], groups).name

    def gpus(self, count):
        return self.profile({"resources:PGPU": count})

    def flavor(self, *size, **specs):
        return self.guests.flavor("f" + uuid4().hex[:8], *size, **specs).name

    def providers(self, host, kind="gpu"):
        return [device.providers[0] for device in self.admin.devices(host) if device.kind == kind]

    def empty(self):
        for quota in self.admin.quotas():
            self.admin.delete_quota(quota.project)
        for request in self.admin.requests():
            self.admin.delete_request(request.uuid)
        for instance in self.admin.instances():
            self.guests.delete(instance.name)
        until(lambda: self.server.all_free(3))


@pytest.fixture(scope="module")
def shared_site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    with Server(folder) as server, Fleet(server.url, server.token, folder / "hosts", "gpu", 3) as fleet:
        until(lambda: server.all_free(3) and all(host.room for host in server.admin.hosts()))
        yield Site(server, fleet)
        assert "Traceback" not in server.log.read_text(), server.log.read_text()


@pytest.fixture
def site(shared_site):
    yield shared_site
    shared_site.empty()
