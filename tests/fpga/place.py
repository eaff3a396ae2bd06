"""One server, and the ways in which its users get devices."""

import io
from contextlib import ExitStack
from urllib.parse import urlencode
from uuid import uuid4

from splice.sim import fpga
from splice.sim.fleet import Fleet
from tests.harness import until

D5005, ARRIA = "9346116da52d5ca8b06aa9a389ef7c8d", "69528db6eb31577a8c3668f9faa081f6"
FIRST, SECOND, OLD, ALVEO, QAT = (f"0000:{bus}:00.0" for bus in ("3b", "5e", "86", "af", "6b"))
ARQS = "/accelerator/v2/accelerator_requests"


class Site(ExitStack):
    def __init__(self, server, folder):
        super().__init__()
        self.server, self.admin, self.folder = server, server.admin, folder

    def start(self, source, settled=True):
        """One host."""
        (self.host,) = self.enter_context(Fleet(self.server.url, self.server.token, self.folder, source, [self.name()]))
        if settled:
            until(lambda: self.server.all_free(1) and (self.admin.hosts()[0].room or not self.host.config.libvirt))
        return self

    def name(self):
        return f"n{uuid4().hex[:8]}"

    def clear(self):
        admin = self.admin
        for host in admin.hosts():
            admin.retire_host(host.name, force=True)
        for instance in admin.instances():
            admin.finish(admin.delete_instance(instance.name))
        for request in admin.requests():
            admin.delete_request(request.uuid)
        for arq in self.server.http("GET", ARQS).body["arqs"]:
            self.server.http("DELETE", f"{ARQS}/{arq['uuid']}")
        for kind in ("port", "flavor", "profile", "function", "bitstream"):
            for each in getattr(admin, f"{kind}s")():
                getattr(admin, f"delete_{kind}")(each.id if kind == "bitstream" else each.name)

    def upload(self, name, interface=D5005, function=None, **options):
        return self.admin.upload_bitstream(name, io.BytesIO(fpga.gbs(interface, function or name)), **options)

    def profile(self, *groups):
        return self.admin.create_profile(self.name(), groups).name

    def request(self, *groups, state="bound"):
        request = self.admin.wait(self.admin.create_request(self.profile(*groups)))
        assert request.state == state, request
        return request

    def release(self, *requests):
        for request in requests:
            self.admin.delete_request(request.uuid)
        until(lambda: all(unit.state != "cleaning" for device in self.admin.devices() for unit in device.units))

    def device(self, address):
        return self.admin.device(f"{self.host.name}_{address}")

    def provider(self, address):
        return self.device(address).providers[0]

    def region(self, address):
        return self.host.function(address).region

    def card_of(self, request, number=0):
        """The physical function that a binding's handle belongs to."""
        function = self.host.function(request.bindings[number].handle)
        return (function.parent or function).address

    def candidates(self, group, **more):
        """As Nova asks: without accel: keys and preferences."""
        resources = ",".join(f"{key[10:]}:{n}" for key, n in group.items() if key.startswith("resources:"))
        required = ",".join(key[6:] for key, value in group.items() if value == "required")
        query = {"resources_g": resources} | ({"required_g": required} if required else {}) | more
        reply = self.server.http("GET", f"/placement/allocation_candidates?{urlencode(query)}")
        assert reply.status == 200, reply.body
        return reply.body["allocation_requests"]

    def claim(self, candidate):
        consumer, owner = str(uuid4()), {"project_id": "p", "user_id": "u", "consumer_type": "INSTANCE"}
        body = candidate | owner | {"consumer_generation": None}
        assert self.server.http("PUT", f"/placement/allocations/{consumer}", body).status == 204
        return consumer

    def allocations(self, consumer):
        found = self.server.http("GET", f"/placement/allocations/{consumer}").body["allocations"]
        return {provider: each["resources"] for provider, each in found.items()}

    def bind(self, profile, provider, instance):
        arqs = self.server.http("POST", ARQS, {"device_profile_name": profile}).body["arqs"]
        fields = {"hostname": self.host.name, "device_rp_uuid": provider, "instance_uuid": instance}
        changes = [{"op": "add", "path": f"/{name}", "value": value} for name, value in fields.items()]
        return self.server.http("PATCH", ARQS, {arq["uuid"]: changes for arq in arqs})

    def resolved(self, instance):
        return until(
            lambda: self.server.http("GET", f"{ARQS}?instance={instance}&bind_state=resolved").body.get("arqs")
        )

    def program(self, address, name):
        body = [{"op": "replace", "path": "/program", "value": [{"image_uuid": name}]}]
        return self.server.http("PATCH", f"/accelerator/v2/deployables/{self.provider(address)}/program", body)
