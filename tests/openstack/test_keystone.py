"""Tokens of the real Keystone."""

from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest

from tests.harness import Server, until
from tests.openstack.cloud import KEYSTONE, Cloud, send
from tests.openstack.deployment import keystone_server

PROFILES, ARQS = "/accelerator/v2/device_profiles", "/accelerator/v2/accelerator_requests"
pytestmark = pytest.mark.brief


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with keystone_server(tmp_path_factory.mktemp("keystone")) as running:
        yield running
        assert "Traceback" not in running.log.read_text()


def credential(cloud, user, **fields):
    path = f"/users/{cloud.login(user).body['token']['user']['id']}/application_credentials"
    made = cloud.call("identity", "POST", path, {"application_credential": {"name": str(uuid4()), **fields}}, user=user)
    return {key: made["application_credential"][key] for key in ("id", "secret")}


def token_of(credential):
    identity = {"methods": ["application_credential"], "application_credential": credential}
    return send("POST", f"{KEYSTONE}/auth/tokens", {"auth": {"identity": identity}}).headers["X-Subject-Token"]


@pytest.mark.parametrize("token", ["", "nonsense", "caf\xe9", "x" * 9000], ids=["none", "wrong", "not_ascii", "huge"])
@pytest.mark.parametrize("path", [PROFILES, "/placement/traits", "/v1/hosts"])
def test_a_bad_token_is_told_where_to_log_in(server, token, path):
    reply = server.http("GET", path, token=token)
    assert (reply.status, reply.headers["WWW-Authenticate"]) == (401, f'Keystone uri="{KEYSTONE}"')


def test_splices_own_tokens_are_good_for_the_native_api_alone(server):
    paths = ("/v1/hosts", PROFILES, "/placement/traits")
    assert [server.http("GET", path).status for path in paths] == [200, 401, 401]
    assert [server.http("GET", path, token=Cloud().token("admin")).status for path in paths] == [200] * 3
    assert [server.http("GET", path, token=Cloud().token("demo")).status for path in paths] == [403, 200, 403]


def test_a_member_cannot_take_devices_behind_novas_back(server):
    assert server.http("POST", "/v1/requests", {"profile": "any"}, token=Cloud().token("demo")).status == 403


def test_only_a_user_with_the_service_role_can_vouch(server):
    cloud = Cloud()

    def release(vouching):
        headers = {"X-Service-Token": vouching} if vouching else {"X-Service-Roles": "service"}
        return server.http("DELETE", f"{ARQS}?instance={uuid4()}", token=cloud.token("demo"), headers=headers).status

    vouchers = (cloud.token("nova"), None, cloud.token("admin"), "nonsense", server.token)
    assert [release(each) for each in vouchers] == [204, 403, 401, 401, 401]


def test_a_remembered_token_ends_when_it_expires(server):
    expiry = datetime.now(UTC) + timedelta(seconds=4)
    token = token_of(credential(Cloud(), "demo", expires_at=f"{expiry:%Y-%m-%dT%H:%M:%S.%fZ}"))
    assert server.http("GET", PROFILES, token=token).status == 200
    until(lambda: datetime.now(UTC) > expiry)
    assert server.http("GET", PROFILES, token=token).status == 401


def test_a_revoked_token_ends_with_the_cache_time(tmp_path):
    cloud = Cloud()
    with keystone_server(tmp_path, tables="token_cache_time = 1") as server:
        assert server.http("GET", PROFILES, token=cloud.token("alt")).status == 200
        cloud.call("identity", "DELETE", "/auth/tokens", headers={"X-Subject-Token": cloud.token("alt")})
        until(lambda: server.http("GET", PROFILES, token=cloud.token("alt")).status == 401)


def test_access_rules_hold_for_every_request(server):
    rules = [{"service": "accelerator", "method": "GET", "path": PROFILES}]
    token = token_of(credential(Cloud(), "demo", access_rules=rules))
    assert [server.http("GET", path, token=token).status for path in (PROFILES, ARQS, PROFILES)] == [200, 401, 200]


def test_splice_can_log_in_with_an_application_credential(tmp_path):
    login = "".join(f'application_credential_{k} = "{v}"\n' for k, v in credential(Cloud(), "splice").items())
    with Server(tmp_path, config=f'auth = "keystone"\n[keystone]\nauth_url = "{KEYSTONE}"\n{login}') as server:
        assert server.http("GET", PROFILES, token=Cloud().token("demo")).status == 200


def test_a_login_that_keystone_refuses_is_the_servers_fault_and_not_the_callers(tmp_path):
    with keystone_server(tmp_path, user="nobody") as server:
        reply = server.http("GET", PROFILES, token=Cloud().token("demo"))
        assert reply.status == 503 and "login that Splice was given" in reply.body["error_message"]
        until(lambda: "login that Splice was given" in server.log.read_text())
        assert server.admin.hosts() == []
        assert "Traceback" not in server.log.read_text()
