"""One server and its simulated hosts, for tests of restores, lost agent state and hardware identity."""

import sqlite3
from contextlib import closing, suppress

import msgspec
import pytest

from splice.model.errors import NoFit
from splice.server.restoring import restore
from splice.sim.fleet import Host
from splice.sim.spec import Spec
from splice.store.backup import back_up
from splice.store.connection import sqlite_url
from tests.harness import until


class Deployment:
    def __init__(self, server, directory):
        self.server = server
        self.directory = directory
        self.hosts = []
        self.database_file = server.state / "splice.db"
        arguments = server.arguments
        has_url = "--database" in arguments
        self.database_url = arguments[arguments.index("--database") + 1] if has_url else sqlite_url(self.database_file)

    @property
    def admin(self):
        return self.server.admin

    def build_host(self, name, cards, directory_name=None, selector=None, runs_instances=False):
        """Return a host that is not started. `cards` maps each PCI address to the other keys of its `[[card]]`."""
        spec = {
            "card": [card | {"address": address} for address, card in cards.items()],
            "device": [{"id": sorted({card["id"] for card in cards.values()})} | (selector or {})],
        }
        if runs_instances:
            spec |= {"libvirt": {}, "node": [{"cpus": 16, "memory_mb": 65536}]}
        state_directory = self.directory / (directory_name or name)
        host = Host(name, msgspec.convert(spec, Spec), state_directory, self.server.url, self.server.token)
        self.hosts.append(host)
        return host

    def start_host(self, name, cards, **options):
        """Return a running host whose devices are all free."""
        host = self.build_host(name, cards, **options)
        host.start()
        for address in cards:
            self.wait_for_state(f"{name}_{address}", "free")
        until(lambda: not options.get("runs_instances") or self.admin.host(name).room)
        return host

    def wait_for_device(self, name, condition):
        def get_matching_device():
            device = next((device for device in self.admin.devices() if device.name == name), None)
            return device if device and condition(device) else None

        return until(get_matching_device)

    def wait_for_state(self, name, state):
        return self.wait_for_device(name, lambda device: device.state == state)

    def wait_for_detail(self, name, text):
        return self.wait_for_device(name, lambda device: text in (device.detail or ""))

    def create_request(self, resource_class, host_name):
        if resource_class not in (profile.name for profile in self.admin.profiles()):
            self.admin.create_profile(resource_class, [{f"resources:{resource_class}": 1}])
        return self.admin.create_request(resource_class, host_name)

    def bind_request(self, resource_class, host_name):
        """Wait until a unit of `resource_class` is offered, and return the bound request."""

        def try_create_request():
            with suppress(NoFit):
                return self.create_request(resource_class, host_name)

        request = self.admin.wait(until(try_create_request))
        assert request.state == "bound", request.detail
        return request

    def assert_not_offered(self, resource_class, host_name):
        with pytest.raises(NoFit):
            self.create_request(resource_class, host_name)

    def list_finding_kinds(self):
        return sorted(finding.kind for finding in self.admin.audit())

    def back_up(self, file_name="backup.db"):
        back_up(self.database_url, self.directory / file_name)

    def restore(self, file_name="backup.db"):
        restore(self.directory / file_name, self.database_url, replace=True)

    def copy_database_file(self, source, target):
        """Copy the database as a storage snapshot would: its epoch stays the same."""
        if not self.database_file.exists():
            pytest.skip("needs the SQLite database")
        with closing(sqlite3.connect(source)) as reader, closing(sqlite3.connect(target)) as writer:
            reader.backup(writer)

    def wait_for_hosts(self):
        until(lambda: all(host.state == "up" and not host.detail for host in self.admin.hosts()))


@pytest.fixture
def deployment(server, tmp_path):
    deployment = Deployment(server, tmp_path)
    yield deployment
    for host in deployment.hosts:
        host.stop()
