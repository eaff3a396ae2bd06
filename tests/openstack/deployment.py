"""Splice in the stack's catalog, with simulated hosts under it."""

import json
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
from msgspec.structs import replace

from splice.sim.fleet import Fleet
from tests.harness import Server, until
from tests.openstack import stack
from tests.openstack.cloud import KEYSTONE, PLACEMENT, Cloud

AGENTS = {"cn1": "cn1.example.test", "cn2": "cn2"}  # by Nova's name for the host, which is the short one
GPUS = ("0000:13:00.0", "0000:b4:00.0")
GPU = {"resources:PGPU": "1"}
OPENRC = {
    "OS_AUTH_URL": KEYSTONE,
    "OS_USERNAME": "admin",
    "OS_PASSWORD": "pw",
    "OS_PROJECT_NAME": "admin",
    "OS_USER_DOMAIN_ID": "default",
    "OS_PROJECT_DOMAIN_ID": "default",
}
EAGER = "[nova]\nsweep_interval = 2\nconfirmation_delay = 1\n[placement]\nrepair_interval = 2\n"


def keystone_server(folder, *options, top="", user="splice", tables=""):
    """Not yet started. `top` goes above the tables, and `tables` continues [keystone]."""
    login = f'[keystone]\nauth_url = "{KEYSTONE}"\nusername = "{user}"\npassword = "pw"\n'
    return Server(folder, "--auth", "keystone", *options, config=f"{top}\n{login}{tables}")


def endpoints(server):
    """The catalog's accelerator and placement entries for a server."""
    if "--only" in server.arguments:
        return f"{server.url}/v2", PLACEMENT
    return f"{server.url}/accelerator/v2", f"{server.url}/placement"


def given(cloud, uuid):
    """The ARQs that Nova last handed to the hypervisor of a server. Reading them forgets them."""
    path = stack.DATA / cloud.host(uuid) / f"{uuid}.json"
    arqs = json.loads(path.read_text())
    path.unlink()
    return arqs


def delete_servers(cloud):
    for server in cloud.servers():
        cloud.call("compute", "DELETE", f"/servers/{server['id']}")
    until(lambda: not cloud.servers(), 120, 0.25)


def evacuate(cloud, uuid):
    """As an admin does when the host has died. Returns that host, which stays down."""
    source = cloud.host(uuid)
    cloud.set_service(source, forced_down=True)
    if cloud.act(uuid, "evacuate", {}, user="admin") != "ERROR":
        until(lambda: cloud.host(uuid) != source, pause=0.1)  # Nova changes this last
    return source


def revive(cloud, host):
    """A host from which servers were evacuated must start again before Nova lets it come up."""
    stack.restart_nova(f"nova-compute-{host}")
    cloud.set_service(host, forced_down=False)


@dataclass
class Site:
    server: Server
    fleet: Fleet
    cloud: Cloud
    beside: bool  # a stock Placement

    def provider(self, host, key="FakeDevice"):
        return f"{AGENTS[host]}_{key}"

    def agent(self, host):
        return self.fleet[AGENTS[host]]

    def offered(self, key="FakeDevice", resource_class="FPGA"):
        return [self.cloud.offered(self.provider(host, key), resource_class) for host in AGENTS]

    def findings(self):
        return sorted((finding.kind, finding.subject) for finding in self.server.admin.audit())

    def at_rest(self):
        """Everything is free, here and as Placement tells it to Nova."""
        return (
            self.server.all_free(len(AGENTS))
            and self.offered() == [16, 16]
            and all(self.offered(address, "PGPU") == [1, 1] for address in GPUS)
        )

    def pause(self, paused):
        first = psutil.Process(self.server.process.pid)
        for worker in (first, *first.children()):
            worker.suspend() if paused else worker.resume()

    @contextmanager
    def equipped(self, host, cards, selectors=()):
        """With more cards in a host, for a while. Every server is deleted before they go."""
        agent, admin = self.agent(host), self.server.admin
        before, known = agent.config, {device.uuid for device in admin.devices()}
        agent.stop()
        for card in cards:
            agent.plug(card)
        agent.config = replace(before, selectors=(*before.selectors, *selectors))
        agent.start()
        try:
            until(lambda: self.server.all_free(len(AGENTS)))
            yield agent
        finally:
            delete_servers(self.cloud)
            until(lambda: not self.cloud.arqs() and self.server.all_free(len(AGENTS)))
            agent.stop()
            for card in cards:
                agent.unplug(card.address)
            agent.config = before
            agent.start()
            for device in admin.devices():
                if device.uuid not in known:
                    admin.forget_device(device.uuid)

    @contextmanager
    def reconfigured(self, old, new):
        """With a change to the server's configuration, for a while."""
        path = self.server.folder / "server.toml"
        before = path.read_text()
        assert old in before
        try:
            self._restart(path, before.replace(old, new))
            yield
        finally:
            self._restart(path, before)

    def _restart(self, path, config):
        self.server.stop()
        path.write_text(config)
        self.server.start()


@contextmanager
def deployed(folder, beside):
    """The agents report before Nova has made its root providers. Beside Placement there are two workers."""
    stack.empty_upstream()
    stack.start("placement") if beside else stack.stop("placement")
    Cloud().set_endpoints(placement=PLACEMENT)  # the server keeps the catalog that it got with its token
    options = ("--only", "accelerator", "--workers", "2") if beside else ()
    with (
        keystone_server(folder, *options, top="silent_after = 8", tables=EAGER) as server,
        Fleet(server.url, server.token, folder / "hosts", stack.HERE / "hardware.toml", AGENTS.values()) as fleet,
    ):
        stack.switch(*endpoints(server))
        site = Site(server, fleet, Cloud(), beside)
        delete_servers(site.cloud)  # those of a run that was interrupted
        until(site.at_rest, pause=0.25)
        yield site
