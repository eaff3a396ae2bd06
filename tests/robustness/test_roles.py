"""Every route against every role. A route that no line below names fails."""

import re
from pathlib import Path
from uuid import uuid4

import pytest

import splice.server.assembly  # noqa: F401  it imports every API that is served
from splice.api.routing import Api
from tests.openstack.cloud import binding
from tests.robustness.world import APIS, ROUTES

ADMIN = {"admin"}
MANAGER = ADMIN | {"manager"}
MEMBER = MANAGER | {"member"}
READER = MEMBER | {"reader"}
EVERYONE = READER | {"anonymous", "service", "host", "enrol", "monitor"}
ANY = r"(/\{.*)?"
# The first line that matches a route says who may call it.
WHO = {
    r"GET /(placement|accelerator|accelerator/v2|v1/openapi.json|healthz)": EVERYONE,
    r"GET /static/.*|GET /sign-in|POST /sign-(in|out)": EVERYONE,
    r"GET /(capacity|explain|history|usage|usage.csv)?": READER,
    rf"GET /(hosts|devices){ANY}": MANAGER,
    rf"POST /(hosts|devices){ANY}": ADMIN,
    r"GET /metrics": MANAGER | {"monitor"},
    r"POST /placement/reshaper": {"service"},
    r"POST /accelerator/v2/host_ranking": ADMIN | {"service"},
    r"GET /placement/usages": READER | {"service"},
    rf"\w+ /placement/(resource_providers|resource_classes|traits|allocations|allocation_candidates){ANY}": ADMIN
    | {"service"},
    r"GET /accelerator/v2/(device_profiles|accelerator_requests)": READER | {"service"},
    rf"GET /accelerator/v2/(device_profiles|accelerator_requests){ANY}": READER,
    rf"\w+ /accelerator/v2/(accelerator_requests|servers){ANY}": MEMBER | {"service"},
    rf"GET /accelerator/v2/(devices|deployables|attributes){ANY}": MANAGER,
    rf"\w+ /accelerator/v2/(device_profiles|devices|deployables|attributes){ANY}": ADMIN,
    r"POST /v1/agent/enrol": ADMIN | {"enrol"},
    r"\w+ /v1/agent/.*": {"host"},
    rf"GET /v1/(profiles|requests|flavors|ports|instances|history|usage|usage.csv|quota|quotas){ANY}": READER,
    rf"GET /v1/(explain/flavors|explain/profiles|functions){ANY}": READER,
    rf"(POST|DELETE) /v1/(requests{ANY}|instances/.*)": MEMBER,
    rf"GET /v1/(hosts|devices|bitstreams){ANY}": MANAGER,
    rf"\w+ /v1/(profiles|flavors|ports|instances|hosts|devices|tokens|import|import/compare|audit|apply){ANY}": ADMIN,
    rf"\w+ /v1/(quotas|explain/candidates|explain/requests|functions|bitstreams){ANY}": ADMIN,
}


def allowed(line):
    return next((roles for pattern, roles in WHO.items() if re.fullmatch(pattern, line)), None)


def served(api=Api):
    return {each for child in api.__subclasses__() for each in (child, *served(child)) if hasattr(each, "routes")}


def test_every_route_has_a_rule_and_a_line_here():
    assert served() == set(APIS)
    assert [line for line in ROUTES if allowed(line) is None] == []
    assert {line for line, route in ROUTES.items() if not route.rule} == {n for n in ROUTES if allowed(n) == EVERYONE}


@pytest.mark.parametrize("role", sorted(EVERYONE))
def test_a_role_may_call_its_own_routes_and_no_others(world, role):
    if role == "host":
        world.made("/v1/agent/enrol", {"name": "bare", "secret": (token := str(uuid4()))})
    else:
        token = "" if role == "anonymous" else world.token(role, "red")
    wrong = []
    for line in ROUTES.keys() - {"POST /sign-in"}:  # which takes its token from the form
        url = re.sub(r"\{\w+\}", str(uuid4()), line.replace("{project}", "red"))
        url += "?project_id=red" * line.endswith("/placement/usages")
        status = world.send(url, b"{", token).status
        refusal = None if role in allowed(line) else 401 if role == "anonymous" else 403
        if (status if status in (401, 403) or status >= 500 else None) != refusal:
            wrong.append((line, status))
    assert sorted(wrong) == []


@pytest.mark.parametrize("role", ["reader", "member", "manager"])
def test_another_project_sees_and_changes_nothing(world, role):
    token, request, instance = world.token(role, "blue"), world.request, world.instance
    secrets = [request.uuid, instance.uuid, instance.name, world.port.uuid, world.port.name, world.port.mac, world.arq]
    secrets += [each.arq for each in (*request.bindings, *instance.bindings)]
    queries = ["", "?project=red", "?project_id=red", f"?instance={request.uuid}", f"?arqs={world.arq}"]
    bind = {world.arq: binding("gpu-2", world.device.providers[0], str(uuid4()))}
    unbind = {request.bindings[0].arq: [{"op": "remove", "path": "/hostname"}]}
    bodies = [{}, {"force": True}, bind, unbind, {"profile": "one", "uuid": request.uuid}]

    def reds():
        lines = ("/v1/requests", "/v1/instances", "/v1/ports", "/accelerator/v2/accelerator_requests")
        return [world.send(f"GET {each}", token=world.red).data.decode() for each in lines]

    before, leaks = reds(), set()
    assert all(each in "".join(before) for each in secrets)
    for line in (line for line in ROUTES if role in allowed(line)):
        for query in queries:
            for body in bodies if line.split()[0] in ("POST", "PUT", "PATCH") else [None]:
                reply = world.send(url := world.filled(line) + query, body, token)
                shown = [each for each in secrets if each in reply.data.decode(errors="replace")]
                leaks |= {line for each in shown if reply.status < 300 or each not in url + str(body)}
    assert leaks == set()
    assert reds() == before
    assert world.send("GET /placement/usages?project_id=red", token=token).status == 403


def test_the_manual_names_every_native_rule():
    manual = (Path(__file__).parents[2] / "docs/api.md").read_text()
    rules = {route.rule[0] for line, route in ROUTES.items() if " /v1/" in line and route.rule}
    assert set(re.findall(r"`(splice:[\w:]+)`", manual)) == rules | {"splice:requester"}
