"""What operators and tenants do to the cloud, at the wire. Services are found through the catalog."""

import json
from functools import cached_property
from urllib.parse import urlencode

import urllib3

from tests.harness import Reply, until

KEYSTONE = "http://127.0.0.1:15000/v3"
CYBORG, PLACEMENT = "http://127.0.0.1:15666/v2", "http://127.0.0.1:15778"
_FIXED = {
    "compute": "http://127.0.0.1:15774/v2.1",
    "image": "http://127.0.0.1:15292",
    "network": "http://127.0.0.1:15696",
}
ACCOUNTS = {  # by user: the project and the roles
    "admin": ("admin", ()),
    "nova": ("service", ("admin", "service")),
    "splice": ("service", ("admin", "service")),
    "humble": ("service", ("service",)),
    "demo": ("demo", ("member",)),
    "alt": ("alt", ("member",)),
}
ARQS = "/accelerator_requests"
FAKE = {"resources:FPGA": "1", "trait:CUSTOM_FAKE_DEVICE": "required"}
UNBIND = [{"op": "remove", "path": f"/{name}"} for name in ("hostname", "device_rp_uuid", "instance_uuid")]
_VERSIONS = {"compute": "2.95", "placement": "1.39", "accelerator": "2.3"}
_pool = urllib3.PoolManager(retries=urllib3.Retry(2, status=0), timeout=180)


def binding(host, provider, instance):
    values = {"hostname": host, "device_rp_uuid": provider, "instance_uuid": instance}
    return [{"op": "add", "path": f"/{name}", "value": value} for name, value in values.items()]


def send(method, url, body=None, headers=None):
    data = body if body is None or isinstance(body, bytes) else json.dumps(body)
    reply = _pool.request(method, url, data, headers={"Content-Type": "application/json"} | (headers or {}))
    is_json = reply.data and "json" in reply.headers.get("Content-Type", "")
    return Reply(reply.status, reply.json() if is_json else reply.data.decode(), reply.headers)


