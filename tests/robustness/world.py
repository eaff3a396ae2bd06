"""Every route of a server, and a server that has one of everything, owned by the project `red`."""

import re
from contextlib import contextmanager
from uuid import uuid4

import urllib3

from splice.api.accelerator.routes import AcceleratorApi
from splice.api.dashboard.routes import DashboardApi
from splice.api.metrics import MetricsApi
from splice.api.native.routes import HealthApi, NativeApi
from splice.api.placement.routes import PlacementApi
from splice.client import Client
from splice.sim.fleet import Fleet
from tests.harness import Server, until
from tests.instances.guests import BARE, Guests

APIS = {
    PlacementApi: "/placement",
    AcceleratorApi: "/accelerator",
    NativeApi: "/v1",
    HealthApi: "/healthz",
    MetricsApi: "/metrics",
    DashboardApi: "",
}
ROUTES = {
    f"{route.method} {(prefix + route.path).rstrip('/') or '/'}": route
    for api, prefix in APIS.items()
    for route in api.routes
}
HEADERS = {"Content-Type": "application/json", "OpenStack-API-Version": "placement 1.39, accelerator 2.3"}
HEADERS["Sec-Fetch-Site"] = "same-origin"  # as a browser sends the dashboard's own forms


class World:
    def __init__(self, server):
        self.server, self.admin = server, server.admin
        self._pool = urllib3.HTTPConnectionPool("127.0.0.1", server.port, retries=False, timeout=60)
        self.red = self.token("member", "red")
        self.admin.create_profile("one", [{"resources:PGPU": 1}])
        self.admin.create_profile("nic", [{"resources:CUSTOM_NIC": 1}])
        guests = Guests(self.admin)
        guests.flavor("gpu", resources__PGPU=1)
        self.port = self.admin.create_port("nic", "red-port", project="red")
        self.instance = guests.create("red-guest", "gpu", BARE, project="red")
        red = Client(server.url, self.red)
        self.request = red.wait(red.create_request("one"))
        self.arq = self.made("/accelerator/v2/accelerator_requests", {"device_profile_name": "one"}, self.red)
        self.arq = self.arq["arqs"][0]["uuid"]
        self.device = self.admin.devices("gpu-2")[-2]
        self.provider = self.made("/placement/resource_providers", {"name": "spare"})["uuid"]
        self.made(f"/placement/resource_providers/{self.provider}/inventories", {"resource_class": "VCPU", "total": 99})

    def token(self, role, project):
        return self.admin.create_token(f"{role}-{uuid4()}", [role], project).secret

    def permitted(self, line):
        """A token that may call this route."""
        if "/agent/" in line and "enrol" not in line:
            self.made("/v1/agent/enrol", {"name": f"h{uuid4()}", "secret": (secret := str(uuid4()))})
            return secret
        return self.token("service", "any") if "reshaper" in line else self.server.token

    def made(self, path, body, token=None):
        reply = self.server.http("POST", path, body, token)
        assert reply.status < 300, reply
        return reply.body

    def send(self, line, body=None, token=None, headers=None):
        """`line` is a method and a URL. A body that is not bytes is sent as JSON."""
        token = self.server.token if token is None else token
        sent = HEADERS | ({"X-Auth-Token": token} if token else {}) | (headers or {})
        given = {"body" if body is None or isinstance(body, bytes) else "json": body}
        return self._pool.request(*line.split(" "), headers=sent, redirect=False, **given)

    def filled(self, line):
        """With the names of things that exist."""
        names = {
            "resource_providers": self.provider,
            "inventories|resource_classes": "VCPU",
            "traits": "CUSTOM_TRAIT",
            "allocations": uuid4(),
            "requests": self.request.uuid,
            "accelerator_requests": self.arq,
            "profiles|device_profiles": "one",
            "hosts": "gpu-2",
            "devices": self.device.uuid,
            "deployables": self.device.providers[0],
            "flavors": "gpu",
            "ports": self.port.name,
            "instances": self.instance.name,
            "quotas": "red",
        }
        for kinds, name in names.items():
            line = re.sub(rf"(/(?:{kinds})/)\{{\w+\}}", rf"\g<1>{name}", line)
        return re.sub(r"\{\w+\}", str(uuid4()), line)


@contextmanager
def populated(folder):
    with Server(folder / "server") as server, Fleet(server.url, server.token, folder / "hosts", "gpu", 2):
        until(lambda: server.all_free(2) and all(host.room for host in server.admin.hosts()))
        yield World(server)
        assert "Traceback" not in server.log.read_text(), server.log.read_text()[-5000:]
