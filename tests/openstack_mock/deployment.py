"""A real server and simulated hosts under the mock cloud."""

from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from splice.sim.fleet import Fleet
from tests.harness import Server, until
from tests.openstack.cloud import ARQS, FAKE, binding
from tests.openstack_mock.cloud import MockCloud
from tests.preloaded import PreloadedServer

PROFILES = {"one": FAKE, "disk": {"resources:CUSTOM_DISK": "1"}}


@dataclass
class Deployment:
    server: Server
    cloud: MockCloud

    def call_as_nova(self, method, path, body=None):
        reply = self.server.http(method, path, body, "token", {"X-Service-Token": "token"})
        assert reply.status < 300, reply
        return reply.body

    def get_provider(self, device_name):
        listing = self.call_as_nova("GET", f"/placement/resource_providers?name={device_name}")
        return listing["resource_providers"][0]["uuid"]

    def claim_devices(self, instance, classes_by_device):
        path = f"/placement/allocations/{instance}"
        allocations = {self.get_provider(name): {"resources": {rc: 1}} for name, rc in classes_by_device.items()}
        owner = {"project_id": "project", "user_id": "user", "consumer_type": "INSTANCE"}
        generation = self.call_as_nova("GET", path).get("consumer_generation")
        self.call_as_nova("PUT", path, {"allocations": allocations, "consumer_generation": generation, **owner})

    def bind_arq(self, instance, device_name="cn1_FakeDevice", profile="one"):
        """Create and bind an ARQ as Nova does, and return its UUID once it is Bound."""
        path = f"/accelerator/v2{ARQS}"
        uuid = self.call_as_nova("POST", path, {"device_profile_name": profile})["arqs"][0]["uuid"]
        host = device_name.partition("_")[0]
        self.call_as_nova("PATCH", path, {uuid: binding(host, self.get_provider(device_name), instance)})
        until(lambda: self.call_as_nova("GET", f"{path}/{uuid}")["state"] == "Bound")
        return uuid

    def list_arq_uuids(self, instance):
        return [arq["uuid"] for arq in self.call_as_nova("GET", f"/accelerator/v2{ARQS}?instance={instance}")["arqs"]]


@contextmanager
def start_deployment(directory, nova_settings):
    with MockCloud() as cloud:
        config = f'[keystone]\nauth_url = "{cloud.url}/v3"\nusername = "u"\npassword = "p"\n[nova]\n{nova_settings}'
        with PreloadedServer(directory, "--auth", "keystone", config=config) as server:
            deployment, hosts = Deployment(server, cloud), ["cn1", "cn2"]
            for host in hosts:
                deployment.call_as_nova("POST", "/placement/resource_providers", {"name": host})
            with Fleet(server.url, server.token, directory / "hosts", Path(__file__).with_name("host.toml"), hosts):
                until(lambda: server.all_free(len(hosts)))
                for name, group in PROFILES.items():
                    server.admin.create_profile(name, [group])
                yield deployment
            assert "Traceback" not in server.log.read_text(), server.log.read_text()
