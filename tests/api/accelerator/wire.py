"""The Accelerator API of a server that takes identities from headers."""

from uuid import uuid4

from tests.openstack.cloud import ARQS, binding

LADDER = ["admin", "manager", "member", "reader"]


class Wire:
    def __init__(self, server):
        self.server = server

    def __call__(self, method, path, body=None, role="admin", project="one", service=False, version="accelerator 2.3"):
        roles = LADDER[LADDER.index(role) :] if role in LADDER else [role]
        headers = {"X-Roles": ",".join(roles), "OpenStack-API-Version": version}
        headers |= {"X-Service-Roles": "service"} if service else {}
        return self.server.http(method, f"/accelerator/v2{path}", body, f"someone:{project}", headers)

    def create(self, profile="one", **who):
        return [arq["uuid"] for arq in self("POST", ARQS, {"device_profile_name": profile}, **who).body["arqs"]]

    def provider(self, host):
        return next(each["rp_uuid"] for each in self("GET", "/deployables").body["deployables"] if host in each["name"])

    def bind(self, arqs, host="cn1", instance=None, more=(), **who):
        changes = [*binding(host, self.provider(host), instance or str(uuid4())), *more]
        return self("PATCH", ARQS, dict.fromkeys(arqs, changes), **who)

    def arq(self, uuid):
        return self("GET", f"{ARQS}/{uuid}").body
