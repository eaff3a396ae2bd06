"""A check on user_id or project_id compares the caller with the object."""

import pytest

from splice.client import Client
from splice.model.errors import Forbidden, NotFound
from splice.sim.fleet import Fleet
from tests.harness import until
from tests.instances.guests import BARE
from tests.preloaded import PreloadedServer

ARQS = "/accelerator/v2/accelerator_requests"
POLICY = """
"creator": "user_id:%(user_id)s or rule:project_admin_api"
"splice:request:read": "rule:creator"
"splice:request:delete": "rule:creator"
"splice:instance:create": "role:member"
"splice:instance:update": "rule:creator"
"cyborg:arq:get_all": "rule:creator"
"cyborg:arq:delete": "rule:creator"
"""


def test_only_the_creator_and_the_admin_of_its_project_reach_an_object(tmp_path):
    (tmp_path / "policy.yaml").write_text(POLICY)
    with (
        PreloadedServer(tmp_path, "--policy", tmp_path / "policy.yaml") as server,
        Fleet(server.url, server.token, tmp_path / "hosts", "gpu"),
    ):
        until(lambda: server.all_free(1) and server.admin.hosts()[0].room)
        roles = {"ann": "member", "bob": "member", "lead": "admin"}
        tokens = {name: server.admin.create_token(name, [role], "vision").secret for name, role in roles.items()}
        ann, bob, lead = (Client(server.url, token) for token in tokens.values())
        server.admin.create_profile("one", [{"resources:PGPU": 1}])
        server.admin.create_flavor("small", 1, 1024)

        first, second = ann.create_request("one"), ann.create_request("one")
        assert [len(client.requests()) for client in (ann, bob, lead, server.admin)] == [2, 0, 2, 0]
        with pytest.raises(Forbidden, match="splice:request:delete only to the creator"):
            bob.delete_request(first.uuid)
        with pytest.raises(NotFound):
            server.admin.delete_request(first.uuid)
        ann.delete_request(first.uuid)
        lead.delete_request(second.uuid)

        ann.finish(ann.create_instances("vm", "small", BARE)[0])
        assert [instance.name for instance in bob.instances()] == ["vm"]  # splice:instance:read has its default
        for method, path in (("POST", "/v1/instances/vm/start"), ("DELETE", "/v1/instances/vm")):
            assert server.http(method, path, token=tokens["bob"]).status == 403
        assert server.http("POST", "/v1/instances/vm/start", token=tokens["ann"]).status == 202

        [arq] = server.http("POST", ARQS, {"device_profile_name": "one"}, tokens["ann"]).body["arqs"]
        for name, arq_count, status in (("bob", 0, 403), ("ann", 1, 204)):
            assert len(server.http("GET", ARQS, token=tokens[name]).body["arqs"]) == arq_count
            assert server.http("DELETE", f"{ARQS}/{arq['uuid']}", token=tokens[name]).status == status
