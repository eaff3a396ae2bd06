"""A caller who may not list the hosts learns no host's name from errors, explanations or pages."""

from splice.sim.fleet import Fleet
from tests.harness import until

NAMES = ["secret_rack-1.east.example", "secret_rack-1.west.example"]
ARQS = "/accelerator/v2/accelerator_requests"


def test_a_member_sees_only_the_hosts_that_it_names_or_uses(server, tmp_path):
    admin = server.admin
    with Fleet(server.url, server.token, tmp_path / "hosts", "gpu", NAMES):
        until(lambda: server.all_free(2))
        member, manager = (admin.create_token(role, [role], "vision").secret for role in ("member", "manager"))
        for name, count in (("one", 1), ("eight", 8)):
            admin.create_profile(name, [{"resources:PGPU": count}])
        devices = [next(device for device in admin.devices(name) if device.kind == "gpu") for name in NAMES]
        for device in devices:
            admin.disable_device(device.name)
        [arq] = server.http("POST", ARQS, {"device_profile_name": "one"}, member).body["arqs"]
        target = {"hostname": "other", "device_rp_uuid": devices[0].providers[0], "instance_uuid": arq["uuid"]}
        binding = {arq["uuid"]: [{"op": "add", "path": f"/{key}", "value": value} for key, value in target.items()]}

        for method, path, body in (
            ("GET", "/v1/history?host=secret_rack-1.eastexample", None),
            ("GET", "/v1/history?host=secret_rack-1", None),
            ("GET", "/history?host=secret_rack-1.eastexample", None),
            ("GET", "/v1/explain/profiles/one?host=secret_rack-1.eastexample", None),
            ("GET", "/v1/explain/profiles/one", None),
            ("GET", "/v1/explain/profiles/eight", None),
            ("GET", "/explain?what=profile:eight", None),
            ("GET", "/explain?what=profile:eight&host=secret_rack-1.eastexample", None),
            ("POST", "/v1/requests", {"profile": "eight"}),
            ("POST", "/v1/requests", {"profile": "one", "host": "secret_rack-1.eastexample"}),
            ("PATCH", ARQS, binding),
        ):
            redacted, full = (server.http(method, path, body, token) for token in (member, manager))
            assert redacted.status == full.status
            assert any(name in str(full.body) for name in NAMES), path
            assert not any(name in str(redacted.body) for name in NAMES), path
            assert "Did you mean" not in str(redacted.body)

        explanation = server.http("GET", "/v1/explain/profiles/eight", token=member).body
        assert sorted(miss["host"] for miss in explanation["misses"]) == ["<host 1>", "<host 2>"]
        assert f"on {explanation['fixes'][0]['host']} once" in explanation["text"]
        named = server.http("GET", f"/v1/explain/profiles/eight?host={NAMES[0]}", token=member).body
        assert named["text"].startswith(f"{NAMES[0]} does not fit")
        admin.create_request("one", NAMES[0])
        server.http("POST", "/v1/requests", {"profile": "one", "host": NAMES[1]}, member)
        explanation = server.http("GET", "/v1/explain/profiles/eight", token=member).body
        assert sorted(miss["host"] for miss in explanation["misses"]) == ["<host 1>", NAMES[1]]