class Cloud:
    """Make a new one after the catalog has changed."""

    def __init__(self):
        self._logins = {}

    def login(self, user):
        if user not in self._logins:
            default = {"domain": {"id": "default"}}
            identity = {"methods": ["password"], "password": {"user": {"name": user, "password": "pw", **default}}}
            body = {"auth": {"identity": identity, "scope": {"project": {"name": ACCOUNTS[user][0], **default}}}}
            self._logins[user] = send("POST", f"{KEYSTONE}/auth/tokens", body)
        return self._logins[user]

    def token(self, user):
        return self.login(user).headers["X-Subject-Token"]

    def project(self, user):
        return self.login(user).body["token"]["project"]["id"]

    def url(self, kind):
        return next(s["endpoints"][0]["url"] for s in self.login("admin").body["token"]["catalog"] if s["type"] == kind)

    def attempt(self, kind, method, path, body=None, user="admin", service=False, headers=None):
        sent = {"X-Auth-Token": self.token(user)} | ({"X-Service-Token": self.token("nova")} if service else {})
        sent |= {"OpenStack-API-Version": f"{kind} {_VERSIONS[kind]}"} if kind in _VERSIONS else {}
        return send(method, self.url(kind) + path, body, sent | (headers or {}))

    def call(self, *arguments, **options):
        """The body of a call that must succeed."""
        reply = self.attempt(*arguments, **options)
        assert reply.status < 300, f"{arguments[:3]} gave {reply.status}: {reply.body}"
        return reply.body

    # Setting up.

    def create_accounts(self):
        roles = {role["name"]: role["id"] for role in self.call("identity", "GET", "/roles")["roles"]}
        projects = {}
        for user, (project, granted) in list(ACCOUNTS.items())[1:]:
            if project not in projects:
                projects[project] = self._create("project", name=project)
            uuid = self._create("user", name=user, password="pw")
            for role in granted:
                self.call("identity", "PUT", f"/projects/{projects[project]}/users/{uuid}/roles/{roles[role]}")
        for kind, url in (_FIXED | {"accelerator": CYBORG, "placement": PLACEMENT}).items():
            service = self._create("service", type=kind, name=kind)
            self._create("endpoint", service_id=service, url=url, interface="public", region_id="RegionOne")

    def _create(self, what, **fields):
        return self.call("identity", "POST", f"/{what}s", {what: fields})[what]["id"]

    def set_endpoints(self, **urls):
        for service in self.login("admin").body["token"]["catalog"]:
            if url := urls.get(service["type"]):
                self.call(
                    "identity", "PATCH", f"/endpoints/{service['endpoints'][0]['id']}", {"endpoint": {"url": url}}
                )

    def create_fixtures(self):
        self.upload("img", bytes(2**20))
        for number, physnet in ((1, "physnet1"), (3, "vlan3")):
            provider = {"provider:network_type": "vlan", "provider:physical_network": physnet}
            network = {"name": f"net{number}", "shared": True, **provider}
            uuid = self.call("network", "POST", "/v2.0/networks", {"network": network})["network"]["id"]
            subnet = {"network_id": uuid, "cidr": f"10.99.{number}.0/24", "ip_version": 4, "enable_dhcp": False}
            self.call("network", "POST", "/v2.0/subnets", {"subnet": subnet})

    def upload(self, name, content, user="admin", **more):
        image = {"name": name, "visibility": "public", "disk_format": "raw", "container_format": "bare"} | more
        uuid = self.call("image", "POST", "/v2/images", image, user=user)["id"]
        binary = {"Content-Type": "application/octet-stream"}
        self.call("image", "PUT", f"/v2/images/{uuid}/file", content, user=user, headers=binary)
        return uuid

    @cached_property
    def image(self):
        return self.call("image", "GET", "/v2/images?name=img")["images"][0]["id"]

    def flavor(self, name, *groups, **specs):
        """A flavor and, if it has groups, a profile of the same name. Either may exist already."""
        if groups:
            reply = self.attempt("accelerator", "POST", "/device_profiles", [{"name": name, "groups": groups}])
            assert reply.status in (201, 409), reply.body
            specs["accel:device_profile"] = name
        flavor = {"name": name, "id": name, "ram": 128, "vcpus": 1, "disk": 1}
        if self.attempt("compute", "POST", "/flavors", {"flavor": flavor}).status != 409:
            self.call("compute", "POST", f"/flavors/{name}/os-extra_specs", {"extra_specs": specs})
        return name

    def port(self, profile, network="net1"):
        network = self.call("network", "GET", f"/v2.0/networks?name={network}")["networks"][0]["id"]
        port = {"network_id": network, "binding:vnic_type": "accelerator-direct", "device_profile": profile}
        return self.call("network", "POST", "/v2.0/ports", {"port": port}, user="demo")["port"]["id"]

    # Servers.

    def launch(self, flavor, port=None, user="demo", **more):
        networks = [{"port": port}] if port else "none"
        server = {"name": flavor, "flavorRef": flavor, "imageRef": self.image, "networks": networks, **more}
        return self.call("compute", "POST", "/servers", {"server": server}, user=user)["server"]["id"]

    def boot(self, flavor, **options):
        uuid = self.launch(flavor, **options)
        assert (server := self.settled(uuid))["status"] == "ACTIVE", server.get("fault")
        return uuid

    def server(self, uuid):
        reply = self.attempt("compute", "GET", f"/servers/{uuid}")
        return {"status": "GONE"} if reply.status == 404 else reply.body["server"]

    def servers(self):
        return self.call("compute", "GET", "/servers/detail?all_tenants=1")["servers"]

    def host(self, uuid):
        return self.server(uuid)["OS-EXT-SRV-ATTR:host"]

    def settled(self, uuid):
        def at_rest():
            server = self.server(uuid)
            return not server.get("OS-EXT-STS:task_state") and server["status"] not in ("BUILD", "SHELVED") and server

        return until(at_rest, 120, 0.25)

    def act(self, uuid, action, argument=None, user="demo"):
        """The status that the server comes to rest in."""
        self.call("compute", "POST", f"/servers/{uuid}/action", {action: argument}, user=user)
        return self.settled(uuid)["status"]

    def delete(self, uuid, user="demo"):
        self.call("compute", "DELETE", f"/servers/{uuid}", user=user)
        until(lambda: self.server(uuid)["status"] == "GONE", 120, 0.25)

    def compute_services(self, **filters):
        query = urlencode({"binary": "nova-compute", **filters})
        return self.call("compute", "GET", f"/os-services?{query}")["services"]

    def set_service(self, host, **changes):
        self.call("compute", "PUT", f"/os-services/{self.compute_services(host=host)[0]['id']}", changes)

    # Accelerators and Placement.

    def arqs(self, instance=None, **options):
        return self.call("accelerator", "GET", ARQS + (f"?instance={instance}" if instance else ""), **options)["arqs"]

    def provider(self, name):
        found = self.call("placement", "GET", f"/resource_providers?name={name}")["resource_providers"]
        return found[0] if found else None

    def part(self, name, part):
        """The `inventories`, `traits`, `aggregates` or `usages` of a provider, or None if there is no provider."""
        provider = self.provider(name)
        return provider and self.call("placement", "GET", f"/resource_providers/{provider['uuid']}/{part}")[part]

    def set_part(self, name, part, value):
        provider = self.provider(name)
        body = {"resource_provider_generation": provider["generation"], part: value}
        return self.attempt("placement", "PUT", f"/resource_providers/{provider['uuid']}/{part}", body)

    def inventory(self, name, resource_class="FPGA"):
        return (self.part(name, "inventories") or {}).get(resource_class)

    def offered(self, name, resource_class="FPGA"):
        """How many units Placement would let Nova claim."""
        if not (inventory := self.inventory(name, resource_class)):
            return 0
        return inventory["total"] - inventory["reserved"] - self.part(name, "usages")[resource_class]

    def allocations(self, consumer):
        found = self.call("placement", "GET", f"/allocations/{consumer}")["allocations"]
        return {provider: each["resources"] for provider, each in found.items()}
